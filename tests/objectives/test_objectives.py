"""Each loss against TorchRL's on the same weights and noise, or against numbers worked by hand."""

import itertools
import math

import pytest
import torch
from tensordict import TensorDict
from torch import nn
from torch.testing import assert_close
from torchrl import objectives as torchrl
from torchrl.data import Bounded, Categorical

from tdrl import objectives
from tdrl.modules import Critic, DeterministicActor, GaussianActor, QNetwork
from tdrl.modules.networks.layers import mlp
from tests import stock
from tests.stock import SPECS, transitions

HIDDEN = (8, 8)


def with_updater(loss):
    torchrl.SoftUpdate(loss, tau=0.1)
    return loss


def shift_targets(loss):
    """Targets that differ from their sources, so that mixing the two up shows."""
    for name, tensor in loss.named_buffers():
        if name.startswith("target_") and name.endswith(("weight", "bias")):
            tensor.mul_(0.7)
    return loss


def gradients(params):
    return [value.grad for _, value in sorted(params.items(True, True)) if value.requires_grad]


def compare(ours, theirs, batch, terms, critic_params="qvalue_network_params"):
    theirs.make_value_estimator(gamma=0.9)
    outputs = []
    for loss in (ours, theirs):
        shift_targets(with_updater(loss))
        torch.manual_seed(1)
        output = loss(batch.clone())
        sum(value for name, value in output.items() if name.startswith("loss")).backward()
        outputs.append(output)
    for our_name, their_name in terms.items():
        assert_close(outputs[0][our_name], outputs[1][their_name], rtol=1e-4, atol=1e-5)
    pairs = zip(gradients(ours.actor_params), gradients(theirs.actor_network_params), strict=True)
    for our, their in pairs:
        assert_close(our, their, rtol=1e-3, atol=1e-5)
    pairs = zip(
        gradients(ours.critic_params), gradients(getattr(theirs, critic_params)), strict=True
    )
    for our, their in pairs:
        assert_close(our.mT.flatten(), their.flatten(), rtol=1e-3, atol=1e-5)


def same_names(*names):
    return {name: name for name in names}


@pytest.mark.parametrize("n_step", [False, True])
@pytest.mark.parametrize("layer_norm", [False, True])
def test_sac_agrees_with_torchrl(n_step, layer_norm):
    actor, critic = GaussianActor(*SPECS, HIDDEN), Critic(*SPECS, HIDDEN, layer_norm=layer_norm)
    theirs = torchrl.SACLoss(
        stock.gaussian_actor(actor), stock.critics(critic), loss_function="l2", alpha_init=0.3
    )
    ours = objectives.SACLoss(actor, critic, discount=0.9, temperature=0.3)
    batch = transitions()
    if n_step:
        batch["steps_to_next_obs"] = torch.randint(1, 4, (32, 1))
    compare(ours, theirs, batch, same_names("loss_qvalue", "loss_actor", "loss_alpha", "entropy"))
    assert_close(ours.log_alpha.grad, theirs.log_alpha.grad)


def test_ddpg_agrees_with_torchrl():
    actor, critic = DeterministicActor(*SPECS, HIDDEN), Critic(*SPECS, HIDDEN, members=1)
    theirs = torchrl.DDPGLoss(
        stock.deterministic_actor(actor), *stock.critics(critic), delay_actor=True
    )
    ours = objectives.DDPGLoss(actor, critic, discount=0.9)
    terms = {"loss_qvalue": "loss_value", "loss_actor": "loss_actor"}
    compare(ours, theirs, transitions(), terms, "value_network_params")


@pytest.mark.parametrize("name", ["TD3Loss", "TD3BCLoss"])
def test_td3_and_td3bc_agree_with_torchrl(name):
    actor, critic = DeterministicActor(*SPECS, HIDDEN), Critic(*SPECS, HIDDEN)
    theirs = getattr(torchrl, name)(
        stock.deterministic_actor(actor),
        stock.critics(critic),
        action_spec=SPECS[1],
        loss_function="l2",
        policy_noise=0.9,
        noise_clip=0.95,
    )
    ours = getattr(objectives, name)(
        actor, critic, discount=0.9, target_noise=0.9, target_noise_clip=0.95
    )
    compare(ours, theirs, transitions(), same_names("loss_qvalue", "loss_actor"))


def constant(network, outputs):
    """Make the network give `outputs` whatever its input."""
    last = network.net[-1] if hasattr(network, "net") else network[-1]
    nn.init.zeros_(last.weight)
    last.bias.data = torch.tensor(outputs, dtype=torch.float32).reshape(last.bias.shape)
    return network


def constant_critic(outputs):
    return constant(Critic(*SPECS, HIDDEN, members=len(outputs), outputs=len(outputs[0])), outputs)


def one_step(reward, terminated=False, **entries):
    batch = transitions(1).update({key: torch.tensor(value) for key, value in entries.items()})
    flags = {"terminated": terminated, "truncated": True, "done": True}
    for key, value in {"reward": float(reward), **flags}.items():
        batch["next", key] = torch.tensor([[value]])
    return batch


NO_BONUS = {"temperature": 0, "tune_temperature": False, "discount": 0.5}


@pytest.mark.parametrize(("terminated", "target"), [(False, 1 + 0.5 * 4), (True, 1)])
def test_only_termination_stops_the_bootstrap(terminated, target):
    loss = objectives.SACLoss(GaussianActor(*SPECS), constant_critic([[4], [6]]), **NO_BONUS)
    terms = with_updater(loss)(one_step(1, terminated))
    assert terms["loss_qvalue"] == (4 - target) ** 2 + (6 - target) ** 2
    assert "loss_alpha" not in terms


def test_priority_weights_scale_the_critic_loss():
    loss = objectives.DDPGLoss(DeterministicActor(*SPECS), constant_critic([[4]]), discount=0.5)
    batch = one_step(5, priority_weight=[0.25])
    assert with_updater(loss)(batch)["loss_qvalue"] == 0.25 * 3**2
    assert batch["td_error"].tolist() == [3]


def test_redq_targets_the_minimum_of_a_fresh_subset():
    values = [1, 2, 4, 8]
    critic = constant_critic([[value] for value in values])
    loss = with_updater(objectives.REDQLoss(GaussianActor(*SPECS), critic, subset=2, **NO_BONUS))
    outputs = [loss(one_step(0)) for _ in range(300)]
    seen = [output["loss_qvalue"].item() for output in outputs]
    minima = [min(pair) for pair in itertools.combinations(values, 2)]
    losses = [sum((value - 0.5 * minimum) ** 2 for value in values) for minimum in minima]
    assert set(seen) == set(losses)
    for value in set(losses):
        assert seen.count(value) / 300 == pytest.approx(losses.count(value) / 6, abs=0.08)
    assert outputs[0]["loss_actor"] == -sum(values) / 4


def test_redq_with_its_whole_ensemble_has_torchrls_sac_targets():
    actor, critic, batch = (
        GaussianActor(*SPECS, HIDDEN),
        Critic(*SPECS, HIDDEN, members=3),
        transitions(),
    )
    theirs = torchrl.SACLoss(
        stock.gaussian_actor(actor), stock.critics(critic), num_qvalue_nets=3, loss_function="l2"
    )
    values = []
    for loss in (objectives.REDQLoss(actor, critic, subset=3), theirs):
        torch.manual_seed(1)
        values.append(shift_targets(with_updater(loss))(batch.clone())["loss_qvalue"])
    assert_close(*values)


def test_tqc_by_hand():
    critic = constant_critic([[0, 2], [1, 9]])
    loss = objectives.TQCLoss(GaussianActor(*SPECS), critic, drop_per_critic=1, **NO_BONUS)
    terms = with_updater(loss)(one_step(1))
    # 0 and 1 are kept, so the targets are 1 and 1.5. The levels are 1/4 and 3/4.
    first = 0.25 * (0.5 + 1.0) + 0.25 * (0.5 + 0.125)
    second = 0.25 * (0 + 0.125) + 0.25 * (7.5 + 7.0)
    assert terms["loss_qvalue"].item() == pytest.approx((first + second) / 8)
    assert terms["loss_actor"] == -3  # the untruncated mean


@pytest.mark.parametrize(
    ("terminated", "target"),
    # Over two steps, the atoms 0, 1, 2 move to 0.5, 0.75, 1 with masses 0.2, 0.3, 0.5.
    [(False, [0.1 + 0.075, 0.1 + 0.225 + 0.5, 0]), (True, [0.5, 0.5, 0])],
)
def test_d4pg_by_hand(terminated, target):
    logs = [math.log(p) for p in (0.2, 0.3, 0.5)]
    values = objectives.CategoricalValues(0, 2, atoms=3)
    loss = objectives.D4PGLoss(
        DeterministicActor(*SPECS), constant_critic([logs]), values, discount=0.5
    )
    terms = with_updater(loss)(one_step(0.5, terminated, steps_to_next_obs=[[2]]))
    cross_entropy = -sum(mass * log for mass, log in zip(target, logs, strict=True))
    assert terms["loss_qvalue"].item() == pytest.approx(cross_entropy)
    assert terms["loss_actor"].item() == pytest.approx(-1.3)


@pytest.mark.parametrize(
    ("double", "terminated", "target"),
    [(False, False, 1 + 0.25 * 8), (True, False, 1 + 0.25 * 2), (True, True, 1)],
)
def test_dqn_by_hand(double, terminated, target):
    network = constant(QNetwork(SPECS[0], Categorical(2), HIDDEN), [8, 2])
    loss = with_updater(objectives.DQNLoss(network, discount=0.5, double=double, error="l2"))
    network.net[-1].bias.data.copy_(torch.tensor([5.0, 6.0]))  # the target network keeps 8 and 2
    batch = one_step(1, terminated, action=[0], steps_to_next_obs=[[2]])
    assert loss(batch)["loss_qvalue"] == (5 - target) ** 2
    assert batch["td_error"].tolist() == [5 - target]


def test_dueling_centres_the_advantages():
    network = constant(QNetwork(SPECS[0], Categorical(2), HIDDEN, dueling=True), [10, 1, 3])
    assert network(torch.zeros(3)).tolist() == [9, 11]


def test_iql_by_hand():
    actor = constant(DeterministicActor(SPECS[0], Bounded(0, 4, (2,))), [0, 0])
    critics, value = (
        [constant_critic([[1.5]]), constant_critic([[4]])],
        constant(mlp(3, [4], 1), [2]),
    )
    loss = with_updater(objectives.IQLLoss(actor, critics, value, discount=0.5))
    terms = loss(one_step(1, action=[[3.0, 2.0]]))  # the action is (0.5, 0) in [-1, 1]
    assert terms["loss_value"].item() == pytest.approx(0.3 * 0.5**2)
    assert terms["loss_qvalue"].item() == pytest.approx((1.5 - 2) ** 2 + (4 - 2) ** 2)
    log_prob = -0.5 * 0.5**2 - math.log(2 * math.pi)
    assert terms["loss_actor"].item() == pytest.approx(-math.exp(3 * -0.5) * log_prob)


def test_the_action_box_does_not_change_the_loss():
    batch, terms = transitions(), []
    for low, high in ((-1, 1), (torch.tensor([0.0, -2.0]), torch.tensor([5.0, -1.0]))):
        torch.manual_seed(1)
        specs = SPECS[0], Bounded(low, high, (2,))
        loss = with_updater(
            objectives.SACLoss(GaussianActor(*specs, HIDDEN), Critic(*specs, HIDDEN))
        )
        terms.append(
            loss(batch.clone().set("action", low + (batch["action"] + 1) / 2 * (high - low)))
        )
    assert_close(*(term.to_dict() for term in terms))


@pytest.mark.parametrize("envs", [(), (1,), (4,)])
def test_target_entropy_ignores_the_number_of_envs(envs):
    specs = SPECS[0].expand(*envs, 3), Bounded(-1, 1, (*envs, 6))
    networks = GaussianActor(*specs, HIDDEN), Critic(*specs, HIDDEN)
    assert objectives.SACLoss(*networks).target_entropy == -6
    assert objectives.SACLoss(*networks, target_entropy=0.0).target_entropy == 0


def gaussian(kind, outputs=1):
    return kind(GaussianActor(*SPECS, HIDDEN), Critic(*SPECS, HIDDEN, outputs=outputs))


def deterministic(kind, *arguments, outputs=1):
    return kind(
        DeterministicActor(*SPECS, HIDDEN), Critic(*SPECS, HIDDEN, outputs=outputs), *arguments
    )


LOSSES = {
    "sac": lambda: gaussian(objectives.SACLoss),
    "redq": lambda: gaussian(objectives.REDQLoss),
    "tqc": lambda: gaussian(objectives.TQCLoss, 5),
    "ddpg": lambda: deterministic(objectives.DDPGLoss),
    "td3": lambda: deterministic(objectives.TD3Loss),
    "td3bc": lambda: deterministic(objectives.TD3BCLoss),
    "d4pg": lambda: deterministic(
        objectives.D4PGLoss, objectives.CategoricalValues(0, 4, 5), outputs=5
    ),
    "dqn": lambda: objectives.DQNLoss(QNetwork(SPECS[0], Categorical(2), HIDDEN)),
    "iql": lambda: objectives.IQLLoss(
        DeterministicActor(*SPECS, HIDDEN),
        [Critic(*SPECS, HIDDEN, members=1) for _ in range(2)],
        mlp(3, HIDDEN, 1),
    ),
}


@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize("hard", [False, True])
def test_each_loss_works_in_a_bare_torchrl_loop(name, hard):
    loss, batch = LOSSES[name](), transitions()
    batch["next"].update(
        TensorDict(reward=torch.full((32, 1), 2.0), terminated=torch.ones(32, 1) > 0)
    )
    if name == "dqn":
        batch["action"] = torch.randint(2, (32,))
    updater = (
        torchrl.HardUpdate(loss, value_network_update_interval=5)
        if hard
        else torchrl.SoftUpdate(loss, tau=0.1)
    )
    optimizer = torch.optim.Adam(loss.parameters(), lr=0.05)
    named = dict(loss.named_parameters())
    pairs = [(x, named[k[7:]]) for k, x in loss.named_buffers() if k[7:] in named and "target" in k]
    assert len(pairs) >= 6
    for step in range(1, 61):
        before = [target.clone() for target, _ in pairs]
        optimizer.zero_grad()
        sum(v for k, v in loss(batch).items() if k.startswith("loss_")).backward()
        optimizer.step()
        updater.step()
        share = float(step % 5 == 0) if hard else 0.1
        for old, (target, source) in zip(before, pairs, strict=True):
            assert_close(target, (1 - share) * old + share * source)
    estimate = loss.estimate_value(batch["observation"], batch["action"])
    assert estimate.mean().item() == pytest.approx(2, abs=0.2)


@pytest.mark.parametrize("name", sorted(LOSSES.keys() - {"dqn"}))
def test_each_term_trains_its_own_parameters(name):
    loss = with_updater(LOSSES[name]())
    names, parameters = zip(*loss.named_parameters(), strict=True)
    owners = {"loss_actor": "actor", "loss_qvalue": ("critic", "qvalue"), "loss_value": "value"}
    owners["loss_alpha"], trained = "log_alpha", []
    for term, value in loss(transitions()).items():
        if term.startswith("loss"):
            found = torch.autograd.grad(value, parameters, allow_unused=True, retain_graph=True)
            moved = [
                n for n, grad in zip(names, found, strict=True) if grad is not None and grad.any()
            ]
            assert moved == [name for name in names if name.startswith(owners[term])], term
            trained += moved
    assert sorted(trained) == sorted(names)
