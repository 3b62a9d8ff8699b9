"""What the entropy bonus adds to the value of going on."""

import pytest
import torch

from tdrl import make_env
from tdrl.modules import Critic, GaussianActor
from tdrl.objectives import SACLoss


@pytest.mark.parametrize(("center", "bonus"), [(False, -7.162), (True, 0)])
def test_centered_entropy_adds_nothing_on_average(center, bonus):
    env = make_env("tests.toys:Reach")
    actor, critic = GaussianActor(*env.spaces.specs(), ()), Critic(*env.spaces.specs(), ())
    for parameter in (*actor.parameters(), *critic.parameters()):
        parameter.data.zero_()
    actor.net[-1].bias.data[2:] = -5  # an entropy of 2 (log(2 pi e) / 2 - 5)
    batch = env.rollout(1).expand(5000).clone().set(("next", "reward"), torch.full((5000, 1), 50.0))
    SACLoss(actor, critic, discount=1, temperature=1, center_entropy=center)(batch)
    assert batch["td_error"].mean().item() - 50 == pytest.approx(bonus, abs=0.05)
    assert batch["td_error"].std().item() == pytest.approx(1, abs=0.1)
