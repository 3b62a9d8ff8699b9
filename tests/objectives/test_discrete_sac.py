"""Discrete SAC, against numbers worked out by hand."""

import pytest
import torch
from tensordict import TensorDict
from torch import nn
from torchrl.data import Binary, Categorical, Composite, Unbounded
from torchrl.objectives import SoftUpdate

from tdrl import TdrlError, make_env
from tdrl.algorithms import SACConfig
from tdrl.modules import CategoricalActor, Critic, GaussianActor
from tdrl.objectives import DiscreteSACLoss


def loss_of(masked, **options):
    """In every state the policy is (1/2, 1/4, 1/4). The critics' minimum is (1, 2, 4), and the
    targets' is (2, 0, 8). The temperature and the discount are 1/2.
    """
    spec = Composite(observation=Unbounded(1))
    if masked:
        spec["action_mask"] = Binary(3, dtype=torch.bool)
    actor = CategoricalActor(spec, Categorical(3), ())
    critic = Critic(spec, Categorical(3), (), outputs=3)
    actor.net[0].bias.data = torch.tensor([2.0, 1, 1]).log()
    nn.init.zeros_(critic.net[0].weight)
    critic.net[0].bias.data = torch.tensor([[[2.0, 4, 8]], [[6.0, 0, 9]]])
    loss = DiscreteSACLoss(actor, critic, discount=0.5, temperature=0.5, **options)
    SoftUpdate(loss, tau=0.1)
    critic.net[0].bias.data.copy_(torch.tensor([[[1.0, 3, 4]], [[2.0, 2, 5]]]))
    return loss


def step(terminated=False, masks=(), **more):
    now, after = {"action": torch.tensor([1]), **more}, {"reward": torch.ones(1, 1)}
    after["terminated"] = torch.tensor([[terminated]])
    for entries, mask in zip((now, after), masks or (None, None), strict=True):
        entries["observation"] = torch.zeros(1, 1)
        entries |= {"action_mask": torch.tensor([mask]).bool()} if mask else {}
    return TensorDict(now | {"next": after}, [1])


def test_the_three_losses():
    # The entropy is 1.5 ln 2 = 1.03972. The target is 1 + (1 + 0 + 2 + 0.51986) / 2 = 2.75993.
    batch = step()
    terms = loss_of(False, target_entropy=0.5)(batch)
    assert terms["loss_qvalue"].item() == pytest.approx(0.24007**2 + 0.75993**2, abs=1e-4)
    assert batch["td_error"].item() == pytest.approx(0.5, abs=1e-5)
    assert terms["loss_actor"].item() == pytest.approx(-(0.5 + 0.5 + 1 + 0.51986), abs=1e-4)
    assert terms["loss_alpha"].item() == pytest.approx(-0.69315 * 0.53972, abs=1e-4)


@pytest.mark.parametrize(
    ("batch", "options", "target"),
    [
        (step(terminated=True), {}, 1.0),
        (step(steps_to_next_obs=torch.tensor([[2]])), {}, 1 + 3.51986 / 4),
        (step(), {"combine": "mean"}, 1 + (2 + 0.5 + 2.125 + 0.51986) / 2),
        (step(), {"center_entropy": True}, 1 + 3 / 2),
    ],
)
def test_targets(batch, options, target):
    error = loss_of(False, **options)(batch)["loss_qvalue"].item()
    assert error == pytest.approx((3 - target) ** 2 + (2 - target) ** 2, abs=1e-4)


def test_masks_limit_the_sums_and_the_target_entropy():
    # Next, the policy is (0, 1/2, 1/2): the target is 1 + (4 + 0.34657) / 2 = 3.17329.
    # Now it is (2/3, 1/3, 0), of entropy 0.63651; and ln 2 / ln 3 = 0.63093.
    loss = loss_of(True, target_entropy=0.5)
    terms = loss(step(masks=([1, 1, 0], [0, 1, 1])))
    assert terms["loss_qvalue"].item() == pytest.approx(0.17329**2 + 1.17329**2, abs=1e-4)
    assert terms["loss_actor"].item() == pytest.approx(-(4 / 3 + 0.31826), abs=1e-4)
    assert terms["loss_alpha"].item() == pytest.approx(-0.69315 * (0.63651 - 0.31546), abs=1e-4)
    terms["loss_actor"].backward()
    # The gradient of the first logit is p0 p1 (Q1 - Q0 + alpha ln(p0 / p1)).
    slope = 2 / 9 * (1 + 0.34657)
    assert loss.actor.net[0].bias.grad.tolist() == pytest.approx([slope, -slope, 0], abs=1e-4)
    assert loss.critic.net[0].bias.grad is None


def test_what_is_for_continuous_actions_is_refused():
    spaces = make_env("CartPole-v1").spaces
    with pytest.raises(TdrlError, match=r"--target-entropy must be from 0 to 0\.693"):
        SACConfig(env="CartPole-v1", target_entropy=-1).resolved(spaces)
    with pytest.raises(TdrlError, match="is for continuous actions"):
        GaussianActor(*spaces.specs())
