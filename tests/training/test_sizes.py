"""Memory and disk follow the job."""

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box

from tdrl import EpisodicBuffer
from tdrl.algorithms import TD3Config
from tdrl.training import Run
from tdrl.training.blocks import BlockReplay
from tests.helpers import episode, resume, small_run

BRIEF = {"env": f"{__name__}:Wide", "eval_episodes": 0, "capacity": None, "learner": "eager"}


class Wide(gymnasium.Env):
    action_space = Box(-1, 1, (1,))

    def __init__(self, size):
        self.observation_space = Box(-np.inf, np.inf, (size,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.np_random.random(self.observation_space.shape, np.float32), {}

    def step(self, action):
        return self.reset()[0], 0.0, False, False, {}


def test_a_short_run_needs_room_for_its_own_steps_and_loses_none_when_extended(tmp_path):
    settings = BRIEF | {"env_kwargs": {"size": 100_000}, "hidden": (4,), "capacity": 10**9}
    run = small_run("td3", tmp_path, steps=20, **settings)
    assert len(EpisodicBuffer.open(resume("td3", run, steps=60))) == 60


@pytest.mark.parametrize("overlap", [False, True])
def test_wide_rows_are_sampled_in_bounded_blocks(overlap, tmp_path, monkeypatch):
    sizes, sample = [], BlockReplay.sample

    def measured(*arguments):
        rows = sample(*arguments)
        sizes.append((len(rows), rows.bytes()))
        return rows

    monkeypatch.setattr(BlockReplay, "sample", measured)
    settings = BRIEF | {"env_kwargs": {"size": 10_000}, "hidden": (2,), "batch_size": 128}
    lengths = {"num_envs": 4, "steps_per_batch": 5, "warmup": 20, "steps": 40}
    small_run("td3", tmp_path, updates_per_step=1, overlap=overlap, **settings, **lengths)
    updates, sizes = zip(*sizes, strict=True)
    assert sum(updates) == 20 and max(sizes) < 70e6


def test_an_unset_capacity_holds_all_earlier_data(tmp_path):
    with EpisodicBuffer(tmp_path / "data", 2_000_000) as data:
        data.extend(episode(0, 1_000_010))
    config = TD3Config(env="Pendulum-v1", buffer=tmp_path / "data", run_dir=tmp_path / "run")
    with Run(config) as run:
        assert run.config.capacity > 1_000_010
