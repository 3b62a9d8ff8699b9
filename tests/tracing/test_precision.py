"""Products in bfloat16. A processor without the instruction runs the same code, by emulation."""

import json
import math

import pytest
import torch
from tensordict import TensorDict
from torch import nn
from torch.testing import assert_close
from torchrl.objectives import LossModule

import tdrl
from tdrl.algorithms import SACConfig
from tdrl.errors import TdrlError
from tdrl.tracing.memory import Scratch
from tdrl.tracing.precision import round_products
from tdrl.tracing.program import Program
from tdrl.tracing.rewrites import REWRITES
from tdrl.tracing.tape import Recorder, aten
from tests.helpers import differences, resume, small_run
from tests.tracing.programs import CPU


def set_instruction(monkeypatch, is_there):
    for module in "tdrl.tracing.precision", "tdrl.training.devices":
        monkeypatch.setattr(f"{module}.has_bfloat16", lambda: is_there)


@pytest.fixture(autouse=True)
def instruction(monkeypatch):
    set_instruction(monkeypatch, True)
    yield
    torch.set_float32_matmul_precision("highest")


def rounded_product(a, b):
    return (a.bfloat16().double() @ b.bfloat16().double()).float()


def rounding_program(step):
    tape = Recorder(REWRITES, CPU).record(step)
    for call in tape.calls:
        call.rounded = True
    return Program(tape, CPU, True, Scratch())


@pytest.mark.parametrize("density", [0.05, 1])
def test_products_of_any_shape_layout_and_density_round_only_their_factors(density):
    sizes = [(2, 2, 2), (5, 3, 7), (64, 64, 64), (100, 96, 96), (17, 65, 129), (259, 515, 290)]
    pairs = []
    for m, k, n in sizes:
        a, b = torch.randn(2, m, k) * (torch.rand(2, m, k) < density), torch.randn(2, k, n)
        pairs += [(x, y) for x in (a, a.mT.contiguous().mT) for y in (b, b.mT.contiguous().mT)]
    program = rounding_program(lambda: [torch.bmm(a, b) for a, b in pairs])
    assert_close(program.run(), [rounded_product(a, b) for a, b in pairs], rtol=0, atol=1e-4)


@pytest.mark.parametrize("row", [0, 63])
def test_a_weight_that_is_not_finite_shows_though_its_factor_is_zero(row):
    a, b = torch.zeros(32, 64), torch.ones(64, 128)
    b[row, 3], b[row, 5] = math.inf, math.nan
    (product,) = rounding_program(lambda: [a @ b]).run()
    assert_close(product, a @ b, equal_nan=True)


class Layers(LossModule):
    def __init__(self):
        super().__init__()
        self.weights = nn.ParameterList(torch.randn(32, size) for size in (32, 32, 2))

    def forward(self, batch):
        first, hidden, last = self.weights
        output = (batch["x"] * 2) @ first @ hidden @ last
        batch["td_error"] = output[:, 0].detach()
        return TensorDict(loss=output.square().mean())


def test_a_learner_follows_torchs_switch_and_rounds_only_hidden_layers():
    loss, batch = Layers(), TensorDict(x=torch.randn(32, 32), batch_size=[32])
    learner = tdrl.TracedLearner(loss, torch.optim.Adam(loss.parameters(), lr=0))
    first, hidden, last = (weight.detach() for weight in loss.weights)
    features = (batch["x"] * 2) @ first
    exact, rounded = features @ hidden @ last, rounded_product(features, hidden) @ last
    assert (exact - rounded).abs().mean() > 0.2

    def check(expected):
        learner.update(batch)
        assert learner.mode == "compiled"
        assert (batch["td_error"] - expected[:, 0]).abs().median() < 1e-3

    check(exact)
    torch.set_float32_matmul_precision("medium")
    check(rounded)
    learner.precision = "float32"
    check(exact)
    torch.set_float32_matmul_precision("highest")
    learner.precision = "bfloat16"
    check(rounded)
    learner.precision = None
    torch.backends.mkldnn.matmul.fp32_precision = "bf16"
    check(rounded)
    learner.precision = "half"
    with pytest.raises(TdrlError, match="float32 or bfloat16"):
        learner.update(batch)


def test_a_first_layer_is_exact_for_every_input_and_rounds_its_gradients():
    x, reward = torch.randn(32, 40), torch.randn(32, 48)
    first, hidden = (torch.randn(size, 48, requires_grad=True) for size in (40, 48))
    imagined = torch.randn(32, 40, requires_grad=True)

    def step():
        loss = (x @ first @ hidden * reward).sum() + (imagined @ first).square().sum()
        return torch.autograd.grad(loss, [first, hidden, imagined])

    calls = Recorder(REWRITES, CPU).record(step).calls
    round_products(calls, {x.untyped_storage(), reward.untyped_storage()})
    rounded = [call.rounded for call in calls if call.op is aten.mm.default]
    assert rounded == [False, True, False] + [True] * 5


def precision_of(config):
    with tdrl.Run(config) as run:
        assert run.config.build(run.spaces).learner.precision == run.config.precision
        return json.loads((run.path / "config.json").read_text())["precision"]


def test_a_run_takes_bfloat16_where_it_can_and_refuses_it_where_it_cannot(tmp_path, monkeypatch):
    def precision(**settings):
        return precision_of(SACConfig(env="Pendulum-v1", run_dir=str(tmp_path), **settings))

    assert precision() == precision(preset="paper", precision="bfloat16") == "bfloat16"
    assert torch.get_float32_matmul_precision() == "highest"
    assert precision(preset="paper") == precision(learner="eager") == "float32"
    with pytest.raises(TdrlError, match="--learner eager does not compile"):
        precision(learner="eager", precision="bfloat16")
    torch.set_float32_matmul_precision("medium")
    assert precision(preset="paper") == "bfloat16"
    assert precision(precision="float32") == "float32"
    set_instruction(monkeypatch, False)
    assert precision() == "float32"
    with pytest.raises(TdrlError, match="AVX-512 BF16"):
        precision(precision="bfloat16")


def test_a_run_goes_on_in_float32_on_a_machine_without_bfloat16(tmp_path, monkeypatch, caplog):
    def stored():
        return json.loads((tmp_path / "config.json").read_text())["precision"]

    settings = {"env": "Pendulum-v1", "eval_episodes": 0, "video": False, "run_dir": str(tmp_path)}
    tdrl.train("sac", steps=20, **settings)
    assert stored() == "bfloat16"
    set_instruction(monkeypatch, False)
    tdrl.train("sac", resume=str(tmp_path), steps=40)
    assert stored() == "float32"
    assert "products are in float32" in caplog.text


@pytest.mark.slow
def test_a_run_in_bfloat16_resumes_exactly_and_differs_from_float32(tmp_path):
    settings = {"learner": "compiled", "warmup": 40, "eval_episodes": 0}
    whole = small_run("td3", tmp_path / "whole", steps=120, **settings)
    parts = resume("td3", small_run("td3", tmp_path / "parts", steps=80, **settings), steps=120)
    exact = small_run("td3", tmp_path / "exact", steps=120, precision="float32", **settings)
    assert differences(whole, parts) == []
    assert differences(whole, exact)
