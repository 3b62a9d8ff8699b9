"""A dm_control task for the other libraries. Importing tdrl would slow their start."""

import os

import gymnasium
import numpy as np


class FlatSuiteTask(gymnasium.Env):
    def __init__(self, name, seed=0, action_repeat=1):
        os.environ.setdefault("MUJOCO_GL", "disable")
        from dm_control import suite

        self.env = suite.load(*name.split("-"), task_kwargs={"random": seed})
        self.action_repeat = action_repeat
        self.observation_space = gymnasium.spaces.Box(-np.inf, np.inf, self.reset()[0].shape)
        self.action_space = gymnasium.spaces.Box(-1, 1, self.env.action_spec().shape)

    def reset(self, *, seed=None, options=None):
        return flat(self.env.reset()), {}

    def step(self, action):
        steps = [self.env.step(action) for _ in range(self.action_repeat)]  # it divides 1,000
        return flat(steps[-1]), sum(step.reward for step in steps), False, steps[-1].last(), {}


def flat(step):
    return np.concatenate(list(step.observation.values()), axis=None, dtype=np.float32)
