"""The statistics of correlated noise, and its use by actors, collectors and workers."""

import json

import numpy as np
import pytest
import torch
from torchrl.collectors import Collector

from tdrl import TdrlError, make_env
from tdrl.modules import CorrelatedNoise, DeterministicActor, Explorer, GaussianActor, Policy
from tdrl.modules.remote_explorer import describe_explorer, rebuild_explorer

SPACES = make_env("tests.toys:Reach").spaces


def correlation(first, second):
    return np.corrcoef(first.flatten(), second.flatten())[0, 1]


def test_it_is_standard_normal_from_the_start_and_forgets_slowly():
    noise = CorrelatedNoise()
    draws = torch.stack([noise.draw(torch.empty(10_000, 2)) for _ in range(41)])
    assert draws.std((1, 2)).tolist() == pytest.approx([1] * 41, abs=0.025)
    # The mean of 0, 0.7, 0.93 and 0.985, each to the power of the lag.
    found = [correlation(draws[0], draws[lag]) for lag in (1, 10, 40)]
    assert found == pytest.approx([0.654, 0.343, 0.150], abs=0.025)
    assert correlation(draws[..., 0], draws[..., 1]) == pytest.approx(0, abs=0.025)


@pytest.mark.parametrize("agents", [(), (3,)])
def test_only_the_envs_that_begin_an_episode_draw_anew(agents):
    noise, like = CorrelatedNoise(correlations=[1.0]), torch.empty(4, *agents, 2)
    before, is_init = noise.draw(like), torch.tensor([[True], [False], [False], [True]])
    kept = (noise.draw(like, is_init) == before).flatten(1)
    assert kept[1:3].all() and not kept[[0, 3]].any()


def test_a_new_instance_goes_on_from_a_state():
    first, second, like = CorrelatedNoise(), CorrelatedNoise(), torch.empty(3, 2)
    first.draw(like)
    second.load_state_dict(first.state_dict())
    with torch.random.fork_rng():
        expected = first.draw(like)
    assert torch.equal(second.draw(like), expected)


@pytest.mark.parametrize(("kind", "std"), [(GaussianActor, None), (DeterministicActor, 0.1)])
def test_actions_have_the_actors_mean_and_deviation(kind, std):
    actor = kind(*SPACES.specs(), ())
    actor.net[-1].bias.data = torch.tensor([0.3, 0.3, -1, -1][: actor.net[-1].out_features])
    with torch.no_grad():
        unit = actor.bounds.to_unit(CorrelatedNoise(std)(actor, torch.zeros(10_000, 1)))
    found, expected = (unit, (0.2913, 0.1)) if std else (unit.atanh(), (0.3, 0.3679))
    assert (found.mean().item(), found.std().item()) == pytest.approx(expected, abs=0.01)


def test_a_worker_rebuilds_it_and_a_stock_collector_runs_it():
    policy = Policy(SPACES, DeterministicActor(*SPACES.specs(), (8,)))
    description = describe_explorer(Explorer(policy, CorrelatedNoise(0.3, (0.5, 0.9))))
    explorer = rebuild_explorer(json.loads(json.dumps(description)), SPACES)
    assert (explorer.strategy.std, explorer.strategy.correlations) == (0.3, [0.5, 0.9])
    env = make_env("tests.toys:Reach", num_envs=3)
    assert next(iter(Collector(env, explorer, frames_per_batch=30)))["action"].shape == (3, 10, 2)


def test_what_has_no_meaning_is_refused():
    with pytest.raises(TdrlError, match="from 0 to 1"):
        CorrelatedNoise(correlations=[1.5])
    with pytest.raises(TdrlError, match="give CorrelatedNoise a std"):
        CorrelatedNoise()(DeterministicActor(*SPACES.specs(), ()), torch.zeros(1, 1))
