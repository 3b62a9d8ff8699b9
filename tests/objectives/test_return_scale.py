"""The return scale with wild rewards and costs, and after a run in other units."""

import pytest
import torch

from tdrl.objectives import Constraint, ReturnScale
from tests.helpers import episode


def steps(unit=1.0):
    batch = episode(0, 400)
    values = torch.rand(2, 400, 1, generator=torch.Generator().manual_seed(0)) * unit
    batch["next", "reward"], batch["next", "cost"] = values
    return batch


def observed(batch, scale=None):
    scale = scale or ReturnScale(0.5, costs=1)
    for step in batch.split(1):
        scale.observe(step)
    return scale


@pytest.mark.parametrize("wild", [65_535, -1e30])
@pytest.mark.parametrize("at", [0, 200])
@pytest.mark.parametrize("key", ["reward", "cost"])
def test_a_wild_value_leaves_the_deviations_alone_and_is_clipped(key, at, wild):
    batch = steps()
    batch["next", key][at] = wild
    scale = observed(batch)
    assert scale.deviation == pytest.approx(observed(steps()).deviation, rel=0.05)
    assert scale.clip(batch.clone())["next", key].abs().max() <= 1
    replayed = Constraint([1], scale=scale).clip_costs(batch.clone())["next"]
    assert replayed["cost"].abs().max() <= 1
    assert torch.equal(replayed["reward"], batch["next", "reward"])


@pytest.mark.parametrize(("earlier", "count"), [(1, 800), (1000, 400), (0.001, 400)])
def test_earlier_moments_are_kept_if_they_are_alike(earlier, count):
    scale, own = ReturnScale(0.5, costs=1), observed(steps()).deviation
    scale.start_from(observed(steps(earlier)).state_dict())
    assert scale.deviation == pytest.approx(own * earlier)
    scale.observe(steps())
    assert scale.deviation == pytest.approx(own)
    assert scale.state_dict()["moments"][0] == [count, count]
