"""A user's networks are saved, loaded and exported without the user's code."""

import json
import logging
import threading

import numpy as np
import onnxruntime
import pytest
import torch
from tensordict import TensorDict
from torch import nn
from torchrl import modules as stock

from tdrl import TdrlError, load_policy
from tdrl.files import load_tree, save_tree
from tdrl.modules import Blueprint, GaussianActor, Networks, Policy
from tdrl.modules.saving import programs
from tdrl.modules.saving.graphs import Graph, GraphError
from tdrl.results import export_policy
from tdrl.spaces import ActionSpace, Feature, Spaces

BOX = ActionSpace((2,), "float32", (-1.0, 0.0), (3.0, 0.5))
SPACES = Spaces((Feature((), (3,)),), BOX)


def policy_of(actor=None, encoder=None, spaces=SPACES, **options):
    plan = Blueprint(spaces, Networks(encoder, actor), **options)
    policy = Policy(spaces, plan.actor(GaussianActor, (8,)), True, plan.encoder)
    policy.observe(TensorDict(observation=torch.randn(50, 3) * 3 + 1))
    return policy


def reloaded(policy, folder):
    policy.save(folder)
    return load_policy(folder)


def assert_same_actions(first, second):
    for shape in [(3,), (1, 3), (9, 3), (2, 4, 3)]:
        observation = np.random.default_rng(0).normal(size=shape).astype(np.float32)
        np.testing.assert_allclose(first.act(observation), second.act(observation), atol=1e-6)


def version_of(folder):
    content = (folder / "policy.safetensors").read_bytes()
    header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
    return json.loads(header["__metadata__"]["header"])["version"]


class Busy(nn.Module):
    """Most of what a network can hold beside its parameters."""

    def __init__(self):
        super().__init__()
        self.first = nn.utils.parametrizations.weight_norm(nn.Linear(3, 8))
        self.rest = nn.Sequential(nn.BatchNorm1d(8), nn.Dropout(), nn.ELU(True), nn.Linear(8, 4))
        self.register_buffer("offset", torch.randn(4), persistent=False)
        self.scale, self.gain, self.lock = torch.rand(4), 2.0, None

    def forward(self, x):
        x = self.first(x).view(len(x), 2, 4).roll(1, -1).flatten(1)
        return self.gain * self.rest(x) * self.scale + self.offset + torch.tensor([1.0, 0, 0, 0])


def test_a_network_of_ones_own_is_loaded_without_its_code_and_follows_its_changes(
    tmp_path, monkeypatch
):
    exports, export = [], programs.export_graph
    monkeypatch.setattr(programs, "export_graph", lambda *a: exports.append(1) or export(*a))
    net = Busy()
    policy = policy_of(net)
    generator, state = torch.get_rng_state(), TensorDict(dict(net.state_dict())).clone()
    assert_same_actions(policy, reloaded(policy, tmp_path))
    assert torch.get_rng_state().equal(generator) and net.training
    assert (state == TensorDict(dict(net.state_dict()))).all()

    net(torch.randn(20, 3))  # moves batch norm's statistics
    net.rest[3].weight.data.mul_(0.5)
    net.scale = torch.rand(4)
    assert_same_actions(policy, reloaded(policy, tmp_path))
    assert len(exports) == 1
    net.gain = 0.3
    assert_same_actions(policy, reloaded(policy, tmp_path))
    assert len(exports) == 2


def test_a_change_that_no_attribute_shows_is_saved_too(tmp_path):
    outside = {"gain": 1.0}
    net = nn.Linear(3, 4)
    net.lock = threading.Lock()  # which cannot be copied
    net.register_forward_hook(lambda _, inputs, output: output * outside["gain"])
    policy = policy_of(net)
    policy.save(tmp_path)
    outside["gain"] = -1.0
    assert_same_actions(policy, reloaded(policy, tmp_path))


EDITS = {
    "activation": lambda net: net.__setitem__(1, nn.GELU()),
    "layer": lambda net: net.insert(1, nn.LayerNorm(8)),
    "hook": lambda net: net[0].register_forward_hook(lambda _, inputs, output: -output),
    "parametrisation": lambda net: nn.utils.parametrizations.spectral_norm(net[0]),
}


@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
def test_an_edited_actor_of_ours_computes_and_saves_the_edit(edit, tmp_path):
    policy, x = policy_of(), torch.randn(5, 3)
    policy.save(tmp_path)
    assert version_of(tmp_path) == 3 and not policy.describe()["custom"]
    net = policy.module.actor.net.eval()
    before = net(x)
    edit(net)
    net.eval()
    torch.testing.assert_close(net(x), nn.Sequential(*net)(x))
    assert not net(x).allclose(before)
    assert_same_actions(policy, reloaded(policy, tmp_path))


class Mirrored(GaussianActor):
    def best_action(self, observation):
        return super().best_action(-observation)


def test_a_subclass_of_actor_is_saved_and_a_loaded_program_can_be_saved_again(tmp_path):
    policy = Policy(SPACES, Mirrored(*SPACES.specs(), (8,)))
    assert_same_actions(policy, reloaded(reloaded(policy, tmp_path), tmp_path))
    assert_same_actions(policy, load_policy(tmp_path, Mirrored(*SPACES.specs(), (8,))))


class Eyes(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Conv2d(6, 2, 3), nn.MaxPool2d(2), nn.Flatten())

    def forward(self, entries):
        return torch.cat([self.net(entries["pixels"]), entries["observation"]], -1)


def test_an_encoder_with_stacked_images_and_memory_is_loaded_and_exported(tmp_path):
    features = Feature(("arm",), (3,)), Feature(("eye",), (6, 6, 3), image=True)
    spaces = Spaces(features, BOX, frame_stack=2)
    policy = policy_of(encoder=Eyes(), spaces=spaces, recurrent="lstm", memory_size=4)
    loaded = reloaded(policy, tmp_path)
    export_policy(loaded, tmp_path / "policy.onnx")
    session, rng = onnxruntime.InferenceSession(tmp_path / "policy.onnx"), np.random.default_rng(0)
    state, stack = np.ones((1, 8), np.float32), np.ones((1, 6, 6, 6), np.uint8)
    for step in range(3):
        arm, eye = rng.normal(size=3).astype(np.float32), rng.integers(256, size=(6, 6, 3))
        raw = {"arm": arm, "eye": eye.astype(np.uint8)}
        inputs = {f"observation_{key}": value[None] for key, value in raw.items()}
        inputs |= {"state": state, "pixels_stack": stack, "is_init": np.array([step == 0])}
        action, state, stack = session.run(None, inputs)
        wanted = policy.act(raw)
        np.testing.assert_allclose([loaded.act(raw), action[0]], [wanted, wanted], atol=1e-5)


class Branching(nn.Linear):
    def forward(self, x):
        return super().forward(x if x.abs().sum() > 0 else -x)


def test_what_cannot_be_exported_is_told_once_and_keeps_its_weights(tmp_path, caplog):
    net = Branching(3, 4)
    policy = policy_of(net)
    with caplog.at_level(logging.WARNING, "tdrl"):
        policy.save(tmp_path)
        policy.save(tmp_path)
    assert caplog.text.count("cannot be saved as a program") == 1
    with pytest.raises(TdrlError, match=r"load_policy\(actor=\.\.\.\)"):
        load_policy(tmp_path)
    assert load_policy(tmp_path, Branching(3, 4)).module.actor.net.weight.equal(net.weight)


def graph(operator="aten.relu.default", argument=None):
    step = [operator, [argument or {"value": 0}], {}]
    return {"tensors": [], "inputs": 1, "steps": [step], "outputs": [{"value": 1}]}


@pytest.mark.parametrize(
    "data",
    [
        graph("aten.from_file.default"),
        graph("aten.save.default"),
        graph("aten._print.default"),
        graph("aten.as_strided.default"),
        graph("aten.__class__.default"),
        graph("aten.relu.overloads"),
        graph("prims.abs.default"),
        graph("print"),
        graph(argument={"value": 1}),
        graph(argument={"torch": "load"}),
        graph(argument=json.loads("[" * 20 + "]" * 20)),
        graph() | {"steps": graph()["steps"] * 100_001},
        {},
    ],
)
def test_a_graph_names_only_allowed_operators_and_earlier_values(data):
    assert Graph(graph())({}, torch.tensor([-1.0, 2.0]))[0].tolist() == [0, 2]
    with pytest.raises(GraphError):
        Graph(data)


def test_a_file_with_a_forbidden_operator_is_refused(tmp_path):
    policy_of(nn.Linear(3, 4)).save(path := tmp_path / "policy.safetensors")
    content = load_tree(path, "tdrl policy", 3)
    content["program"]["graph"]["steps"][0][0] = "aten.from_file.default"
    save_tree(path, content, "tdrl policy", 3)
    with pytest.raises(TdrlError, match=r"from_file\.default is not among the operators"):
        load_policy(path)


class Attentive(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Linear(1, 4), stock.NoisyLinear(4, 4)
        self.attend = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)

    def forward(self, x):
        with torch.no_grad():
            x = x.cumsum(-1)
        return self.head(self.attend(self.embed(x[..., None])).mean(1))


@pytest.mark.filterwarnings("ignore:.*weight_norm")
@pytest.mark.parametrize(
    "make", [Attentive, lambda: nn.utils.weight_norm(nn.Linear(3, 4)), lambda: nn.LazyLinear(4)]
)
def test_other_kinds_of_network_are_saved(make, tmp_path):
    policy = policy_of(make())
    assert_same_actions(policy, reloaded(policy, tmp_path))


def test_a_network_shared_by_agents_is_saved(tmp_path):
    spaces = Spaces((Feature(("a",), (3,)), Feature(("b",), (2,))), BOX, agents=("a", "b"))
    policy, raw = policy_of(nn.Linear(5, 4), spaces=spaces), {"a": np.ones(3), "b": -np.ones(2)}
    found, wanted = reloaded(policy, tmp_path).act(raw), policy.act(raw)
    np.testing.assert_allclose([found["a"], found["b"]], [wanted["a"], wanted["b"]], atol=1e-6)
