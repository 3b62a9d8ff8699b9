"""Envs with Gymnasium-Robotics' goal interface."""

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary


class BitFlip(gymnasium.Env):
    """Flip one bit a step until all match the goal (Andrychowicz et al. 2017, section 3.1)."""

    def __init__(self, bits=20):
        self.bits, self.action_space = bits, Discrete(bits)
        self.observation_space = Dict(
            {key: MultiBinary(bits) for key in ("observation", "achieved_goal", "desired_goal")}
        )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state, self.goal = self.np_random.integers(2, size=(2, self.bits), dtype=np.int8)
        self.t = 0
        return self.observe(), {}

    def step(self, action):
        self.state[action] ^= 1
        self.t += 1
        reward = float(self.compute_reward(self.state, self.goal, {}))
        return self.observe(), reward, reward == 0, self.t == self.bits, {"is_success": reward == 0}

    def observe(self):
        state = self.state.copy()
        return {"observation": state, "achieved_goal": state, "desired_goal": self.goal}

    def compute_reward(self, achieved_goal, desired_goal, info):
        return self.compute_terminated(achieved_goal, desired_goal, info) - 1.0

    def compute_terminated(self, achieved_goal, desired_goal, info):
        return (achieved_goal == desired_goal).all(-1)


class Ledge(gymnasium.Env):
    """Walk along a line to a goal, which ends the episode, as falling off below -1 does.

    It observes a number that names each step. As in PointMaze, `compute_terminated` gives one
    answer even for a batch.
    """

    action_space = Box(-1, 1, (1,))
    observation_space = Dict(
        {
            key: Box(-np.inf, np.inf, (1,))
            for key in ("observation", "achieved_goal", "desired_goal")
        }
    )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x, self.goal = np.zeros(1, np.float32), self.np_random.uniform(0.5, 2, 1).astype("f")
        self.t = 0
        return self.observe(), {}

    def step(self, action):
        self.x, self.t = self.x + 0.5 * action, self.t + 1
        ends = self.compute_terminated(self.x, self.goal, {}) or self.x[0] < -1
        return self.observe(), self.compute_reward(self.x, self.goal, {}), ends, self.t == 9, {}

    def observe(self):
        name = self.np_random.random(1, np.float32)
        return {"observation": name, "achieved_goal": self.x, "desired_goal": self.goal}

    def compute_reward(self, achieved_goal, desired_goal, info):
        return -np.linalg.norm(achieved_goal - desired_goal, axis=-1)

    def compute_terminated(self, achieved_goal, desired_goal, info):
        return bool(np.linalg.norm(achieved_goal - desired_goal) < 0.15)


class Track(gymnasium.Env):
    """Ten cells, whose goal pays 1 and ends the episode. It has `compute_reward` only.

    Each step to the right costs `effort`. The observation names the step.
    """

    action_space = Discrete(2)
    observation_space = Ledge.observation_space

    def __init__(self, effort=0.0, ends=True, moves=False):
        self.effort, self.ends, self.moves = effort, ends, moves

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x, self.goal = self.np_random.choice(10, (2, 1), replace=False).astype("f")
        self.t = 0
        return self.observe(), {}

    def step(self, action):
        self.x, self.t = np.clip(self.x + 2 * action - 1, 0, 9, dtype="f"), self.t + 1
        info, reached = {"effort": self.effort * action}, bool(self.x == self.goal)
        reward = self.compute_reward(self.x, self.goal, info)
        if reached and self.moves:
            self.goal = (self.goal + 5) % 10
        return self.observe(), reward, reached and self.ends, self.t == 20, info

    observe = Ledge.observe

    def compute_reward(self, achieved_goal, desired_goal, info):
        return (achieved_goal == desired_goal).all(-1) - info.get("effort", 0.0)
