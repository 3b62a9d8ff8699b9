import shutil

import pytest
import torch
from tensordict import TensorDict
from torch import nn
from torch.testing import assert_close
from torchrl import objectives as torchrl
from torchrl.modules import ValueOperator

from tdrl.errors import DivergedError
from tdrl.learners import EagerLearner, TracedLearner
from tdrl.learners.eager import named_tensors
from tdrl.modules import Critic, GaussianActor
from tdrl.tracing import toolchain
from tests import stock, stock_losses
from tests.objectives.test_objectives import LOSSES
from tests.stock import SPECS, transitions

needs_compiler = pytest.mark.skipif(not shutil.which("g++"), reason="no C++ compiler")


def stock_sac():
    actor, critic = GaussianActor(*SPECS, (8, 8)), Critic(*SPECS, (8, 8))
    return torchrl.SACLoss(stock.gaussian_actor(actor), stock.critics(critic))


def trained(kind, make_loss, *, optimizer=torch.optim.Adam, hard=False, device="cpu", **options):
    """Twelve updates in blocks of three, under a learning-rate schedule."""
    torch.manual_seed(0)
    loss = make_loss().to(device)
    updater = (
        torchrl.HardUpdate(loss, value_network_update_interval=5)
        if hard
        else torchrl.SoftUpdate(loss, tau=0.1)
    )
    # A large eps keeps Adam from magnifying the rounding in gradients that are nearly 0.
    optimizer = optimizer(loss.parameters(), lr=0.01, eps=1e-4, weight_decay=0.1)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    learner, outputs = kind(loss, optimizer, updater, **options), []
    for _ in range(4):
        batches = transitions(96).reshape(3, 32).clone()
        if isinstance(loss, torchrl.DQNLoss):
            batches["action"] = torch.randint(2, (3, 32))
        outputs.append((learner.update_many(batches), batches["td_error"]))
        schedule.step()
    return learner, outputs


def assert_like_eager(make_loss, mode="traced", **options):
    traced, our_outputs = trained(TracedLearner, make_loss, mode=mode, **options)
    eager, outputs = trained(EagerLearner, make_loss, **options)
    assert traced.mode == mode, traced.reason
    assert_close(our_outputs, outputs, rtol=1e-3, atol=1e-4)
    assert_close(named_tensors(traced.loss), named_tensors(eager.loss), rtol=1e-3, atol=1e-5)
    return traced


def assert_fully_compiled(learner):
    account = learner.explain()
    assert learner.mode == "compiled", account
    for claim in "Traces made: 1.", "Through torch: nothing.", "Learns in the background: yes.":
        assert claim in account


@pytest.mark.parametrize("mode", ["traced", pytest.param("compiled", marks=needs_compiler)])
@pytest.mark.parametrize("name", LOSSES)
def test_recorded_updates_equal_eager_ones(name, mode):
    learner = assert_like_eager(LOSSES[name], mode)
    if mode == "compiled":
        assert_fully_compiled(learner)


@pytest.mark.slow
@needs_compiler
@pytest.mark.parametrize("name", stock_losses.NAMES)
def test_stock_losses_compile_whole_and_equal_eager_ones(name):
    def run(kind):
        torch.manual_seed(0)
        _, loss, updater = stock_losses.build(name)
        learner = kind(loss, torch.optim.Adam(loss.parameters(), 0.01, eps=1e-3), updater)
        blocks = stock_losses.batches(name, (3, 3, 8)).unbind(0)
        metrics = [learner.update_many(blocks[0]), *(learner.start(b)() for b in blocks[1:])]
        priorities = [block.get("td_error", None) for block in blocks]
        return learner, [metrics, priorities, named_tensors(loss)]

    learner, ours = run(TracedLearner)
    assert_fully_compiled(learner)
    assert_close(ours, run(EagerLearner)[1], rtol=1e-3, atol=1e-4)


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        layers = nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width)
        self.net = nn.Sequential(nn.LayerNorm(width), *layers)

    def forward(self, x):
        return x + self.net(x)


class ResidualCritic(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(5, 8), Block(8), Block(8), nn.LayerNorm(8), nn.Linear(8, 1))

    def forward(self, observation, action):
        return super().forward(torch.cat([observation, action], -1))


@needs_compiler
def test_a_critic_of_residual_layer_norm_and_gelu_blocks_needs_no_call_to_torch():
    def make_loss():
        critic = ValueOperator(ResidualCritic(), ["observation", "action"])
        return torchrl.SACLoss(stock.gaussian_actor(GaussianActor(*SPECS, (8, 8))), critic)

    assert_fully_compiled(assert_like_eager(make_loss, "compiled"))


def test_stock_sac_is_traced():
    assert_like_eager(stock_sac)


@pytest.mark.parametrize(
    "options",
    [
        {"every": {"loss_actor": 2, "loss_alpha": 4}, "target_every": 2},
        {"hard": True, "max_grad_norm": 0.5, "optimizer": torch.optim.AdamW},
    ],
)
def test_delays_hard_updates_and_clipping_are_traced(options):
    assert_like_eager(LOSSES["sac"], **options)
    if shutil.which("g++"):
        assert_like_eager(LOSSES["sac"], "compiled", **options)


@needs_compiler
def test_compiled_updates_equal_eager_ones_and_are_cached(tmp_path, monkeypatch):
    monkeypatch.setenv("TDRL_CACHE", str(tmp_path))
    assert_like_eager(stock_sac, mode="compiled")
    monkeypatch.delattr(toolchain, "_compile")
    assert_like_eager(stock_sac, mode="compiled")


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
def test_compiled_updates_equal_eager_ones_on_cuda():
    assert_like_eager(LOSSES["sac"], mode="compiled", device="cuda")


class Regression(torchrl.LossModule):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(()))
        self.register_buffer("goal", torch.tensor(1.0))

    def forward(self, batch):
        return TensorDict(loss_fit=(self.weight * batch["x"] - self.goal).square().mean())


def fit(learner, updates=150):
    learner.update_many(TensorDict(x=torch.ones(updates, 4), batch_size=[updates, 4]))
    return learner.loss.weight.item()


def learner_of(loss, optimizer=torch.optim.Adam, mode="traced"):
    return TracedLearner(loss, optimizer(loss.parameters(), lr=0.1), mode=mode)


def test_a_tensor_schedule_stays_live():
    learner = learner_of(Regression())
    assert fit(learner) == pytest.approx(1, abs=0.01)
    learner.loss.goal.fill_(-2)
    assert fit(learner) == pytest.approx(-2, abs=0.01)
    assert learner.mode == "traced"


def test_without_a_compiler_the_traced_graph_runs(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("TDRL_CACHE", str(tmp_path))
    monkeypatch.setenv("CXX", "no-such-compiler")
    learner = learner_of(Regression(), mode="compiled")
    assert fit(learner) == pytest.approx(1, abs=0.01)
    assert learner.mode == "traced"
    assert "no C++ compiler" in caplog.text


@pytest.mark.parametrize("mode", ["traced", "eager"])
def test_divergence_names_the_term_and_the_update(mode):
    batches = TensorDict(x=torch.ones(5, 4), batch_size=[5, 4])
    batches["x"][2] = torch.inf
    with pytest.raises(DivergedError, match=r"loss_fit became \w+ in update 3"):
        learner_of(Regression(), mode=mode).update_many(batches)
