"""Envs with the spaces that users bring: dicts, images, hidden state and several agents."""

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.wrappers import TransformObservation

from tests import toys

ACTIONS = {
    "continuous": spaces.Box(-1, 1, (1,)),
    "discrete": spaces.Discrete(2),
    "multi-discrete": spaces.MultiDiscrete([2, 3], start=[0, 5]),
    "multi-binary": spaces.MultiBinary((1, 2)),
    "mixed": spaces.Tuple([spaces.Box(-1, 1, ()), spaces.Discrete(3, start=1)]),
}


class Guess(gymnasium.Env):
    """Pays 1 for naming a hidden bit, which `view` shows in one of several ways.

    As a "cue", it is shown at step 0 only and asked for at step 5; episodes last 6 to 8 steps.
    """

    num_costs = 1

    def __init__(self, view="vector", action="continuous"):
        self.view, self.action_space = view, ACTIONS[action]
        vector, image = spaces.Box(-1, 1, (2,)), spaces.Box(0, 255, (10, 12, 3), np.uint8)
        inner = spaces.Dict(b=spaces.Box(-1, 1, ()), a=spaces.Discrete(2, start=4))
        self.observation_space = {
            "image": image,
            "both": spaces.Dict(camera=image, joints=vector),
            "nested": spaces.Dict(z=inner, y=spaces.Tuple([spaces.MultiBinary(2), vector])),
        }.get(view, vector)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.bit = 0, int(self.np_random.integers(2))
        self.length = self.np_random.integers(6, 9) if self.view == "cue" else 4
        return self.observe(), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        right = (np.ravel(action)[0] > 0) == self.bit and (self.view != "cue" or self.t == 5)
        self.t += 1
        if self.view != "cue":
            self.bit = int(self.np_random.integers(2))
        return self.observe(), float(right), self.t == self.length, False, {"cost": 0.5}

    def observe(self):
        shown = 2 * self.bit - 1 if self.view != "cue" or self.t == 0 else 0
        vector = np.array([shown, self.t == 5], np.float32)
        image = np.zeros((10, 12, 3), np.uint8)
        row = self.np_random.integers(8)
        image[row : row + 3, 8 * self.bit : 8 * self.bit + 4] = 255
        inner = {"a": 4 + self.bit, "b": np.float32(0.5)}
        nested = [("z", dict(reversed(inner.items())) if self.t % 2 else inner)]
        nested.insert(self.t % 2, ("y", (np.array([1, 0], np.int8), 0 * vector)))
        views = {"image": image, "both": {"camera": image, "joints": 0 * vector}}
        return (views | {"nested": dict(nested)}).get(self.view, vector)


class Team:
    """A PettingZoo parallel env. It pays "left" for the action 0, and "right" for 1.

    "left" terminates after 2 steps and "right", which sees more, is truncated after 4.
    """

    possible_agents = ("left", "right")

    def __init__(self, action="continuous"):
        self.actions = ACTIONS[action]

    def observation_space(self, agent):
        return spaces.Box(0, 4, (1 + (agent == "right"),))

    def action_space(self, agent):
        return self.actions

    def reset(self, seed=None, options=None):
        self.agents, self.t = list(self.possible_agents), 0
        return self.observe(), {}

    def step(self, actions):
        assert list(actions) == self.agents
        self.t += 1
        rewards = {a: float((np.ravel(x)[0] > 0) == (a == "right")) for a, x in actions.items()}
        terminated = {a: a == "left" and self.t == 2 for a in actions}
        truncated, observations = dict.fromkeys(actions, self.t == 4), self.observe()
        self.agents = [a for a in self.agents if not (terminated[a] or truncated[a])]
        return observations, rewards, terminated, truncated, {}

    def observe(self):
        return {
            a: np.full(self.observation_space(a).shape, self.t, np.float32) for a in self.agents
        }

    def close(self):
        pass


def spread(**options):
    from mpe2 import simple_spread_v4

    return simple_spread_v4.parallel_env(**options)


def without_velocities(name):
    env, kept = gymnasium.make(name), {"CartPole-v1": [0, 2], "Pendulum-v1": [0, 1]}[name]
    space = spaces.Box(env.observation_space.low[kept], env.observation_space.high[kept])
    return TransformObservation(env, lambda observation: observation[kept], space)


def three_reaches():
    return gymnasium.vector.SyncVectorEnv([toys.Reach] * 3)
