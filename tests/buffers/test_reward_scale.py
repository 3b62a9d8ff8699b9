"""The unit that a RewardScale finds, by hand and in both kinds of buffer."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer

from tdrl import EpisodicBuffer
from tdrl.buffers import RewardScale
from tdrl.builders import make_rewards
from tests.helpers import episode

ORDINARY = st.integers(-99, -7) | st.just(0) | st.integers(7, 99)


def steps(*rewards, ending="open"):
    return episode(0, len(rewards), ending, rewards=rewards)


@pytest.mark.parametrize(("ending", "unit"), [("open", 7), ("truncated", 7), ("terminated", 6.4)])
def test_only_a_termination_lowers_the_average(ending, unit):
    scale = RewardScale(horizon=2)
    scale.observe(steps(-8, -8, ending=ending))  # the averages are -4 and -6
    scale.observe(steps(-8, 1))  # -4 - 6 / 2, or -4 - 4.8 / 2
    assert scale.unit == pytest.approx(unit)


@pytest.mark.parametrize(("discount", "worth"), [(0.8, 5), (0.98, 50), (0.995, 50), (1, 50)])
def test_a_lone_reward_is_worth_no_more_than_the_discount_looks_ahead(discount, worth):
    scale = make_rewards(True, 0, 1, discount).scale
    scale.observe(steps(0, 0, 3))
    assert 3 / scale.unit == pytest.approx(worth)


def test_envs_and_streams_have_averages_of_their_own():
    scale, batch = RewardScale(horizon=2), torch.stack([steps(0, 8), steps(8, 0)])
    scale.observe(batch)
    scale.observe(batch, stream="another")
    assert scale.unit == 4
    scale.observe(batch)  # the first env has 2 and 5, and the second 5 and 2.5
    assert scale.unit == 5


def test_no_reward_stays_none_and_the_first_one_is_worth_the_horizon():
    scale = RewardScale()
    assert not scale(steps(0, 0))["next", "reward"].any()
    assert scale(steps(0, 1e-3))["next", "reward"].flatten().tolist() == pytest.approx([0, 50])


@given(st.lists(st.integers(-99, 99), min_size=1), st.sampled_from([1e-9, 1e-3, 1e3, 1e6]))
def test_the_rewards_own_unit_does_not_matter(rewards, factor):
    found = []
    for batch in (steps(*rewards), steps(*(reward * factor for reward in rewards))):
        scale = RewardScale()
        scale.observe(batch)
        found.append(scale(batch)["next", "reward"])
    assert torch.allclose(*found) and found[0].abs().max() <= 50.001


@given(
    st.lists(st.tuples(ORDINARY, st.booleans()), min_size=1, max_size=70),
    st.sampled_from([1, 2.5, 50]),
    st.integers(1, 70),
)
def test_the_unit_is_that_of_a_plain_loop_however_the_steps_are_batched(rows, horizon, size):
    average, largest = 0, 0
    for reward, terminated in rows:
        average = average * (1 - 1 / horizon) + reward / horizon
        largest = max(largest, abs(average), abs(reward) / horizon)
        average *= 0.8 if terminated else 1
    rewards, endings = zip(*rows, strict=True)
    scale, batch = RewardScale(horizon), steps(*rewards)
    batch["next", "terminated"] = torch.tensor(endings)[:, None]
    for part in batch.split(size):
        scale.observe(part)
    assert scale.unit == pytest.approx(largest or 1)


@pytest.mark.parametrize("stock", [False, True])
def test_a_buffer_samples_scaled_rewards_and_stores_the_envs_own(tmp_path, stock):
    options = {"transform": RewardScale(horizon=2), "batch_size": 50}
    if stock:
        buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(9), **options)
    else:
        buffer = EpisodicBuffer(tmp_path, 100, **options)
    buffer.extend(steps(4, 6))
    for _ in range(2):
        assert buffer.sample()["next", "reward"].unique().tolist() == [1, 1.5]
    assert buffer.storage[:]["next", "reward"].flatten().tolist() == [4, 6]


def test_a_new_instance_goes_on_from_a_state():
    first, second = RewardScale(horizon=2), RewardScale(horizon=2)
    first.observe(steps(8, 8))
    second.load_state_dict(first.state_dict())
    assert second.unit == 6
    second.observe(steps(8))
    assert second.unit == 7
