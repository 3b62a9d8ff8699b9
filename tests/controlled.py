"""A small plant, and one controller for it in each form that users have."""

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict


class Tank(gymnasium.Env):
    """Its level is to be 0. It notes each action, and an episode ends early at a high level."""

    observation_space = Dict(level=Box(-np.inf, np.inf, (), np.float64), time=Box(0, 12, (1,)))
    action_space, num_costs = Box(-5, 5, (1,)), 0

    def __init__(self, leak=0.5, brim=np.inf):
        self.leak, self.brim, self.actions = leak, brim, []

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.level, self.time = self.np_random.uniform(-3, 3), 0
        return self.observe(), {}

    def observe(self):
        return {"level": np.float64(self.level), "time": np.float32([self.time])}

    def step(self, action):
        self.actions.append(float(action[0]))
        self.level, self.time = self.level + 0.5 * float(action[0]) - self.leak, self.time + 1
        info = {"is_success": abs(self.level) < 0.5}
        return self.observe(), -abs(self.level), self.level > self.brim, self.time == 12, info

    @staticmethod
    def controller():
        summed = [0.0]

        def act(observation):
            summed[0] += observation["level"]
            return [-observation["level"] - 0.25 * summed[0]]

        return act


class PI:
    def __init__(self):
        self.summed = None

    def reset(self):
        self.summed = 0.0

    def __call__(self, observation):
        self.summed += observation["level"]
        return -observation["level"] - 0.25 * self.summed


class WithoutReset:
    summed = 0.0

    def act(self, observation):
        return PI.__call__(self, observation)


def with_default(observation, memory={"summed": 0.0}):  # noqa: B006
    memory["summed"] += observation["level"]
    return -observation["level"] - 0.25 * memory["summed"]


_SHARED = WithoutReset()


def with_global(observation):
    return _SHARED.act(observation)


def shut(_):
    return 0.0


def own_loop(act, seed, **arguments):
    """Return the actions and the return of one episode, played with no part of tdrl."""
    env, total = Tank(**arguments), 0.0
    (observation, _), ends = env.reset(seed=seed), ()
    while not any(ends):
        action = np.clip(np.float32(act(observation)), -5, 5).reshape(1)
        observation, reward, *ends, _ = env.step(action)
        total += reward
    return env.actions, total
