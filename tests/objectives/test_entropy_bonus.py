"""What the entropy bonus adds to the value of going on, and how far its weight falls."""

import pytest
import torch

from tdrl import make_env
from tdrl.modules import Critic, GaussianActor
from tdrl.objectives import SACLoss


def narrow_policy():
    env = make_env("tests.toys:Reach")
    actor, critic = GaussianActor(*env.spaces.specs(), ()), Critic(*env.spaces.specs(), ())
    for parameter in (*actor.parameters(), *critic.parameters()):
        parameter.data.zero_()
    actor.net[-1].bias.data[2:] = -5  # an entropy of 2 (log(2 pi e) / 2 - 5)
    batch = env.rollout(1).expand(5000).clone().set(("next", "reward"), torch.full((5000, 1), 50.0))
    return actor, critic, batch


@pytest.mark.parametrize(("center", "bonus"), [(False, -7.162), (True, 0)])
def test_centered_entropy_adds_nothing_on_average(center, bonus):
    actor, critic, batch = narrow_policy()
    SACLoss(actor, critic, discount=1, temperature=1, center_entropy=center)(batch)
    assert batch["td_error"].mean().item() - 50 == pytest.approx(bonus, abs=0.05)
    assert batch["td_error"].std().item() == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize(
    ("temperature", "target", "slope"),
    [(0.2, -9, 1.838), (0.2, -5, -2.162), (0.05, -9, 0), (0.05, -5, -2.162)],
)
def test_a_temperature_below_its_minimum_can_only_rise(temperature, target, slope):
    actor, critic, batch = narrow_policy()
    loss = SACLoss(
        actor, critic, temperature=temperature, target_entropy=target, min_temperature=0.1
    )
    loss(batch)["loss_alpha"].backward()
    assert loss.log_alpha.grad.item() == pytest.approx(slope, abs=0.05)
