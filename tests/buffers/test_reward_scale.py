"""The unit that a RewardScale finds, by hand and in both kinds of buffer."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tensordict import TensorDict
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


def observed(*batches, **options):
    scale = RewardScale(**options)
    for batch in batches:
        for step in batch.split(1, -1):
            scale.observe(step)
    return scale


@pytest.mark.parametrize("wild", [65_535, -65_535, 1e30, -3e38])
@pytest.mark.parametrize("at", [[0], [1], [150], [0, 1, 2], [10, 90, 170, 250]])
@pytest.mark.parametrize("envs", [1, 16])
def test_wild_rewards_leave_the_unit_alone_and_are_clipped(wild, at, envs):
    rewards = torch.rand(300, generator=torch.Generator().manual_seed(0))
    clean = observed(steps(*rewards.tolist()))
    rewards[at] = wild
    scale = observed(batch := steps(*rewards.tolist()).expand(envs, -1))
    assert scale.unit == pytest.approx(clean.unit, rel=0.1)
    assert scale(batch.clone())["next", "reward"].abs().max() < 5
    assert scale.unit == pytest.approx(clean.unit, rel=0.1)


def test_a_goal_that_ends_its_episode_counts_in_full_at_once():
    batch = steps(*[-0.001] * 99, 100, ending="terminated")
    assert observed(batch)(batch)["next", "reward"][-2:].flatten().tolist() == pytest.approx(
        [-0.0005, 50]
    )


def test_a_rare_reward_among_small_ones_counts_at_once_and_sets_the_unit_when_it_recurs():
    batch = steps(*[-0.01] * 299, 1)
    assert observed(batch)(batch.clone())["next", "reward"][-1] == 50
    assert observed(batch).unit < 0.011 and observed(*[batch] * 4).unit == pytest.approx(1 / 50)


def test_a_glitch_in_a_sparse_task_gives_way_to_its_first_real_reward():
    assert observed(steps(0, 1e30, 0, 0, 1, 0)).unit == pytest.approx(1 / 50)


def test_a_wild_reward_that_was_never_observed_does_not_set_the_unit():
    scale = observed(steps(*[1] * 500))
    assert scale(steps(*[1] * 99, -65_535))["next", "reward"].min() == -50
    assert scale.unit == pytest.approx(1, rel=1e-3)


@pytest.mark.parametrize(("earlier", "unit"), [(3, 3), (1000, 1), (0.001, 1)])
def test_an_earlier_unit_is_kept_if_it_is_alike(earlier, unit):
    scale = RewardScale(horizon=1)
    scale.start_from(observed(steps(earlier), horizon=1).state_dict())
    assert scale.unit == pytest.approx(earlier)
    scale.observe(steps(1))
    assert scale(steps(1))["next", "reward"].item() == pytest.approx(1 / unit)


def test_observed_rewards_are_scaled_on_another_device_without_being_read_back():
    scale = RewardScale()
    scale.observes_all = True
    rewards = torch.ones(4, 1, device="meta")  # which has no values to read
    assert scale(TensorDict({"next": {"reward": rewards}}, 4))["next", "reward"].is_meta
