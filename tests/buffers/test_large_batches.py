"""Batches of many envs, which are written all at once."""

import sys

import numpy as np
import pytest
import torch
from tensordict import TensorDict

from tdrl import EpisodicBuffer


def steps(envs, length, seed, ending=0.2):
    """An observation is its episode's number and the time in it. Some episodes just break off."""
    generator, shape = np.random.default_rng(seed), (envs, length)
    terminated, truncated, lost = generator.random((3, *shape)) < [[[ending]], [[ending]], [[0.02]]]
    begins = np.roll(terminated | truncated | lost, 1, axis=1)
    begins[:, 0] = True
    number = begins.reshape(-1).cumsum().reshape(shape)
    time = np.arange(length) - np.maximum.accumulate(begins * np.arange(length), axis=1)
    seen = torch.tensor(np.stack([number, time], -1), dtype=torch.float32)
    after = {"observation": seen + torch.tensor([0, 1]), "reward": seen[..., 1:] + 1}
    flags = {"terminated": terminated, "truncated": truncated, "done": terminated | truncated}
    after |= {name: torch.from_numpy(flag)[..., None] for name, flag in flags.items()}
    return TensorDict({"observation": seen, "action": -seen, "next": after}, shape)


@pytest.mark.filterwarnings("ignore:A step does not start")
@pytest.mark.parametrize(("size", "capacity"), [(1, 4000), (7, 4000), (20, 10_000)])
def test_each_episode_is_stored_whole(size, capacity, tmp_path):
    data = steps(100, 60, size)
    with EpisodicBuffer(tmp_path, capacity) as buffer:
        for batch in data.split(size, dim=1):
            index = buffer.extend(batch)
            assert buffer[index]["action"].equal(batch["action"].reshape(-1, 2))
        buffer.end_episodes()
    buffer = EpisodicBuffer.open(tmp_path)
    buffer.verify()
    held, flat, episodes = buffer[:], data.reshape(-1), buffer.episodes()
    numbers = held["observation"][:, 0]
    expected = flat[torch.isin(flat["observation"][:, 0], numbers)]
    held = held[numbers.argsort(stable=True)]
    for key in ("observation", "action", *(("next", k) for k in ("observation", "terminated"))):
        assert held[key].equal(expected[key])
    assert (held["next", "truncated"] >= expected["next", "truncated"]).all()
    assert held["next", "done"].sum() == len(episodes) == len(numbers.unique())
    assert episodes.returns.tolist() == [n * (n + 1) / 2 for n in episodes.lengths.tolist()]
    assert len(buffer) == 6000 if capacity > 6000 else 0.6 * capacity < len(buffer) <= capacity


@pytest.mark.filterwarnings("ignore:A step does not start")
def test_python_work_does_not_grow_with_the_envs(tmp_path):
    def calls(envs):
        first, *rest = steps(envs, 8, 0).split(1, dim=1)
        with EpisodicBuffer(tmp_path / str(envs), 10**6) as buffer:
            buffer.extend(first)
            seen = []
            sys.setprofile(lambda *_: seen.append(1))
            try:
                for batch in rest:
                    buffer.extend(batch)
            finally:
                sys.setprofile(None)
        return len(seen)

    assert calls(3000) < 1.3 * calls(300)  # the files grow more often
