"""The novelty bonus against NumPy, and what it does to sampled rewards."""

import copy

import numpy as np
import pytest
import torch
from tensordict import TensorDict
from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer

from tdrl import TdrlError
from tdrl.buffers import NoveltyBonus


def batch_of(observations):
    after = {"observation": observations, "reward": torch.ones_like(observations[..., :1])}
    return TensorDict({"next": after}, observations.shape[:-1])


def bonuses(bonus, observations):
    return bonus(batch_of(observations))["next", "reward"].squeeze(-1) - 1


def test_novelty_is_the_elliptical_bonus_over_its_mean():
    bonus = NoveltyBonus(3, features=16)
    seen, asked = torch.randn(500, 3) * 7 + 100, torch.randn(50, 3) * 9 + 100
    bonus.fit(seen)

    def features(x):
        standard = (x.numpy() - seen.numpy().mean(0)) / seen.numpy().std(0)
        return np.cos(standard @ bonus.frequencies.numpy() + bonus.phases.numpy()) * (2 / 16) ** 0.5

    inverse = np.linalg.inv(features(seen).T @ features(seen) / 500 + 1e-4 * np.eye(16))
    usual, own = (np.einsum("ni,ij,nj->n", f, inverse, f) for f in map(features, (seen, asked)))
    expected = np.minimum(own / usual.mean(), 5)
    assert bonus.novelty(asked).numpy() == pytest.approx(expected, rel=1e-3)


def test_a_rare_observation_gains_what_the_common_ones_lose():
    observations = torch.randn(8, 100, 2)
    observations[3, 5] = 6
    found = bonuses(NoveltyBonus(2, weight=0.2), observations)
    assert found[3, 5] == found.max() and 0.75 < found.max() < 1
    assert found.min() > -0.2 and found.mean().abs() < 1e-6


def test_what_is_often_sampled_stops_being_novel():
    bonus, far = NoveltyBonus(2, memory=256), torch.full((1, 2), 9.0)
    bonuses(bonus, torch.randn(512, 2))
    assert bonus.novelty(far) == 5
    for _ in range(8):
        bonuses(bonus, torch.randn(512, 2) + far)
    assert bonus.novelty(far) < 1 and bonus.novelty(0 * far) == 5


def test_identical_observations_and_no_weight_give_no_bonus():
    assert bonuses(NoveltyBonus(2), torch.full((9, 2), 1000.0)).abs().max() < 1e-6
    assert not bonuses(NoveltyBonus(2, weight=0), torch.randn(9, 2)).any()


def test_a_new_instance_goes_on_from_a_state():
    first, second = NoveltyBonus(2, memory=40), NoveltyBonus(2, memory=40)
    batches = torch.randn(9, 100, 2)
    for observations in batches[:3]:
        bonuses(first, observations)
    second.load_state_dict(first.state_dict())
    for observations in batches[3:]:
        assert bonuses(first, observations).equal(bonuses(second, observations))


def test_in_a_stock_buffer_it_leaves_stored_rewards_alone():
    buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(99), transform=NoveltyBonus(2))
    buffer.extend(batch_of(torch.randn(99, 2)))
    assert buffer.sample(64)["next", "reward"].std() > 0.01
    assert (buffer.storage[:]["next", "reward"] == 1).all()


def test_another_observation_is_refused():
    with pytest.raises(TdrlError, match="needs 3 numbers"):
        bonuses(NoveltyBonus(3), torch.randn(6, 2))


@pytest.mark.parametrize(("precision", "error"), [("float32", 1e-4), ("bfloat16", 0.03)])
def test_compiled_it_gives_the_eager_bonus_whatever_it_has_kept(precision, error):
    eager, stored = NoveltyBonus(3, memory=64), torch.randn(400, 3)
    compiled = copy.deepcopy(eager)
    compiled.use_compiler(precision)
    for turn in range(8):  # with several fits
        if turn == 5:
            stored[::2] = torch.randn(200, 3)  # other observations under the same indices
        index = torch.randint(400, (3, 100))
        batch = batch_of(stored[index]).set("index", index // 2)  # two rows want each slot
        resumed = copy.deepcopy(compiled) if turn == 6 else None
        found = compiled(batch.clone())["next", "reward"]
        assert torch.allclose(found, eager(batch.clone())["next", "reward"], atol=error)
        assert resumed is None or found.equal(resumed(batch.clone())["next", "reward"])
    assert compiled._compiled._function.reason is None


def test_a_constant_feature_does_not_make_rows_pass_for_each_other():
    eager = NoveltyBonus(3)
    compiled = copy.deepcopy(eager)
    compiled.use_compiler("float32")
    for _ in range(4):  # other rows under the same indices, as in a large buffer or with HER
        rows = torch.cat([torch.randn(256, 2), torch.full((256, 1), 100.0)], 1)
        batch = batch_of(rows).set("index", torch.arange(256))
        found, expected = (each(batch.clone())["next", "reward"] for each in (compiled, eager))
        assert torch.allclose(found, expected, atol=1e-4)


@pytest.mark.parametrize(
    "change",
    [
        lambda bonus: bonus.whitening.mul_(0.5),
        lambda bonus: setattr(bonus, "phases", bonus.phases + 1),
        lambda bonus: setattr(bonus, "novelty", lambda rows: rows[..., 0]),
        lambda bonus: bonus.load_state_dict(bonus.state_dict() | {"mean": torch.ones(3)}),
    ],
)
def test_kept_values_do_not_outlast_a_change(change):
    eager, batch = NoveltyBonus(3), batch_of(torch.randn(256, 3)).set("index", torch.arange(256))
    compiled = copy.deepcopy(eager)
    compiled.use_compiler("float32")
    for bonus in (compiled, eager):
        bonus(batch.clone())
        change(bonus)
    found, expected = (each(batch.clone())["next", "reward"] for each in (compiled, eager))
    assert torch.allclose(found, expected, atol=1e-4)


def test_on_another_device_nothing_is_read_back_between_fits():
    bonus = NoveltyBonus(2)
    bonuses(bonus, torch.randn(600, 2))
    assert bonuses(bonus, torch.randn(4, 32, 2).to("meta")).is_meta  # which has no values to read
    assert bonus.whitening.is_meta and bonus.weight.is_cpu
