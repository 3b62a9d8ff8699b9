"""Our networks in TorchRL's losses, TorchRL's in our algorithms, and a user's in a worker."""

import copy
import json

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torch.testing import assert_close
from torchrl import modules as stock
from torchrl import objectives as torchrl
from torchrl.data import Bounded, Categorical, MultiCategorical, OneHot
from torchrl.envs import ExplorationType, set_exploration_type

from tdrl import TdrlError, load_policy, modules, objectives, train
from tdrl.cli import main
from tdrl.collectors.weights import shared_weights
from tdrl.errors import MessageError
from tdrl.modules import Blueprint, Critic, Networks, as_torchrl
from tdrl.modules.remote_explorer import describe_explorer, rebuild_explorer
from tdrl.spaces import Feature, Spaces
from tests.helpers import differences, small_config
from tests.modules.test_programs import Busy
from tests.modules.test_stock_policies import (
    BOX,
    CHOICE,
    HIGH,
    LOW,
    greedy,
    layer,
    recurrent,
    softmax,
    tanh_normal,
)
from tests.objectives.test_contract import moody, terms
from tests.stock import transitions

pytestmark = pytest.mark.filterwarnings("ignore:No target network updater")
OBSERVED, SPEC, HIDDEN = BOX.observation_spec(), Bounded(LOW, HIGH), (8,)


def in_the_box():
    batch = transitions()
    return batch.set("action", LOW + (batch["action"] + 1) / 2 * (HIGH - LOW))


def test_our_networks_in_torchrls_sac():
    actor, critic = modules.GaussianActor(OBSERVED, SPEC, HIDDEN), Critic(OBSERVED, SPEC, HIDDEN)
    theirs = torchrl.SACLoss(as_torchrl(actor, SPEC), as_torchrl(critic, SPEC), loss_function="l2")
    batch = in_the_box()
    ours, found = terms(objectives.SACLoss(actor, critic), batch.clone()), terms(theirs, batch)
    # The box has the area of 2 where [-1, 1]^2 has 4, and their entropy is in its units.
    assert_close(found["entropy"], ours["entropy"] + torch.tensor(0.5).log(), atol=1e-4, rtol=0)
    assert_close(found["loss_actor"] + found["entropy"], ours["loss_actor"] + ours["entropy"])
    assert set(actor.parameters()) <= set(theirs.parameters())


@pytest.mark.parametrize("name", ["DDPGLoss", "TD3Loss"])
def test_our_networks_in_torchrls_ddpg_and_td3(name):
    twin = name == "TD3Loss"
    actor = modules.DeterministicActor(OBSERVED, SPEC, HIDDEN)
    critic, batch = Critic(OBSERVED, SPEC, HIDDEN, members=1 + twin), in_the_box()
    options = {"action_spec": SPEC, "policy_noise": 0, "loss_function": "l2"} if twin else {}
    theirs = getattr(torchrl, name)(as_torchrl(actor, SPEC), as_torchrl(critic, SPEC), **options)
    ours = getattr(objectives, name)(actor, critic, **({"target_noise": 0} if twin else {}))
    wanted, found = terms(ours, batch.clone()), terms(theirs, batch)
    assert_close(found["loss_actor"], wanted["loss_actor"])
    assert_close(found["loss_qvalue" if twin else "loss_value"], wanted["loss_qvalue"])


@pytest.mark.parametrize("name", ["CQL", "CrossQ", "IQL", "REDQ", "TQC"])
def test_our_networks_train_in_torchrls_other_losses(name):
    actor = modules.GaussianActor(OBSERVED, SPEC, HIDDEN)
    critic = Critic(OBSERVED, SPEC, HIDDEN, outputs=5 if name == "TQC" else 1)
    value = [as_torchrl(modules.StateValues(OBSERVED), SPEC)] if name == "IQL" else []
    options = {"num_qvalue_nets": 2} if name in ("REDQ", "TQC") else {}
    networks = as_torchrl(actor, SPEC), as_torchrl(critic, SPEC), *value
    loss = getattr(torchrl, f"{name}Loss")(*networks, **options)
    sum(x for key, x in loss(in_the_box()).items() if key.startswith("loss")).backward()
    weights = [*actor.parameters(), *(p for k, p in loss.named_parameters() if "qvalue" in k)]
    assert all(weight.grad.isfinite().all() for weight in weights) and weights[0].grad.any()


@pytest.mark.parametrize("spec", [Categorical(4), OneHot(4)])
def test_our_q_network_in_torchrls_dqn(spec):
    network = modules.QNetwork(OBSERVED, spec, HIDDEN, dueling=True)
    theirs = torchrl.DQNLoss(as_torchrl(network, spec), action_space=spec, double_dqn=True)
    batch = transitions().set("action", spec.rand([32]))
    wanted = terms(objectives.DQNLoss(network, error="l2"), batch.clone())["loss_qvalue"]
    assert_close(terms(theirs, batch)["loss"], wanted)


@pytest.mark.parametrize(
    ("kind", "spec"),
    [
        (modules.NormalActor, SPEC),
        (modules.CategoricalActor, Categorical(4)),
        (modules.MultiCategoricalActor, MultiCategorical([2, 3])),
    ],
)
def test_our_networks_in_torchrls_ppo(kind, spec):
    actor, critic = kind(OBSERVED, spec, HIDDEN), modules.StateValues(OBSERVED, HIDDEN)
    converted, batch = as_torchrl(actor, spec), transitions()
    batch.update({"advantage": torch.randn(32, 1), "value_target": torch.randn(32, 1)})
    with torch.no_grad(), set_exploration_type(ExplorationType.RANDOM):
        collected = converted(batch.clone())
    action = collected["action"]
    batch["sample"] = actor.bounds.to_unit(action) if spec is SPEC else action
    batch["action_log_prob"] = (
        actor.distribution(batch["observation"]).log_prob(batch["sample"]).data
    )
    actor.net[-1].weight.data.mul_(30)
    options = {"loss_critic_type": "l2", "critic_coeff": 0.5}
    found = terms(torchrl.ClipPPOLoss(converted, as_torchrl(critic, spec), **options), collected)
    wanted = terms(objectives.PPOLoss(actor, critic), batch)
    for key in ("loss_objective", "loss_critic", "kl_approx"):
        assert_close(found[key], wanted[key])


def gaussian(kind, **options):
    net = nn.Sequential(nn.Linear(3, 4), stock.NormalParamExtractor())
    parameters = TensorDictModule(net, ["observation"], ["loc", "scale"])
    return stock.ProbabilisticActor(
        parameters, ["loc", "scale"], distribution_class=kind, distribution_kwargs=options
    )


def bounded():
    return TensorDictSequential(
        layer(3, 2, write="x"), stock.TanhModule(["x"], ["action"], spec=SPEC)
    )


ADOPTED = {
    "sac": (tanh_normal, modules.GaussianActor, BOX),
    "td3": (bounded, modules.DeterministicActor, BOX),
    "td3 by one module": (
        lambda: stock.Actor(nn.Sequential(nn.Linear(3, 2), nn.Sigmoid(), nn.Hardtanh(0, 0.5))),
        modules.DeterministicActor,
        BOX,
    ),
    "dqn": (lambda: stock.QValueActor(nn.Linear(3, 4), spec=OneHot(4)), modules.QNetwork, CHOICE),
    "ppo squashed": (tanh_normal, modules.NormalActor, BOX),
    "ppo": (lambda: gaussian(stock.IndependentNormal), modules.NormalActor, BOX),
    "ppo discrete": (lambda: softmax(stock.OneHotCategorical), modules.CategoricalActor, CHOICE),
}


@pytest.mark.parametrize("name", ADOPTED)
@torch.no_grad()
def test_a_torchrl_actor_means_the_same_in_our_algorithms(name, tmp_path):
    make, kind, spaces = ADOPTED[name]
    module, x = make(), torch.randn(50, 3)
    options = {"dueling": True} if name == "dqn" else {}
    actor = Blueprint(spaces, Networks(actor=module)).actor(kind, **options)
    wanted = modules.as_policy(module, spaces).act(x)
    modules.Policy(spaces, actor).save(tmp_path)
    for policy in (load_policy(tmp_path), load_policy(tmp_path, make())):
        assert_close(policy.act(x), wanted)
    if name == "sac":
        unit, log_prob = actor(x)
        theirs = module.get_dist(TensorDict(observation=x)).log_prob(actor.bounds.from_unit(unit))
        assert_close(log_prob, theirs + actor.bounds.radius.log().sum(), atol=0.02, rtol=0)
    if name == "ppo":
        sample, log_prob = actor.sample(x)
        assert_close(log_prob, module.get_dist(TensorDict(observation=x)).log_prob(sample))


@pytest.mark.parametrize(
    ("own", "kind", "message"),
    [
        ({"actor": recurrent(stock.LSTMModule)}, modules.GaussianActor, "recurrent='lstm'"),
        ({"encoder": recurrent(stock.GRUModule)}, modules.GaussianActor, "recurrent='gru'"),
        ({"actor": gaussian(stock.TanhNormal)}, modules.GaussianActor, r"low=\[-1.0, 0.0\]"),
        ({"actor": gaussian(stock.IndependentNormal)}, modules.GaussianActor, "take TanhNormal"),
        ({"actor": tanh_normal()}, modules.DeterministicActor, "cannot train a TanhNormal"),
        ({"actor": gaussian(stock.TanhNormal, tanh_loc=True)}, modules.NormalActor, "tanh_loc"),
        ({"actor": greedy(OneHot(4))}, modules.GaussianActor, "leave out the exploration"),
        ({"actor": modules.DeterministicActor(*BOX.specs())}, modules.GaussianActor, "Subclass"),
    ],
)
def test_what_an_algorithm_cannot_train_is_refused_with_a_remedy(own, kind, message):
    with pytest.raises(TdrlError, match=message):
        Blueprint(BOX, Networks(**own)).actor(kind)


def test_a_value_operator_gets_its_inputs_by_name():
    net, x, action = stock.MLP(5, 1, num_cells=[4]), torch.randn(6, 3), torch.rand(6, 2)
    critic = Blueprint(BOX).own_critic([stock.ValueOperator(net, ["action", "observation"])], 1)
    assert_close(critic(x, action)[0], net(action, x))
    with pytest.raises(TdrlError, match="values actions"):
        Blueprint(BOX).own_critic([stock.ValueOperator(net)], 1)


RUN = {"env": "Pendulum-v1", "steps": 96, "warmup": 32, "num_envs": 1, "steps_per_batch": 32}


@pytest.mark.parametrize("algorithm", ["sac", "ppo"])
def test_torchrls_networks_train_in_a_run(algorithm, tmp_path):
    net = nn.Sequential(nn.Linear(4, 2), stock.NormalParamExtractor())
    own = {
        "encoder": layer(3, 4, write="features"),
        "actor": stock.ProbabilisticActor(
            TensorDictModule(net, ["features"], ["loc", "scale"]),
            ["loc", "scale"],
            distribution_class=stock.TanhNormal,
            distribution_kwargs={"low": -2.0, "high": 2.0},
        ),
        "critic": stock.ValueOperator(
            stock.MLP(out_features=1, num_cells=[4], in_features=4 + (algorithm == "sac")),
            ["features", "action"][: 1 + (algorithm == "sac")],
        ),
    }
    weights = list(nn.ModuleList(own.values()).parameters())
    before = copy.deepcopy(weights)
    result = train(small_config(algorithm, run_dir=tmp_path, normalize=False, **RUN), **own)
    assert not any(new.equal(old) for new, old in zip(weights, before, strict=True))
    with set_exploration_type(ExplorationType.DETERMINISTIC):
        wanted = own["actor"](own["encoder"](TensorDict(observation=torch.ones(3))))["action"]
    assert result.policy().act([1, 1, 1]) == pytest.approx(wanted.item(), abs=1e-6)


@pytest.mark.parametrize("algorithm", ["td3", "ppo"])
def test_batch_norm_and_dropout_give_the_same_run_with_and_without_evaluation(algorithm, tmp_path):
    for name, every in (("often", 32), ("once", 96)):
        torch.manual_seed(0)
        own = {"actor": moody(3, 1), "critic": moody(3 + (algorithm == "td3"), 1)}
        options = RUN | {"learner": "eager", "eval_every": every, "eval_episodes": 1}
        train(small_config(algorithm, run_dir=tmp_path / name, **options), **own)
    found = differences(tmp_path / "often", tmp_path / "once")
    assert [key for key in found if "learner" in key or "policy" in key or "explorer" in key] == []
    assert own["critic"][1].num_batches_tracked > 0


def explorer_of(actor, strategy, spaces=BOX):
    return modules.Explorer(modules.Policy(spaces, actor, normalize=True), strategy)


def act(explorer, x):
    torch.manual_seed(0)
    return explorer(TensorDict({"observation": x}, [len(x)])).to_dict()


def test_dropout_and_batch_norm_rest_while_collecting():
    actor, x = modules.DeterministicActor(*BOX.specs()), torch.randn(4, 3)
    explorer, actor.net = explorer_of(actor, modules.GaussianNoise(0)), moody(3, 2)
    assert_close(act(explorer, x[:1])["action"][0], act(explorer, x)["action"][0])
    assert actor.net[1].num_batches_tracked == 0 and actor.net[2].training
    assert_close(act(explorer, x)["action"], actor.eval().best_action(x))


class Shy(modules.NormalActor):
    def to_action(self, sample):
        return super().to_action(sample / 2)


@pytest.mark.parametrize("name", ["net", "subclass", "values"])
def test_a_worker_acts_as_the_users_actor_would(name):
    spaces, x = CHOICE if name == "values" else BOX, torch.randn(5, 3)
    plan = Blueprint(spaces, Networks(actor=Busy()))
    actor, strategy = {
        "net": lambda: (plan.actor(modules.GaussianActor), modules.PolicySampling()),
        "subclass": lambda: (Shy(*spaces.specs()), modules.DistributionSampling()),
        "values": lambda: (plan.actor(modules.QNetwork), modules.EpsilonGreedy(0.5, 0.5, 1)),
    }[name]()
    explorer = explorer_of(actor, strategy, spaces)
    description = json.loads(json.dumps(describe_explorer(explorer)))
    remote = rebuild_explorer(description, spaces)
    next(actor.parameters()).data.mul_(2)
    remote.policy.load_state_dict(explorer.policy.state_dict())
    for explorer.warming_up in (False, name != "subclass"):
        remote.warming_up = explorer.warming_up
        assert_close(act(remote, x), act(explorer, x))
    description["policy"]["weights"]["more"] = ["torch.float32", [2**20, 2**20]]
    with pytest.raises(MessageError, match="weights"):
        rebuild_explorer(description, spaces)


@pytest.mark.parametrize("name", ["encoder", "agents"])
def test_a_worker_takes_ones_own_encoder_and_an_actor_for_several_agents(name):
    features = Feature(("a",), (3,)), Feature(("b",), (3,))
    spaces = BOX if name == "encoder" else Spaces(features, BOX.action, agents=("a", "b"))
    own = Networks(encoder=Busy()) if name == "encoder" else Networks(actor=nn.Linear(5, 4))
    plan, x = Blueprint(spaces, own), torch.randn(5, *spaces.agent_shape, 3)
    policy = modules.Policy(spaces, plan.actor(modules.GaussianActor, HIDDEN), True, plan.encoder)
    policy.observe(TensorDict({"observation": 3 * x}, [5]))
    explorer = modules.Explorer(policy, modules.PolicySampling())
    remote = rebuild_explorer(json.loads(json.dumps(describe_explorer(explorer))), spaces)
    shared_weights(remote).update_(shared_weights(explorer))
    assert_close(act(remote, x), act(explorer, x))


@pytest.mark.slow
def test_a_run_with_ones_own_actor_is_filmed_evaluated_and_exported(tmp_path, capsys):
    options = RUN | {"video": True, "video_seconds": 0.2, "learner": "eager"}
    train(small_config("sac", run_dir=tmp_path, **options), actor=moody(3, 2))
    assert list(tmp_path.rglob("*.mp4"))
    main(["eval", str(tmp_path), "--episodes", "1"])
    main(["export", str(tmp_path), "-o", str(tmp_path / "policy.onnx")])
    assert "return" in capsys.readouterr().out and (tmp_path / "policy.onnx").is_file()
