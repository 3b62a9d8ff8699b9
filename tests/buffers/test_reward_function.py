"""Rewards that a function gives as steps are sampled."""

import threading

import pytest
import torch

from tdrl import EpisodicBuffer, TdrlError
from tdrl.buffers import PooledBuffers, SequenceSampler, UniformSampler
from tdrl.buffers.mixed import SharedReplay
from tests.buffers.test_hindsight import ACHIEVED, DESIRED, NAME, filled, steps_by_name
from tests.helpers import episode

# The squares of 1, 2, 4 and 8, summed over up to three steps with a discount of a half.
SUMS = {1: [1, 4, 16, 64], 3: [1 + 2 + 4, 4 + 8 + 16, 16 + 32, 64]}


def squared(steps):
    assert "steps_to_next_obs" not in steps and not torch.is_grad_enabled()
    assert threading.current_thread() is threading.main_thread()
    return steps["next", "reward"] ** 2


def four_steps(path, **options):
    buffer = EpisodicBuffer(path, 100, discount=0.5, **({"sampler": UniformSampler(0)} | options))
    buffer.extend(episode(0, 4, rewards=[1, 2, 4, 8]))
    return buffer


def has_rewards(batch, by_step):
    expected = torch.tensor(by_step).float()[batch["observation"][..., -1:].long()]
    return torch.equal(batch["next", "reward"], expected)


@pytest.mark.parametrize("n_step", [1, 3])
@pytest.mark.parametrize(
    "options",
    [{}, {"prefetch": 2}, {"device": "cpu"}, {"sampler": SequenceSampler(3, 1, seed=0)}],
    ids=["plain", "prefetch", "device", "sequences"],
)
def test_it_pays_for_single_steps_before_sums_and_transforms(n_step, options, tmp_path):
    buffer = four_steps(tmp_path, n_step=n_step, reward=squared, **options)
    buffer.append_transform(lambda batch: batch.set(("next", "reward"), -batch["next", "reward"]))
    for _ in range(3):
        assert has_rewards(buffer.sample((2, 20)), [-total for total in SUMS[n_step]])
    assert buffer.n_step == n_step
    assert buffer.episodes()[0]["next", "reward"][:, 0].tolist() == [1, 2, 4, 8]


def test_each_step_has_its_own_stack_of_frames(tmp_path):
    def time_in_the_oldest_frame(steps):
        return steps["next", "observation"][:, 1]

    buffer = four_steps(tmp_path, n_step=2, frame_stack=3, reward=time_in_the_oldest_frame)
    assert has_rewards(buffer.sample(50), [0 + 0, 0 + 0.5, 1 + 1, 2])


@pytest.mark.parametrize("n_step", [1, 3])
def test_it_sees_relabelled_goals_and_rewards(n_step, tmp_path):
    def with_distance(steps):
        after = steps["next", "observation"]
        return steps["next", "reward"] + (after[:, [ACHIEVED]] - after[:, [DESIRED]]).abs()

    options = {"share": 0.5, "n_step": n_step, "discount": 0.9}
    plain = filled(tmp_path / "plain", **options).sample(200)
    buffer = filled(tmp_path / "own", reward=with_distance, **options)
    steps = steps_by_name(buffer)
    for row, before in zip(buffer.sample(200), plain, strict=True):
        rest = steps[row["observation"][NAME].item()][: int(row.get("steps_to_next_obs", 1))]
        distances = (rest["next", "observation"][:, ACHIEVED] - row["observation"][DESIRED]).abs()
        added = sum(0.9**t * distance for t, distance in enumerate(distances.tolist()))
        assert row["next", "reward"] - before["next", "reward"] == pytest.approx(added, abs=1e-4)


def test_setting_it_applies_to_the_next_sample(tmp_path):
    buffer = four_steps(tmp_path, n_step=3, prefetch=2)
    buffer.sample(20)
    buffer.reward = squared
    assert has_rewards(buffer.sample(20), SUMS[3])
    buffer.reward = None
    assert has_rewards(buffer.sample(20), [3, 6, 8, 8])
    buffer.reward = squared
    assert all(has_rewards(buffer.sample(20), SUMS[3]) for _ in range(3))


def test_batches_that_were_read_ahead_resume(tmp_path):
    buffer = four_steps(tmp_path, n_step=3, prefetch=2, reward=squared)
    buffer.sample(20)
    state, first = buffer.state_dict(), [buffer.sample(20) for _ in range(4)]
    buffer.reward = None
    buffer.load_state_dict(state)
    buffer.reward = squared
    assert all((buffer.sample(20) == batch).all() for batch in first)


def test_it_pays_for_the_steps_of_shared_buffers(tmp_path):
    main, earlier = four_steps(tmp_path / "main"), four_steps(tmp_path / "earlier")
    replay = SharedReplay(main, PooledBuffers([earlier], main), 0.5)
    replay.reward = squared
    assert has_rewards(replay.sample(40), SUMS[1])


def test_rewards_of_another_shape_are_refused(tmp_path):
    buffer = four_steps(tmp_path, reward=lambda steps: steps["observation"])
    with pytest.raises(TdrlError, match=r"returned the shape \[5, 2\].*\[5, 1\]"):
        buffer.sample(5)
