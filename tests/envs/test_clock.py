from types import SimpleNamespace

import pytest
import torch
from torchrl.envs import TransformedEnv

from tdrl import TdrlError, make_env
from tdrl.envs import FixedPeriod, StepClock
from tdrl.randomness import OwnGenerator
from tests.tank import Tank


@pytest.fixture
def now(monkeypatch):
    """A time that only sleeping moves."""

    def sleep(seconds):
        fake.seconds += seconds

    fake = SimpleNamespace(seconds=0.0, sleep=sleep, perf_counter=lambda: fake.seconds)
    monkeypatch.setattr("tdrl.envs.stock.clock.time", fake)
    return fake


def test_jitter_does_not_add_up_and_a_late_step_starts_no_burst(now):
    clock, moments = StepClock(10), []
    for work in (3, 11, 3, 47, 1, 1, 0):
        clock.wait()
        moments.append(now.seconds)
        now.sleep(work)
    assert moments == [0, 10, 21, 30, 77, 87, 97]
    assert (clock.steps, clock.late_steps, clock.max_lateness) == (7, 1, 37)


def test_a_reset_makes_no_step_late_or_early(now):
    clock, moments = StepClock(10), []
    for reset in (5, 2, 500, 0):
        clock.restart()
        now.sleep(reset)
        clock.wait()
        moments.append(now.seconds)
    assert (moments, clock.late_steps) == ([5, 15, 515, 525], 0)


def test_the_transform_paces_any_env(now):
    env = TransformedEnv(make_env(Tank, costs=0), pace := FixedPeriod(0.5))
    env.rollout(25, break_when_any_done=False)
    assert (now.seconds, pace.clock.steps) == (12, 25)


@pytest.mark.parametrize("period", [0, -1, float("nan"), float("inf")])
def test_a_period_is_a_positive_number(period):
    with pytest.raises(TdrlError, match="above 0"):
        StepClock(period)


def test_an_own_generator_leaves_the_global_one_alone():
    own, ones = OwnGenerator(), torch.ones(3)
    before = torch.get_rng_state()
    with own:
        draws = [torch.randn_like(ones), torch.rand(3), ones.clone().exponential_()]
        draws += [torch.randint(9, (3,)), torch.randint_like(ones, 9), ones.multinomial(1)]
        assert not torch.equal(torch.randn_like(ones), draws[0])
    assert torch.equal(before, torch.get_rng_state())
