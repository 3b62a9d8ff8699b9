"""What goes into a buffer, and what its samplers make of it."""

import numpy as np
import pytest
import torch
from tensordict import TensorDict
from torchrl.collectors import Collector
from torchrl.data import LazyMemmapStorage, TensorDictReplayBuffer
from torchrl.envs import DoubleToFloat, GymEnv

from tdrl import EpisodicBuffer, TdrlError, make_env
from tdrl.buffers import MixedReplay, PrioritizedSampler, SliceSampler
from tests import toys
from tests.helpers import episode, same


def test_it_is_torchrls_kind_of_buffer(tmp_path):
    buffer = EpisodicBuffer(
        tmp_path, 100, batch_size=4, transform=DoubleToFloat(in_keys=["action"])
    )
    assert isinstance(buffer, TensorDictReplayBuffer)
    assert isinstance(buffer.storage, LazyMemmapStorage)
    steps = episode(0, 5)
    buffer.extend(steps.clone().set("action", steps["action"].double()))
    assert next(iter(buffer))["action"].dtype == torch.float32
    assert same(steps, buffer[:]) and same(steps[-1], buffer[-1]) and same(steps[1:3], buffer[1:3])


def test_a_stock_collector_and_env_can_fill_it(tmp_path):
    buffer = EpisodicBuffer(tmp_path, 1000)
    for _ in Collector(
        GymEnv("Pendulum-v1"), frames_per_batch=150, total_frames=450, replay_buffer=buffer
    ):
        pass
    assert buffer.episodes().lengths.tolist() == [200, 200, 50]


def test_interleaved_envs_give_whole_episodes_before_and_after_reopening(tmp_path):
    with EpisodicBuffer(tmp_path, 1000, drop=["is_init"]) as buffer:
        env = make_env(toys.counters(3, 5, 7), num_envs=3)
        for batch in Collector(env, frames_per_batch=12, total_frames=120):
            buffer.extend(batch)
        before = list(buffer.episodes())
    reopened = EpisodicBuffer.open(tmp_path)
    assert len(reopened) == 120
    assert all(same(*pair) for pair in zip(before, reopened.episodes(), strict=True))
    finished = reopened.episodes(finished_only=True)
    assert sorted(finished.lengths) == [3] * 13 + [5] * 8 + [7] * 5
    for steps, total in zip(finished, finished.returns, strict=True):
        identity, number, _ = steps["observation"][0].tolist()
        length = (3, 5, 7)[int(identity)]
        expected = [[identity, number, t] for t in range(length + 1)]
        assert steps["observation"].tolist() == expected[:-1]
        assert steps["next", "observation"].tolist() == expected[1:]
        assert steps["next", "truncated"][:, 0].tolist() == [False] * (length - 1) + [True]
        assert not steps["next", "terminated"].any()
        assert total == length * (length + 1) / 2


def test_steps_batches_and_whole_episodes(tmp_path):
    buffer = EpisodicBuffer(tmp_path, 100)
    for step in episode(0, 2, "terminated"):
        buffer.add(step)
    buffer.extend(torch.cat([episode(1, 3, "both"), episode(2, 1, "open")]))
    buffer.add_episode(episode(3, 4, "open"))
    episodes = buffer.episodes()
    assert episodes.lengths.tolist() == [2, 3, 1, 4]
    assert episodes.returns.tolist() == [3, 6, 1, 10]
    assert episodes.finished.tolist() == [True, True, False, True]
    assert [int(steps["episode"][0]) for steps in reversed(episodes)] == [3, 2, 1, 0]
    assert same(episode(1, 3, "both"), episodes[1]) and same(episode(3, 4), episodes[-1])


@pytest.mark.parametrize("ending", ["truncated", "terminated"])
def test_n_step_returns_stop_at_the_episodes_end(tmp_path, ending):
    buffer = EpisodicBuffer(tmp_path, 100, n_step=3, discount=0.5)
    buffer.extend(
        torch.cat([episode(0, 4, ending, rewards=[1, 2, 4, 8]), episode(1, 1, rewards=[1000])])
    )
    batch = buffer.sample(200)
    rows = {tuple(row["observation"].tolist()): row for row in batch}
    expected = {0: (3, 3, False), 1: (6, 3, True), 2: (8, 2, True), 3: (8, 1, True)}
    for start, (total, steps, ends) in expected.items():
        row = rows[0, start]
        assert (row["next", "reward"], row["steps_to_next_obs"]) == (total, steps)
        assert row["next", "observation"].tolist() == [0, start + steps]
        assert row["next", ending] == row["next", "done"] == ends
        assert row["next", "terminated"] == (ends and ending == "terminated")


def test_slices_stay_within_an_episode_five_times_round(tmp_path):
    buffer = EpisodicBuffer(tmp_path, 100, sampler=SliceSampler(4))
    lengths = [1, 7, 33] * 75  # five times round the files, which are longer than the capacity
    for number, length in enumerate(lengths):
        buffer.extend(episode(number, length))
        episodes = buffer.episodes()
        assert episodes.lengths.tolist() == lengths[episodes.ids[0] : number + 1]
        if number > 7:
            assert 100 - 33 < len(buffer) <= 100
            observed = buffer.sample(16)["observation"]
            assert (observed.diff(dim=1) == torch.tensor([0, 1])).all()
            assert observed[..., 0].min() >= episodes.ids[0]
    before = buffer[:]
    with pytest.raises(TdrlError, match="do not fit in a capacity of 100"):
        buffer.extend(episode(999, 150))
    assert same(before, buffer[:])


def test_slices_longer_than_any_episode_are_refused(tmp_path):
    buffer = EpisodicBuffer(tmp_path, 100, sampler=SliceSampler(4))
    buffer.extend(episode(0, 3))
    with pytest.raises(TdrlError, match="the longest has 3"):
        buffer.sample(2)


def frequencies(buffer):
    return np.bincount(buffer.sample(40_000)["observation"][:, 1].long()) / 40_000


@pytest.mark.parametrize(("alpha", "shares"), [(0.5, [1, 2, 4, 4]), (0.0, [1, 1, 1, 1])])
def test_priorities_set_the_frequencies_and_the_weights(tmp_path, alpha, shares):
    buffer = EpisodicBuffer(tmp_path, 100, sampler=PrioritizedSampler(alpha, beta=0.5))
    rows = buffer.extend(episode(0, 3, "open"))
    buffer.update_priority(rows, torch.tensor([1.0, 4.0, 16.0]))
    buffer.add(episode(0, 4, start=3)[0])
    np.testing.assert_allclose(frequencies(buffer), np.divide(shares, sum(shares)), atol=0.01)
    batch = buffer.sample(500)
    expected = torch.tensor(shares)[batch["observation"][:, 1].long()] ** -0.5
    torch.testing.assert_close(batch["priority_weight"], expected)


def test_a_mix_has_fixed_shares_and_routes_priorities(tmp_path):
    main = EpisodicBuffer(tmp_path / "main", 100, sampler=PrioritizedSampler(alpha=1))
    other = EpisodicBuffer(tmp_path / "other", 100)
    other.extend(episode(7, 50))
    mix = MixedReplay(main, other, share=0.25)
    mix.extend(episode(3, 2))
    batch = mix.sample((10, 8))
    assert batch["observation"][..., 0].tolist() == [[3] * 6 + [7] * 2] * 10
    mix.update_tensordict_priority(batch.set("td_error", 1 + 2 * batch["observation"][..., 1]))
    np.testing.assert_allclose(frequencies(main), [0.25, 0.75], atol=0.01)


def test_pixels_are_stored_once_and_stacked_when_sampled(tmp_path):
    with EpisodicBuffer(tmp_path, 100_000, frame_stack=3) as buffer:
        frames = torch.arange(201, dtype=torch.uint8).view(-1, 1, 1, 1).expand(-1, 3, 84, 84)
        for number in range(10):
            steps = episode(number, 200).set("observation", frames[:-1])
            buffer.extend(steps.set(("next", "observation"), frames[1:]))
        batch = buffer.sample(300)
    assert 42e6 < sum(file.stat().st_size for file in tmp_path.iterdir()) < 46e6
    assert batch["observation"].shape == (300, 9, 84, 84)
    assert batch["observation"].dtype == torch.uint8
    now = batch["next", "reward"].long() - 1
    assert torch.equal(
        batch["observation"][:, ::3, 0, 0].long(), (now + torch.arange(-2, 1)).relu()
    )
    assert torch.equal(batch["next", "observation"][:, :6], batch["observation"][:, 3:])


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_copy_on_a_device_gives_the_same_samples_five_times_round(tmp_path, device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("no GPU")
    host, mirrored = (
        EpisodicBuffer(tmp_path / str(where), 60, device=where, **reading)
        for where in (None, device)
        for reading in [{"sampler": PrioritizedSampler(seed=0), "n_step": 3, "frame_stack": 2}]
    )
    for number in range(30):
        for piece in episode(number, 4, "open"), episode(number, 10, "terminated", start=4):
            samples = []
            for buffer in (host, mirrored):
                buffer.extend(piece)
                samples.append(batch := buffer.sample((2, 16)))
                buffer.update_tensordict_priority(batch.set("td_error", batch["action"]))
            assert samples[1].device.type == device
            assert same(samples[0], samples[1].cpu())


def test_nested_observations_and_costs_are_kept(tmp_path):
    steps = episode(0, 3)
    for branch in (steps, steps["next"]):
        branch["observation"] = TensorDict({"a/b": branch["observation"].double()}, [3])
    steps["next", "cost"] = torch.ones(3, 2)
    buffer = EpisodicBuffer(tmp_path, 10, n_step=2, discount=0.5)
    buffer.extend(steps)
    assert same(steps, buffer.episodes()[0])
    assert buffer.sample(50)["next", "cost"].unique().tolist() == [1, 1.5]


def test_a_jump_in_the_observations_starts_a_new_episode(tmp_path):
    buffer = EpisodicBuffer(tmp_path, 100)
    buffer.extend(episode(0, 3, "open"))
    with pytest.warns(UserWarning, match="closed as truncated"):
        buffer.extend(episode(1, 2))
    assert same(episode(0, 3), buffer.episodes()[0]) and same(episode(1, 2), buffer.episodes()[1])


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda td: td.exclude("action"), "Missing: 'action'"),
        (lambda td: td.set("extra", torch.zeros(3)), "Unexpected: 'extra'"),
        (lambda td: td.exclude(("next", "terminated")), "needs `terminated`"),
        (lambda td: td.set("action", td["action"].double()), "float64"),
        (lambda td: td.set("action", torch.zeros(3, 2)), r"float32\[2\]"),
        (lambda td: td.set(("next", "reward"), td["action"] / 0), "not finite at step 0"),
    ],
)
def test_unfitting_data_is_refused_whole(tmp_path, spoil, message):
    buffer = EpisodicBuffer(tmp_path, 100)
    buffer.extend(episode(0, 3))
    with pytest.raises(TdrlError, match=message):
        buffer.extend(spoil(episode(1, 3)))
    assert same(episode(0, 3), buffer[:])
