"""`as_policy` acts, saves and exports as the TorchRL policy that it wraps."""

import numpy as np
import onnxruntime
import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import NormalParamExtractor, TensorDictModule, TensorDictSequential
from torch import nn
from torchrl import modules as stock
from torchrl.data import Bounded, Categorical, OneHot
from torchrl.envs import DMControlEnv, ExplorationType, set_exploration_type

from tdrl import TdrlError, load_policy
from tdrl.envs.specs.reading import torchrl_spaces
from tdrl.modules import Explorer, GaussianActor, Policy, PolicySampling, as_policy
from tdrl.results import export_policy
from tdrl.spaces import ActionSpace, Feature, Spaces

LOW, HIGH = torch.tensor([-1.0, 0.0]), torch.tensor([3.0, 0.5])
BOX = Spaces((Feature((), (3,)),), ActionSpace((2,), "float32", (-1.0, 0.0), (3.0, 0.5)))
CHOICE = Spaces(BOX.features, ActionSpace((), "int64", choices=4))


def layer(inputs, outputs, read="observation", write="action"):
    return TensorDictModule(nn.Linear(inputs, outputs), [read], [write])


def tanh_normal():
    net = nn.Sequential(nn.Linear(3, 4), NormalParamExtractor())
    return stock.ProbabilisticActor(
        TensorDictModule(net, ["observation"], ["loc", "scale"]),
        ["loc", "scale"],
        distribution_class=stock.TanhNormal,
        distribution_kwargs={"low": LOW, "high": HIGH},
        return_log_prob=True,
        default_interaction_type=ExplorationType.RANDOM,
    )


def noisy():
    spec = Bounded(LOW, HIGH)
    squash = stock.TanhModule(["action"], spec=spec)
    return TensorDictSequential(layer(3, 2), squash, stock.AdditiveGaussianModule(spec))


def greedy(spec):
    actor = stock.QValueActor(nn.Linear(3, 4), spec=spec)
    return TensorDictSequential(actor, stock.EGreedyModule(spec, eps_init=1.0))


def softmax(kind):
    logits = layer(3, 4, write="logits")
    return stock.ProbabilisticActor(logits, ["logits"], distribution_class=kind)


def recurrent(kind):
    cell = kind(input_size=3, hidden_size=5, num_layers=2, in_key="observation", out_key="x")
    return TensorDictSequential(
        cell, layer(5, 2, "x"), stock.TanhModule(["action"], low=0.0, high=0.5)
    )


POLICIES = {
    "tanh normal": (tanh_normal, BOX),
    "additive noise": (noisy, BOX),
    "one-hot values": (lambda: greedy(OneHot(4)), CHOICE),
    "categorical values": (lambda: greedy(Categorical(4)), CHOICE),
    "one-hot softmax": (lambda: softmax(stock.OneHotCategorical), CHOICE),
    "softmax": (lambda: softmax(torch.distributions.Categorical), CHOICE),
    "lstm": (lambda: recurrent(stock.LSTMModule), BOX),
    "gru": (lambda: recurrent(stock.GRUModule), BOX),
}


@torch.no_grad()
def stock_actions(module, steps):
    """As a TorchRL rollout would carry the state."""
    carried, actions = {}, []
    for step in steps:
        with set_exploration_type(ExplorationType.DETERMINISTIC):
            after = module(step.clone().update(carried))
        carried, action = after.get("next", {}), after["action"]
        actions.append(action.argmax(-1) if action.shape[-1] == 4 else action)
    return torch.stack(actions)


def episodes():
    is_init = torch.zeros(5, 6, 1, dtype=torch.bool)
    is_init[0] = is_init[3, :2] = True
    return TensorDict(observation=torch.randn(5, 6, 3), is_init=is_init, batch_size=[5, 6])


@pytest.mark.parametrize("name", POLICIES)
def test_a_stock_policy_acts_and_is_saved_as_itself(name, tmp_path):
    make, spaces = POLICIES[name]
    module, steps = make(), episodes()
    policy = as_policy(module, spaces)
    next(module.parameters()).data.mul_(2)  # the weights are shared
    policy.save(tmp_path)
    wanted = stock_actions(module, steps)
    for one in (policy, load_policy(tmp_path), load_policy(tmp_path, make())):
        with set_exploration_type(ExplorationType.RANDOM):
            found = torch.stack([one(step.clone())["action"] for step in steps])
        torch.testing.assert_close(found, wanted)
        one.reset()
        alone = [one.act(observation) for observation in steps["observation"][:, -1]]
        np.testing.assert_allclose(alone, wanted[:, -1], atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["tanh normal", "one-hot values", "lstm"])
def test_a_stock_policy_is_exported(name, tmp_path):
    make, spaces = POLICIES[name]
    module, steps = make(), episodes()
    as_policy(module, spaces).save(tmp_path)
    export_policy(load_policy(tmp_path), tmp_path / "policy.onnx")
    export_policy(as_policy(module, spaces), tmp_path / "policy.pt2")
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    program, names = torch.export.load(tmp_path / "policy.pt2").module(), session.get_inputs()
    state = [np.ones((6, one.shape[1]), np.float32) for one in names if one.name == "state"]
    for step, wanted in zip(steps, stock_actions(module, steps), strict=True):
        inputs = [step["observation"].numpy(), *state, step["is_init"][:, 0].numpy()][: len(names)]
        action, *state = session.run(None, {n.name: x for n, x in zip(names, inputs, strict=True)})
        other = program(*map(torch.from_numpy, inputs))
        np.testing.assert_allclose([action, other[0] if state else other], [wanted] * 2, atol=1e-5)


def test_a_policy_may_read_a_stock_envs_own_keys(tmp_path):
    env, net = DMControlEnv("cartpole", "balance"), stock.MLP(5, 1, num_cells=[8]).double()
    module = TensorDictModule(nn.Sequential(), ["velocity"], ["v"])
    module = TensorDictSequential(module, TensorDictModule(net, ["v", "position"], ["action"]))
    as_policy(module, torchrl_spaces(env)).save(tmp_path)
    step = env.rollout(5)[-1]
    raw = {key: step[key].numpy() for key in ("position", "velocity")}
    assert load_policy(tmp_path).act(raw) == pytest.approx(module(step)["action"].item(), abs=1e-6)


def test_our_own_policies_are_taken_as_they_are():
    policy = Policy(BOX, GaussianActor(*BOX.specs()))
    assert as_policy(policy, BOX) is as_policy(Explorer(policy, PolicySampling()), BOX) is policy


@pytest.mark.parametrize(
    ("module", "message"),
    [
        (layer(3, 2, read="goal"), "reads 'goal', but the env's observation has only"),
        (layer(3, 2, write="torque"), "must write 'action'"),
        (layer(3, 5), r"shape \[5\], and the env's \[2\]"),
        (layer(4, 2), "cannot act on this env"),
    ],
)
def test_a_policy_for_another_env_is_refused(module, message):
    with pytest.raises(TdrlError, match=message):
        as_policy(module, BOX)


def test_a_policy_may_read_images_and_categories_in_the_envs_own_layout(tmp_path):
    features = Feature(("eye",), (6, 5, 3), image=True), Feature(("mode", "gear"), (), (4,), (1,))
    module = TensorDictModule(
        lambda eye, gear: torch.stack([eye[:, 5, 0, 2] / 100, gear / 10], -1),
        ["eye", ("mode", "gear")],
        ["action"],
    )
    as_policy(module, Spaces(features, BOX.action)).save(tmp_path)
    raw = {"eye": np.arange(90, dtype=np.uint8).reshape(6, 5, 3), "mode": {"gear": 3}}
    assert load_policy(tmp_path).act(raw) == pytest.approx([0.77, 0.3])
