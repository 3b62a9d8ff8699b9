"""Every loss keeps the contract of TorchRL's `LossModule`, and works with TorchRL's parts."""

import copy

import pytest
import torch
from tensordict import TensorDict, unravel_key
from torch import nn
from torch.testing import assert_close
from torchrl import objectives as torchrl
from torchrl.data import (
    Categorical,
    LazyTensorStorage,
    MultiStep,
    TensorDictPrioritizedReplayBuffer,
)
from torchrl.objectives import ValueEstimators

from tdrl import TdrlError, TracedLearner, objectives
from tdrl.model_based import DynamicsLoss, ProbabilisticEnsemble
from tdrl.modules import (
    Blueprint,
    Critic,
    DeterministicActor,
    GaussianActor,
    NormalActor,
    QNetwork,
    StateValues,
)
from tdrl.modules.networks.layers import mlp
from tdrl.spaces import ActionSpace, Feature, Spaces
from tests import stock
from tests.objectives.test_objectives import (
    HIDDEN,
    LOSSES,
    NO_BONUS,
    constant_critic,
    one_step,
    with_updater,
)
from tests.stock import SPECS, transitions

pytestmark = pytest.mark.filterwarnings("ignore:No target network updater")


def on_policy(kind):
    return lambda: kind(NormalActor(*SPECS, HIDDEN, initial_std=0.5), StateValues(SPECS[0], HIDDEN))


OFF_POLICY = LOSSES | {
    "sac-lag": lambda: objectives.SACLagLoss(
        GaussianActor(*SPECS, HIDDEN),
        Critic(*SPECS, HIDDEN, layer_norm=True),
        Critic(*SPECS, HIDDEN),
        objectives.Constraint([1.0]),
    )
}
ON_POLICY = {name: on_policy(getattr(objectives, f"{name}Loss")) for name in ("PPO", "A2C", "TRPO")}
ALL = OFF_POLICY | ON_POLICY
ALL["dynamics"] = lambda: DynamicsLoss(ProbabilisticEnsemble(*SPECS, HIDDEN))


def batch_for(name, rows=32):
    batch = transitions(rows).set(("next", "cost"), torch.rand(rows, 1))
    if name == "dqn":
        batch["action"] = torch.randint(2, (rows,))
    if name in ON_POLICY:
        batch.update({"sample": batch["action"], "action_log_prob": -2 - torch.rand(rows)})
        batch.update({"advantage": torch.randn(rows, 1), "value_target": torch.randn(rows, 1)})
    return batch


def terms(loss, batch):
    torch.manual_seed(1)
    return loss(batch).detach().to_dict()


def tensors(loss):
    return {name: x.clone() for name, x in (*loss.named_parameters(), *loss.named_buffers())}


@pytest.mark.parametrize("name", ALL)
def test_in_keys_are_what_it_needs_and_out_keys_what_it_returns(name):
    loss, batch = ALL[name](), batch_for(name)
    needed = batch.select(*loss.in_keys)
    wanted = terms(loss, batch)
    assert_close(terms(loss, needed.clone()), wanted)
    assert sorted(loss.out_keys) == sorted(wanted)
    for key in set(loss.in_keys) - {("next", "done"), ("next", "terminated")}:
        with pytest.raises((KeyError, TypeError, AttributeError, RuntimeError, ValueError)):
            loss(needed.exclude(key))
    if name != "dynamics":
        torch.manual_seed(1)
        found = loss(**needed.flatten_keys("_").to_dict())
        found = found if isinstance(found, tuple) else (found,)
        assert_close(dict(zip(loss.out_keys, found, strict=True)), wanted)


@pytest.mark.parametrize("name", ALL)
@pytest.mark.parametrize("nested", [False, True])
def test_set_keys_renames_every_entry(name, nested):
    loss, batch = ALL[name](), batch_for(name).set("priority_weight", torch.rand(32))
    renamed, wanted = batch.clone(), terms(loss, batch)
    old = vars(loss.tensor_keys).copy()
    new = {field: ("agent", field) if nested else f"my_{field}" for field in old}
    for field, key in old.items():
        for prefix in ((), ("next",)):
            if (source := unravel_key((*prefix, key))) in renamed.keys(True):
                renamed.rename_key_(source, unravel_key((*prefix, new[field])))
    loss.set_keys(**new)
    assert set(loss.in_keys) <= set(renamed.keys(True))
    assert_close(terms(loss, renamed), wanted)
    if name in OFF_POLICY:
        assert_close(renamed[new["priority"]], batch["td_error"])
        assert "td_error" not in renamed
    loss.set_keys(**dict.fromkeys(new))
    assert_close(terms(loss, batch), wanted)


@pytest.mark.parametrize("name", OFF_POLICY)
def test_gamma_is_honoured(name):
    loss, batch = OFF_POLICY[name](), batch_for(name)
    before = terms(loss, batch.clone())
    squared = terms(loss, batch.clone().set("steps_to_next_obs", torch.full((32,), 40)))
    loss.make_value_estimator(gamma=0.99**40)
    loss.make_value_estimator(ValueEstimators.TD0)
    assert loss.discount == loss.value_estimator.gamma == pytest.approx(0.99**40)
    assert_close(terms(loss, batch), squared)
    assert before["loss_qvalue"] != squared["loss_qvalue"]


@pytest.mark.parametrize("name", OFF_POLICY)
def test_other_estimators_work_or_are_refused(name):
    loss, batch = OFF_POLICY[name](), batch_for(name)
    with pytest.raises(NotImplementedError):
        loss.make_value_estimator(ValueEstimators.GAE)
    if name not in ("dqn", "iql"):
        with pytest.raises(TdrlError, match="n-step rows"):
            loss.make_value_estimator(ValueEstimators.TDLambda, lmbda=0.5)
        return
    one_step_terms = terms(loss, batch)
    loss.make_value_estimator(ValueEstimators.TDLambda, lmbda=1e-7, vectorized=False)
    assert_close(terms(loss, batch), one_step_terms)
    loss.make_value_estimator(ValueEstimators.TDLambda, lmbda=0.9)
    assert terms(loss, batch)["loss_qvalue"] != one_step_terms["loss_qvalue"]


@pytest.mark.parametrize("name", ON_POLICY)
def test_an_on_policy_loss_estimates_missing_advantages_with_its_gamma(name):
    critic = StateValues(SPECS[0], HIDDEN)
    loss = getattr(objectives, f"{name}Loss")(NormalActor(*SPECS, HIDDEN), critic)
    batch = batch_for(name).exclude("advantage", "value_target")
    wanted = terms(loss, objectives.Advantages(critic, 0.5, 0.8, normalize=False)(batch.clone()))
    loss.make_value_estimator(gamma=0.5, lmbda=0.8)
    assert_close(terms(loss, batch), wanted)


@pytest.mark.parametrize("name", OFF_POLICY)
def test_float64_further_batch_dimensions_and_padding_change_nothing(name):
    loss, batch = OFF_POLICY[name](), batch_for(name)
    wanted = terms(loss, batch.clone())
    doubled = batch.apply(lambda x: x.double() if x.is_floating_point() else x)
    assert_close(terms(loss, doubled), wanted)
    assert_close(terms(loss, batch.clone().reshape(4, 8)), wanted)
    padded = torch.cat([batch, batch_for(name, 8)])
    padded["collector", "mask"] = torch.arange(40) < 32
    assert_close(terms(loss, padded), wanted)


def test_dqn_takes_one_hot_actions():
    loss, batch = LOSSES["dqn"](), batch_for("dqn")
    one_hot = batch.clone().set("action", nn.functional.one_hot(batch["action"]).bool())
    assert_close(terms(loss, one_hot), terms(loss, batch))


@pytest.mark.parametrize("name", OFF_POLICY)
def test_a_stock_prioritised_buffer_gets_errors_and_its_weights_count(name):
    loss = OFF_POLICY[name]()
    buffer = TensorDictPrioritizedReplayBuffer(
        alpha=1, beta=1, eps=0, storage=LazyTensorStorage(4), batch_size=200
    )
    buffer.extend(batch_for(name, 4).set("td_error", torch.ones(4)))
    batch = buffer.sample()
    loss(batch)
    buffer.update_tensordict_priority(batch)
    errors = dict(zip(batch["index"].tolist(), batch["td_error"].tolist(), strict=True))
    again = buffer.sample()
    if name in ("dqn", "ddpg", "d4pg", "iql"):  # whose errors have no noise
        weights = [min(errors.values()) / errors[index] for index in again["index"].tolist()]
        assert again["priority_weight"].tolist() == pytest.approx(weights, rel=1e-3)
    unweighted = terms(loss, again.exclude("priority_weight"))["loss_qvalue"]
    assert terms(loss, again)["loss_qvalue"] < unweighted


def steps_to_a_termination():
    steps, last = transitions(4), (torch.arange(4) == 3)[:, None]
    steps["next"].update({"reward": torch.ones(4, 1), "terminated": last, "done": last})
    return steps


def test_multi_step_rows_are_discounted_by_their_length():
    multi_step = MultiStep(gamma=0.5, n_steps=3)
    multi_step.done_keys = ("done",)
    rows = multi_step(steps_to_a_termination())
    loss = objectives.DDPGLoss(DeterministicActor(*SPECS), constant_critic([[8]]), discount=0.5)
    learner = TracedLearner(loss, torch.optim.Adam(loss.parameters()))
    learner.update(rows)
    assert (8 - rows["td_error"]).tolist() == [1.75 + 8 / 8, 1.75, 1.5, 1]
    assert learner.mode == "compiled", learner.reason
    loss.make_value_estimator(gamma=0.9)
    with pytest.raises(TdrlError, match="another gamma"):
        learner.update(rows)


@pytest.mark.parametrize("name", ["ddpg", "dqn", "iql"])
def test_multi_step_rows_that_bootstrap_from_a_termination_are_refused(name):
    rows = MultiStep(gamma=0.5, n_steps=3)(steps_to_a_termination())
    with pytest.raises(TdrlError, match="done_keys"):
        ALL[name]()(rows[torch.tensor([3, 0, 1])])


@pytest.mark.parametrize("name", ALL)
@pytest.mark.parametrize("recursive", [False, True])
def test_a_reset_draws_new_weights_like_the_first_and_copies_them_to_the_targets(name, recursive):
    loss = ALL[name]()
    first, addresses = tensors(loss), [p.data_ptr() for p in loss.parameters()]
    for parameter in loss.parameters():
        parameter.data.fill_(7)
    if recursive:
        loss.reset_parameters_recursive()
    else:
        loss.apply(lambda module: getattr(module, "reset_parameters", lambda: None)())
    after = tensors(loss)
    assert addresses == [p.data_ptr() for p in loss.parameters()]
    for key, _ in loss.named_parameters():
        if first[key].unique().numel() == 1 and after[key].abs().max() < 7 and "bias" in key:
            continue  # a single random number, or zeros
        if first[key].unique().numel() == 1:
            assert after[key].equal(first[key]), key
        else:
            assert not after[key].equal(first[key]) and after[key].abs().max() < 1.5, key
        if f"target_{key}" in after:
            assert after[f"target_{key}"].equal(after[key]), key


def test_resetting_each_module_in_any_order_keeps_the_orthogonal_start():
    actor, critic = NormalActor(*SPECS, HIDDEN, initial_std=0.5), Critic(*SPECS, layer_norm=True)
    for module in (*actor.modules(), *critic.modules()):
        for parameter in module.parameters(recurse=False):
            parameter.data.fill_(7)
    for module in (*actor.modules(), *critic.modules()):
        getattr(module, "reset_parameters", lambda: None)()
    assert_close(actor.net[2].weight @ actor.net[2].weight.T, 2 * torch.eye(8))
    assert_close(actor.net[4].weight @ actor.net[4].weight.T, 1e-4 * torch.eye(2))
    assert_close(actor.log_std.exp(), torch.full((2,), 0.5))
    assert critic.net[0].weight.abs().max().item() == pytest.approx(5**-0.5, rel=0.01)
    assert max(parameter.max() for parameter in critic.parameters()) == 1


def moody(inputs, outputs):
    layers = nn.Linear(inputs, 8), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Linear(8, outputs)
    return nn.Sequential(*layers)


def moody_loss(name):
    """The loss, and its networks, which have batch norm and dropout."""
    spaces = Spaces((Feature((), (3,)),), ActionSpace((2,), "float32", (-1, -1), (1, 1)))
    plan, nets = Blueprint(spaces), [moody(5, 1), moody(5, 1)]
    if name == "dqn":
        network = QNetwork(SPECS[0], Categorical(2))
        network.net = moody(3, 2)
        return objectives.DQNLoss(network), [network.net]
    if name == "iql":
        critics = [plan.own_critic([net], 1) for net in nets]
        return objectives.IQLLoss(DeterministicActor(*SPECS), critics, mlp(3, HIDDEN, 1)), nets
    actor = GaussianActor(*SPECS) if name in ("SAC", "REDQ") else DeterministicActor(*SPECS)
    return getattr(objectives, f"{name}Loss")(actor, plan.own_critic(nets, 1)), nets


@pytest.mark.parametrize("name", ["SAC", "REDQ", "DDPG", "TD3", "dqn", "iql"])
def test_estimating_a_value_leaves_no_trace(name):
    (loss, nets), batch = moody_loss(name), batch_for(name)
    loss(batch)
    before, generator = tensors(loss), torch.get_rng_state()
    values = loss.estimate_value(batch["observation"], batch["action"])
    assert_close(loss.estimate_value(batch["observation"][:1], batch["action"][:1]), values[:1])
    assert_close(tensors(loss), before, rtol=0, atol=0)
    assert torch.get_rng_state().equal(generator) and all(net[2].training for net in nets)


@pytest.mark.parametrize("name", ["SAC", "dqn", "iql"])
def test_the_given_networks_are_the_ones_that_train_even_after_a_move(name):
    (loss, nets), batch = moody_loss(name), batch_for(name)
    loss.double()  # which copies buffers, as a move to a GPU does
    before = copy.deepcopy(nets)
    optimizer = torch.optim.SGD(loss.parameters(), 0.1)
    loss(batch.apply(lambda x: x.double() if x.is_floating_point() else x))[
        "loss_qvalue"
    ].backward()
    optimizer.step()
    for net, old in zip(nets, before, strict=True):
        assert not net[3].weight.equal(old[3].weight)
        assert not net[1].running_mean.equal(old[1].running_mean)


def test_targets_with_batch_norm_and_dropout_are_torchrls():
    actor, net = DeterministicActor(*SPECS), moody(5, 1)
    actor.net = moody(3, 2)
    critic = Critic(*SPECS, members=1)
    critic.net = nn.Sequential(net, nn.Unflatten(0, (1, -1)))
    member = stock.TensorDictModule(
        stock.Member(copy.deepcopy(net)), ["observation", "action"], ["state_action_value"]
    )
    theirs = torchrl.DDPGLoss(stock.deterministic_actor(actor), member, delay_actor=True)
    for dropout in (actor.net[2], net[2], theirs.actor_network.module[0][2], member.module[0][2]):
        dropout.p = 0  # the two draw their masks in another order
    batch = transitions()
    ours = objectives.DDPGLoss(actor, critic)
    assert_close(terms(ours, batch.clone())["loss_qvalue"], terms(theirs, batch)["loss_value"])
    assert actor.net[1].num_batches_tracked == 1  # the target actor keeps its own statistics


@pytest.mark.parametrize("edit", ["replace", "append", "activation"])
def test_an_edit_after_the_loss_was_built_is_followed_or_refused(edit):
    loss, batch = LOSSES["td3"](), transitions()
    net, before = loss.actor.net, terms(loss, batch)
    if edit == "activation":
        net[1] = nn.GELU()
        assert terms(loss, batch)["loss_actor"] != before["loss_actor"]
        return
    net.append(nn.Linear(2, 2)) if edit == "append" else net.__setitem__(0, nn.Linear(3, 8))
    with pytest.raises(TdrlError, match="Build the loss and the optimiser after"):
        loss(batch)


def test_a_layer_that_all_critics_share_is_not_sliced_by_member():
    actor, critic, batch = DeterministicActor(*SPECS), Critic(*SPECS, HIDDEN), transitions()
    critic.net.insert(1, nn.LayerNorm(8))
    first = critic(batch["observation"], actor(batch["observation"]))[0]
    assert_close(objectives.TD3Loss(actor, critic)(batch)["loss_actor"], -first.mean())


class Outsider(objectives.ActorCriticLoss):
    """Bootstraps from the critic itself, with a bonus of 2."""

    def __init__(self, actor, critic):
        values = objectives.ScalarValues("mean", "mean")
        super().__init__(actor, critic, values, 0.5, target_actor=False, target_critic=False)

    def next_action(self, observation):
        return self.actor(observation), 2.0

    def policy_terms(self, observation, action_taken):
        return {"loss_actor": -self.policy_value(observation, self.actor(observation)).mean()}


class Tripled(objectives.SACLoss):
    def next_action(self, observation):
        return super().next_action(observation)[0], 2.0

    def actor_objective(self, observation, action):
        return 3 * super().actor_objective(observation, action)


def test_a_subclass_may_override_the_hooks():
    critic = constant_critic([[4]])
    outsider = Outsider(DeterministicActor(*SPECS), critic)
    tripled = with_updater(Tripled(GaussianActor(*SPECS), critic, **NO_BONUS))
    critic.net[-1].bias.data.fill_(6)  # only the second has a target, which stays at 4
    found = [TensorDict(terms(loss, one_step(1))) for loss in (outsider, tripled)]
    assert [one["loss_qvalue"] for one in found] == [(6 - 5) ** 2, (6 - 4) ** 2]
    assert [one["loss_actor"] for one in found] == [-6, -18]
