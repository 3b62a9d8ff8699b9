"""Small envs whose every step can be checked. Runs name them as tests.toys:NAME."""

import itertools
import os
import time
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Discrete


class Counter(gymnasium.Env):
    """Observes (env, episode, step), and pays the step's number."""

    observation_space = Box(0, np.inf, (3,), np.float64)
    action_space = Box(-1, 1, (1,))

    def __init__(self, identity=0, length=5, terminated=False, truncated=True):
        self.identity, self.length, self.flags = identity, length, (terminated, truncated)
        self.episode = -1

    def reset(self, *, seed=None, options=None):
        self.episode, self.t = self.episode + 1, 0
        return self.observe(), {}

    def step(self, action):
        self.t += 1
        flags = self.flags if self.t == self.length else (False, False)
        return self.observe(), float(self.t), *flags, {}

    def observe(self):
        return np.array([self.identity, self.episode, self.t], np.float64)


def counters(*lengths, **flags):
    """A factory whose envs have these episode lengths in turn."""
    made = itertools.cycle(enumerate(lengths))
    return lambda: Counter(*next(made), **flags)


def counter7():
    return Counter(length=7)


class Constant(gymnasium.Env):
    """One state, reward 1, five steps."""

    observation_space = Box(-1, 1, (1,))
    action_space = Box(-1, 1, (1,))

    def __init__(self, terminates=False):
        self.terminates = terminates

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return np.ones(1, np.float32), {}

    def step(self, action):
        self.t += 1
        end = self.t == 5
        return np.ones(1, np.float32), 1.0, end and self.terminates, end and not self.terminates, {}


def constant_terminating():
    return Constant(terminates=True)


class Reach(gymnasium.Env):
    """Walk to the origin in 8 steps. Rewards depend on the state only, so it takes bootstrapping.

    Everything is float64, observations lie near 1000, and the action box is far from [-1, 1].
    A random policy returns about -6, standing still -5.6, and the best policy about -1.1.
    """

    observation_space = Box(-np.inf, np.inf, (1,), np.float64)
    action_space = Box(np.array([0.0, -2.0]), np.array([5.0, -1.0]), dtype=np.float64)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x, self.t = self.np_random.uniform(0.4, 1) * self.np_random.choice([-1, 1]), 0
        return np.array([self.x + 1000]), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        reward = -abs(self.x)
        self.x, self.t = np.clip(self.x + 0.4 * self.velocity(action), -2, 2), self.t + 1
        return np.array([self.x + 1000]), np.float64(reward), False, self.t == 8, {}

    def velocity(self, action):
        return action[0] / 2.5 - 1


class DiscreteReach(Reach):
    action_space = Discrete(5, start=-2)

    def velocity(self, action):
        return action / 2


class Unseeded(Reach):
    """Ignores its seed, so that no episode can be replayed."""

    def reset(self, *, seed=None, options=None):
        return super().reset(seed=int.from_bytes(os.urandom(4)))


class Drift(gymnasium.Env):
    """A linear system that terminates at abs(x) > 1."""

    observation_space = Box(-np.inf, np.inf, (1,))
    action_space = Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x, self.t = self.np_random.uniform(-0.9, 0.9), 0
        return np.array([self.x], np.float32), {}

    def step(self, action):
        self.x, self.t = 1.1 * self.x + 0.3 * float(action[0]), self.t + 1
        return np.array([self.x], np.float32), -abs(self.x), abs(self.x) > 1, self.t == 20, {}


def drift_has_ended(observation):
    return observation[:, 0].abs() > 1


class Glitch(Reach):
    """Its 50th step misbehaves, as long as the file $TOY_GLITCH exists and says how."""

    steps = 0

    def step(self, action):
        observation, reward, *rest = super().step(action)
        self.steps += 1
        marker = Path(os.environ["TOY_GLITCH"])
        if self.steps == 50 and marker.exists():
            fault = marker.read_text()
            observation = observation * np.nan if fault == "observation" else observation
            reward = {"reward": np.nan, "huge": 1e30}.get(fault, reward)
        return observation, reward, *rest


class Spend(gymnasium.Env):
    """Reward = cost = action, in [0, 1], for 10 steps."""

    observation_space = Box(0, 1, (1,))
    action_space = Box(0, 1, (1,))

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.t += 1
        reward, cost = action.sum(), action.copy()
        return np.zeros(1, np.float32), reward, cost, False, self.t == 10, {}


class SpendTwice(Spend):
    action_space = Box(0, 1, (2,))


class LateCost(Counter):
    """Cost 1 on the last step only; `form` says how it is given."""

    def __init__(self, form="info"):
        super().__init__()
        self.form = form

    def step(self, action):
        observation, reward, terminated, truncated, info = super().step(action)
        if self.form == "third":
            return observation, reward, float(truncated), terminated, truncated, info
        if self.form == "sixth":
            return observation, reward, terminated, truncated, info, float(truncated)
        return observation, reward, terminated, truncated, {"cost": 1} if truncated else {}


class CostlyReach(Reach):
    def step(self, action):
        *outcome, _ = super().step(action)
        return *outcome, {"cost": abs(self.velocity(action))}


class Tagged(Counter):
    """A counter env with an identity of its own in any process. A step takes `seconds`."""

    num_costs, seconds = 0, 0.001

    def __init__(self):
        super().__init__(identity=int.from_bytes(os.urandom(3)), length=7)

    def step(self, action):
        time.sleep(self.seconds)
        return super().step(action)


class Sleepy(Tagged):
    seconds = 0.01


class Wide(Counter):
    """An episode of 21 MB."""

    observation_space = Box(0, np.inf, (525_000,), np.float32)

    def observe(self):
        return np.arange(525_000, dtype=np.float32) + self.t
