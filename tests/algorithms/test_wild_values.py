"""A sensor's glitch does not spoil a run, and a rare reward is not taken for one."""

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete

from tdrl import load_policy
from tdrl.buffers import NoveltyBonus
from tdrl.training.checkpoint import read_checkpoint
from tests.helpers import metrics, small_run

SETTINGS = {
    "sac": {"steps": 1600, "warmup": 200, "updates_per_step": 0.5},
    "dqn": {"steps": 1600, "warmup": 200, "updates_per_step": 0.25, "epsilon_steps": 1000}
    | {"task_rules": False, "steps_per_batch": 5},  # its rules are for far longer runs
    "ppo": {"steps": 3200, "steps_per_batch": 40, "epochs": 2, "batch_size": 80},
}


class Bandit(gymnasium.Env):
    """The best action is half of what is observed, and returns 0. A random one returns -0.4.

    At the steps of `glitches`, each env's reward or observation is the value given there.
    """

    observation_space = Box(-np.inf, np.inf, (1,))

    def __init__(self, discrete=False, unit=1.0, glitches=()):
        self.action_space = Discrete(9, start=-4) if discrete else Box(-1, 1, (1,))
        self.discrete, self.unit, self.steps = discrete, unit, 0
        self.glitches = {(entry, step): value for entry, step, value in glitches}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x = self.np_random.uniform(-1, 1)
        return np.float32([self.glitches.get(("observation", self.steps), self.x)]), {}

    def step(self, action):
        reward = self.unit * self.reward(self.x, action)
        reward, self.steps = self.glitches.get(("reward", self.steps), reward), self.steps + 1
        return np.float32([self.x]), reward, True, False, {}

    def reward(self, x, action):
        return -float(np.square(np.ravel(action) / (4 if self.discrete else 1) - x / 2).mean())


def learn(algorithm, run_dir, task=(), **settings):
    """Return the policy's return without glitches."""
    task = {"discrete": algorithm == "dqn", **dict(task)}
    usual = {"env": Bandit, "env_kwargs": task, "num_envs": 4, "lr": 3e-3, "eval_episodes": 0}
    small_run(algorithm, run_dir, **usual | SETTINGS.get(algorithm, {}) | settings)
    x = np.linspace(-1, 1, 41, dtype=np.float32)
    return Bandit(**task).reward(x, load_policy(run_dir).act(x[:, None]))


def glitches(seed):
    """A wild reward and a wild observation: at the first step, in the warm-up, or later."""
    generator = np.random.default_rng(seed)
    steps = [(0, 1), (1, 50), (50, 300)]
    return [
        (
            entry,
            int(generator.integers(*steps[(seed + i) % 3])),
            float(generator.choice([-size, size])),
        )
        for i, entry in enumerate(["reward", "observation"])
        for size in [generator.choice([65_535, 1e30])]
    ]


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", SETTINGS)
def test_the_task_is_learned_as_well_as_without_wild_values(algorithm, tmp_path):
    clean = learn(algorithm, tmp_path / "clean")
    assert clean > -0.025  # ignoring the observation gives -0.09
    for seed in range(3):
        task = {"glitches": glitches(seed)}
        assert learn(algorithm, tmp_path / str(seed), task) > clean - 0.015, task


@pytest.mark.parametrize("wild", [65_535, -3e38])
def test_the_novelty_bonus_is_as_without_a_wild_value(wild):
    rows = torch.randn(500, 3, generator=torch.Generator().manual_seed(0))
    (bonus := NoveltyBonus(3)).fit(rows)
    clean, spoiled = bonus.novelty(rows), rows.clone()
    spoiled[:4, 0] = wild
    bonus.fit(spoiled)
    assert (bonus.novelty(rows) - clean).abs().median() < 0.05
    assert bonus.novelty(spoiled).max() <= 5


def test_a_dynamics_model_is_fitted_without_the_wild_steps(tmp_path):
    task = {"glitches": [("reward", 0, 1e30), ("observation", 30, -65_535.0)]}
    learn("mbpo", tmp_path, task, steps=400, warmup=300, updates_per_step=0.5)
    model = read_checkpoint(tmp_path / "checkpoints" / "latest.safetensors")["replay"]["model"]
    assert model["loss"]["model.input_std"].tolist() == pytest.approx([0.58, 0.58], abs=0.1)
    assert model["loss"]["model.target_std"].max() < 1


class Lock(gymnasium.Env):
    """Pays 1 for five right choices in a row. A wrong one ends the episode, at the usual cost."""

    observation_space, action_space = Discrete(6), Discrete(2)

    def __init__(self, step_cost):
        self.step_cost = step_cost

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return 0, {}

    def step(self, action):
        right, self.t = action == self.t % 2, self.t + 1
        opened = right and self.t == 5
        return self.t, opened - self.step_cost, opened or not right, False, {}


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["dqn", "ppo"])
@pytest.mark.parametrize("step_cost", [0, 0.001])
def test_a_rare_reward_is_still_learned(algorithm, step_cost, tmp_path):
    settings = SETTINGS[algorithm] | {"num_envs": 4, "lr": 3e-3, "eval_episodes": 1}
    run = small_run(algorithm, tmp_path, env=Lock, env_kwargs={"step_cost": step_cost}, **settings)
    assert metrics(run)[-1]["eval/return"] > 0.9
