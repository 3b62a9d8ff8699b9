"""A mock of a tank on a fieldbus, which any number of handles can open. It records each call."""

import time
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Discrete


class Call(NamedTuple):
    name: str
    time: float
    action: float | None = None


calls: list[Call] = []


class Tank(gymnasium.Env):
    """A valve fills it, and it drains. It observes its level, its target and the step's number."""

    observation_space = Box(-np.inf, np.inf, (3,))
    metadata = {"render_modes": ["rgb_array"]}  # noqa: RUF012

    def __init__(self, length=10, switch=False, fails_at=None, log=None):
        self.action_space = Discrete(2) if switch else Box(0, 1, (1,))
        self.length, self.steps_left, self.log = length, fails_at, log
        self.note("open")

    def note(self, name, action=None):
        calls.append(Call(name, time.perf_counter(), action))
        if self.log:
            with Path(self.log).open("a") as file:
                print(name, file=file)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.note("reset")
        (self.level, self.target), self.t = self.np_random.uniform(0.2, 0.8, 2), 0
        return np.float32([self.level, self.target, 0]), {}

    def step(self, action):
        if self.steps_left == 0:
            raise OSError("The bus has timed out.")
        self.note("step", valve := float(np.ravel(action)[0]))
        self.steps_left = self.steps_left and self.steps_left - 1
        self.level, self.t = self.level + 0.1 * (valve - self.level), self.t + 1
        observation = np.float32([self.level, self.target, self.t / self.length])
        return observation, -abs(self.level - self.target), False, self.t == self.length, {}

    def render(self):
        self.note("render")

    def close(self):
        self.note("close")

    def __deepcopy__(self, memo):
        self.note("copy")
        return self


def episodes(record=calls):
    """The steps of each episode, from a record of one handle that did nothing else."""
    names = [call.name for call in record]
    assert names[0] == "open"
    assert names[-1] == "close"
    assert set(names[1:-1]) <= {"reset", "step"}
    assert names[1] != "step"
    starts = [index for index, name in enumerate(names) if name != "step"][1:]
    return [record[start + 1 : end] for start, end in pairwise(starts)]


def lateness(steps, period):
    """By how much each step but the first came more than a period after the one before."""
    return np.diff([step.time for step in steps]) - period


def controller(observation):
    """Opens the valve as far as holds the target."""
    return observation[1:2]
