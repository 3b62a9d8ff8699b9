"""The distribution over numbers and choices, and SAC's gradient for it."""

import math
from itertools import product

import pytest
import torch
from gymnasium import spaces
from tensordict import TensorDict
from torch.distributions import Categorical, Normal

from tdrl import TdrlError
from tdrl.envs.specs.reading import gymnasium_spaces
from tdrl.modules import Critic, GaussianActor, MixedGaussianActor, MixedNormalActor
from tdrl.objectives import MixedSACLoss, SACLoss

CHOICES = spaces.MultiDiscrete([3, 2, 4])
MIXED = spaces.Tuple([CHOICES, spaces.Box(0, 4, (2,))])


def specs(space):
    torch.manual_seed(0)
    return gymnasium_spaces(spaces.Box(-1, 1, (2,)), space).specs()


def test_log_probability_and_entropy_are_those_of_the_factors():
    actor, x = MixedNormalActor(*specs(MIXED), (8,), initial_std=0.5), torch.randn(50_000, 2)
    torch.nn.init.normal_(actor.net[-1].weight, std=0.5)
    with torch.no_grad():
        (sample, log_prob), outputs = actor.sample(x), actor.net(x)
        entropy, chosen = actor.distribution(x).entropy(), actor.to_action(sample)[:, 2:].long()
    parts = [Categorical(logits=each) for each in outputs[:, :9].split([3, 2, 4], 1)]
    table, rows = outputs[:, 9:].view(-1, 10, 2), torch.arange(len(x))
    shifts = sum(table[rows, first + chosen[:, i]] for i, first in enumerate((1, 4, 6)))
    normal = Normal(table[:, 0] + shifts / 3**0.5, 0.5)
    wanted = sum(part.log_prob(chosen[:, i]) for i, part in enumerate(parts))
    torch.testing.assert_close(log_prob, wanted + normal.log_prob(sample[:, :2]).sum(1))
    torch.testing.assert_close(entropy, sum(p.entropy() for p in parts) + normal.entropy().sum(1))
    assert (log_prob + entropy).mean().abs() < 0.03  # so it draws from them


@pytest.mark.parametrize("alternatives", [2, 8])
@pytest.mark.parametrize("space", [CHOICES, MIXED], ids=["choices", "mixed"])
def test_the_actors_gradient_is_that_of_the_sum_over_all_combinations(space, alternatives):
    both = specs(space)
    actor, critic = MixedGaussianActor(*both, ()), Critic(*both, (8,), members=1)
    for weight in critic.parameters():
        torch.nn.init.normal_(weight, std=0.5)
    loss = MixedSACLoss(actor, critic, temperature=0.3, alternatives=alternatives)
    x, bias = torch.tensor([[0.5, -1.0]]), actor.net[-1].bias
    found = loss.policy_terms(x.expand(20_000, 2), None)["loss_actor"]

    outputs, numbers, wanted = actor.net(x)[0], actor.bounds.numbers, 0
    parts = [each.log_softmax(0) for each in outputs[:9].split([3, 2, 4])]
    table, log_std = outputs[9 : 9 + 10 * numbers].view(10, numbers), outputs[9 + 10 * numbers :]
    for choice in product(range(3), range(2), range(4)):
        one_hot = torch.cat([torch.eye(n)[i] for n, i in zip((3, 2, 4), choice, strict=True)])
        normal = Normal(table[0] + one_hot @ table[1:] / 3**0.5, log_std.exp(), validate_args=False)
        drawn = normal.rsample([2000])
        density = (normal.log_prob(drawn) + 2 * drawn.cosh().log()).sum(1).mean()
        action = torch.cat([drawn.tanh(), one_hot.expand(2000, 9)], 1)
        log_prob = sum(part[i] for part, i in zip(parts, choice, strict=True))
        value = critic(x.expand(2000, 2), action).mean() - 0.3 * (density + log_prob)
        wanted = wanted - log_prob.exp() * value
    assert found.item() == pytest.approx(wanted.item(), abs=0.03)
    gradients = [torch.autograd.grad(each, bias)[0] for each in (found, wanted)]
    assert gradients[1][:9].abs().max() > 0.1
    torch.testing.assert_close(*gradients, atol=0.02, rtol=0)


def test_each_temperature_follows_its_own_entropy():
    both = specs(MIXED)
    actor, critic = MixedGaussianActor(*both, (8,)), Critic(*both, (8,))
    loss = MixedSACLoss(actor, critic, target_entropy=5.0, choice_entropy=0.5)
    terms = loss.policy_terms(torch.randn(64, 2), None)
    terms["loss_alpha"].backward()
    assert (loss.log_alpha.grad - terms["entropy"]).item() == pytest.approx(-5)
    target = terms["choice_entropy"] - loss.log_choice_alpha.grad
    assert target.item() == pytest.approx(0.5 * math.log(24))


@pytest.mark.filterwarnings("ignore:No target network updater")
def test_the_parts_for_continuous_actions_refuse_choices():
    both = specs(MIXED)
    with pytest.raises(TdrlError, match="the env's are mixed"):
        GaussianActor(*both)
    after = {"observation": torch.zeros(2, 2), "reward": torch.zeros(2, 1)}
    after["terminated"] = torch.zeros(2, 1, dtype=torch.bool)
    batch = TensorDict(observation=torch.zeros(2, 2), action=torch.zeros(2, 5), next=after)
    with pytest.raises(TdrlError, match="MixedSACLoss"):
        SACLoss(MixedGaussianActor(*both, (8,)), Critic(*both, (8,)))(batch.auto_batch_size_(1))
