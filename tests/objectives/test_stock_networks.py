"""Our losses take TorchRL's networks, and train them as TorchRL's own losses would."""

import copy

import pytest
import torch
from tensordict.nn import TensorDictModule
from torch import nn
from torch.testing import assert_close
from torchrl import modules as stock
from torchrl import objectives as torchrl
from torchrl.data import Bounded, OneHot
from torchrl.envs import ExplorationType, set_exploration_type

from tdrl import TdrlError, objectives
from tdrl.learners import EagerLearner, EpochLearner, TrustRegionLearner
from tdrl.modules import Critic, GaussianActor
from tests.modules.test_stock_policies import softmax
from tests.objectives.test_contract import terms
from tests.stock import SPECS, transitions
from tests.stock_losses import build

pytestmark = pytest.mark.filterwarnings("ignore:No target network updater")
WIDE = Bounded(torch.tensor([-1.0, -3]), torch.tensor([2.0, 1]))


def actor(name, spec=WIDE):
    return build(name, spec=spec, hidden=(8,)).actor


def critics(count=2, outputs=1):
    nets = [stock.MLP(5, outputs, num_cells=[8]) for _ in range(count)]
    return [stock.ValueOperator(net, ["observation", "action"]) for net in nets]


def value(outputs=1):
    return stock.ValueOperator(nn.Linear(3, outputs))


def batch_of(policy):
    with torch.no_grad(), set_exploration_type(ExplorationType.RANDOM):
        batch = policy(transitions())
    batch["next", "cost"] = torch.rand(32, 1)
    return batch.update({"advantage": torch.randn(32, 1), "value_target": torch.randn(32, 1)})


LOSSES = {
    "sac": lambda: (objectives.SACLoss, actor("sac"), critics()),
    "tqc": lambda: (objectives.TQCLoss, actor("sac"), critics(outputs=5)),
    "redq": lambda: (objectives.REDQLoss, actor("sac"), critics(3)),
    "sac-lag": lambda: (
        objectives.SACLagLoss,
        *(actor("sac"), critics(), critics(), objectives.Constraint([1.0])),
    ),
    "discrete sac": lambda: (
        objectives.DiscreteSACLoss,
        *(softmax(stock.OneHotCategorical), [value(4), value(4)]),
    ),
    "ddpg": lambda: (objectives.DDPGLoss, actor("td3"), critics(1)[0]),
    "d4pg": lambda: (
        objectives.D4PGLoss,
        *(actor("td3"), critics(1, 5), objectives.CategoricalValues(-1, 1, 5)),
    ),
    "td3": lambda: (objectives.TD3Loss, actor("td3"), critics()),
    "td3+bc": lambda: (
        objectives.TD3BCLoss,
        *(stock.Actor(nn.Sequential(nn.Linear(3, 2), nn.Tanh())), critics()),
    ),
    "dqn": lambda: (objectives.DQNLoss, actor("dqn", OneHot(4))),
    "iql": lambda: (objectives.IQLLoss, actor("sac"), critics(), value()),
    "deterministic iql": lambda: (objectives.IQLLoss, actor("td3"), critics(), value()),
    "bc": lambda: (objectives.BCLoss, actor("td3")),
    "stochastic bc": lambda: (objectives.BCLoss, actor("sac")),
    "ppo": lambda: (objectives.PPOLoss, actor("ppo"), value()),
    "a2c": lambda: (objectives.A2CLoss, softmax(stock.OneHotCategorical), value()),
    "trpo": lambda: (objectives.TRPOLoss, actor("ppo"), value()),
}


@pytest.mark.parametrize("name", LOSSES)
def test_each_loss_trains_the_very_networks_that_it_is_given(name):
    kind, *arguments = LOSSES[name]()
    given = [one for each in arguments for one in (each if isinstance(each, list) else [each])]
    weights = list(nn.ModuleList(one for one in given if isinstance(one, nn.Module)).parameters())
    before, loss, batch = copy.deepcopy(weights), kind(*arguments), batch_of(arguments[0])
    if name in ("bc", "deterministic iql"):  # whose own actions leave nothing to imitate
        batch["action"] = WIDE.rand([32])
    if name == "trpo":
        critic = EagerLearner(loss.critic_loss, torch.optim.Adam(loss.critic_loss.parameters()))
        TrustRegionLearner(loss, EpochLearner(critic, lambda rows: rows, 1)).learn(batch)
    else:
        EagerLearner(loss, torch.optim.Adam(loss.parameters())).update(batch)
    assert not any(new.equal(old) for new, old in zip(weights, before, strict=True))


@pytest.mark.parametrize("name", ["sac", "td3", "dqn", "ppo"])
def test_the_terms_are_those_of_torchrls_loss(name):
    spec = OneHot(4) if name == "dqn" else SPECS[1]
    networks = [actor(name, spec), *{"dqn": [], "ppo": [value()]}.get(name, [critics()])]
    batch, copies, l2 = batch_of(networks[0]), copy.deepcopy(networks), {"loss_function": "l2"}
    if name == "sac":
        ours, theirs = objectives.SACLoss(*networks), torchrl.SACLoss(*copies, **l2)
        keys = {"loss_actor": "loss_actor"}
    elif name == "td3":
        ours = objectives.TD3Loss(*networks, target_noise=0)
        theirs = torchrl.TD3Loss(*copies, action_spec=spec, policy_noise=0, **l2)
        keys = {"loss_actor": "loss_actor", "loss_qvalue": "loss_qvalue"}
    elif name == "dqn":
        ours = objectives.DQNLoss(*networks, error="l2")
        theirs = torchrl.DQNLoss(*copies, double_dqn=True)
        keys = {"loss_qvalue": "loss"}
    else:
        batch["action_log_prob"] += torch.randn(32) / 4
        ours = objectives.PPOLoss(*networks)
        theirs = torchrl.ClipPPOLoss(*copies, loss_critic_type="l2", critic_coeff=0.5)
        keys = {"loss_objective": "loss_objective", "loss_critic": "loss_critic"}
    found, wanted = terms(ours, batch.clone()), terms(theirs, batch.clone())
    for own, other in keys.items():
        assert_close(found[own], wanted[other], atol=1e-4, rtol=1e-4)


def test_ours_and_torchrls_networks_mix_and_the_range_is_the_actors():
    loss = objectives.SACLoss(actor("sac"), Critic(*SPECS, (4,)))
    assert loss.actor.bounds.low.tolist() == [-1, -3] and loss.target_entropy == -2
    assert objectives.SACLoss(GaussianActor(*SPECS, (4,)), critics(3)).critic.members == 3


@pytest.mark.parametrize(
    ("kind", "own", "message"),
    [
        (objectives.TD3Loss, lambda: stock.Actor(nn.Linear(3, 2)), "End it with TanhModule"),
        (objectives.TD3Loss, lambda: stock.Actor(nn.LazyLinear(2)), "call the actor once"),
        (objectives.TD3Loss, lambda: actor("sac"), "cannot train a TanhNormal"),
        (objectives.SACLoss, lambda: actor("td3"), "ProbabilisticActor"),
        (objectives.SACLoss, lambda: actor("dqn", OneHot(4)), "discrete actions"),
        (objectives.PPOLoss, lambda: actor("td3"), "give a ProbabilisticActor"),
        (objectives.TD3Loss, lambda: TensorDictModule(nn.Linear(3, 2), ["x"], ["y"]), "`action`"),
    ],
)
def test_an_actor_that_does_not_fit_the_loss_is_refused(kind, own, message):
    with pytest.raises(TdrlError, match=message):
        kind(own(), critics())


@pytest.mark.parametrize("name", ["dqn", "sac"])
def test_an_actor_that_reads_the_mask_bootstraps_from_allowed_actions_only(name):
    scores, batch = nn.Linear(3, 4), transitions()
    scores.weight.data.zero_()
    scores.bias.data = torch.arange(4.0)
    allowed = (torch.arange(4) == 1).expand(32, 4)
    batch.update({"action": torch.zeros(32).long(), "action_mask": torch.ones(32, 4).bool()})
    batch["next"].update({"action_mask": allowed, "reward": torch.zeros(32, 1)})
    batch["next", "terminated"].zero_()
    if name == "dqn":
        network = stock.QValueActor(scores, spec=OneHot(4), action_mask_key="action_mask")
        loss = objectives.DQNLoss(network, discount=0.5)
    else:
        network = stock.ProbabilisticActor(
            TensorDictModule(nn.Linear(3, 4), ["observation"], ["logits"]),
            {"logits": "logits", "mask": "action_mask"},
            distribution_class=stock.MaskedCategorical,
        )
        loss = objectives.DiscreteSACLoss(network, stock.ValueOperator(scores), discount=0.5)
        with pytest.raises(TdrlError, match="action mask"):
            objectives.PPOLoss(network, value())
    loss(batch)
    assert_close(batch["td_error"], torch.full((32,), 0.5))
