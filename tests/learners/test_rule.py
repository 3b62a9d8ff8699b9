"""After any change, the learner is where `zero_grad(); backward(); step()` would be."""

import copy
import dataclasses
import itertools
import math
import os
import random
import shutil
import threading
import time
import weakref
from functools import lru_cache, partial
from pathlib import Path
from types import MappingProxyType

import mujoco
import numpy as np
import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, rule
from tensordict import TensorDict
from torch import nn
from torch.nn.modules.module import register_module_forward_hook
from torch.optim.lr_scheduler import ExponentialLR
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.testing import assert_close
from torchrl.objectives import HardUpdate, LossModule, SoftUpdate

from tdrl.learners import EagerLearner, TracedLearner
from tdrl.tracing import toolchain
from tdrl.tracing.traces import FREE_RETRACES
from tests import stock_losses
from tests.learners.plain import Bendable, Pair

pytestmark = pytest.mark.skipif(not shutil.which("g++"), reason="no C++ compiler")
SCALE = 1.0


def shrink(side):
    for parameter in side.loss.parameters():
        parameter.data = 0.8 * parameter.data


def clip_weights(optimizer, *_):
    for parameter in optimizer.param_groups[0]["params"]:
        parameter.data = parameter.data.clamp(-0.1, 0.1)


def reload_optimizer(side):
    saved = copy.deepcopy(side.optimizer.state_dict())
    for state in saved["state"].values():
        state["exp_avg"] *= -3
        state["step"] += 5
    side.optimizer.load_state_dict(saved)


def new_head(side):
    side.loss.net[3] = nn.Linear(4, 2)
    side.optimizer.add_param_group({"params": side.loss.net[3].parameters(), "lr": 0.05})


def setting(path, value):
    def change(side):
        *owners, name = path.split(".")
        for owner in owners:
            side = getattr(side, owner)
        setattr(side, name, value(side) if callable(value) else copy.deepcopy(value))

    return change


def options(**values):
    return lambda side: side.optimizer.param_groups[0].update(values)


def optimizer(kind, **values):
    return setting("optimizer", lambda side: kind(side.loss.parameters(), 0.02, **values))


def scaled(batch, factor):
    return batch.copy().set("x", batch["x"] * factor)


class HalfUpdate(SoftUpdate):
    def _step(self, source, target):
        target.data.lerp_(source.data, 0.5)


# None of these costs the compiler, and the first kind costs no new trace either.
FREE = {
    "weights assigned": shrink,
    "weights changed in place": lambda side: side.loss.net[0].reset_parameters(),
    "shared memory": lambda side: side.loss.net.share_memory(),
    "buffer filled": lambda side: side.loss.goal.fill_(-2),
    "buffer replaced": setting("loss.goal", torch.tensor(3.0)),
    "state cleared": lambda side: side.optimizer.state.clear(),
    "state loaded": reload_optimizer,
    "one state dropped": lambda side: side.optimizer.state.pop(side.loss.net[0].bias, None),
    "options": options(lr=0.05, betas=(0.5, 0.9)),
    "new Adam": optimizer(torch.optim.Adam, eps=1e-2),
    "tau": setting("target_updater.eps", 0.6),
    "unread attribute": setting("loss.remark", 7),
}
RETRACED = {
    "weight decay": options(weight_decay=0.3),
    "AdamW": optimizer(torch.optim.AdamW, eps=1e-3, weight_decay=0.5),
    "frozen": lambda side: side.loss.net[0].requires_grad_(False),
    "eval": lambda side: side.loss.net.eval(),
    "number": setting("loss.factor", 0.5),
    "None to a number": setting("loss.offset", 0.3),
    "NumPy scalar": setting("loss.factor", np.float32(1.5)),
    "nested list": lambda side: side.loss.options["scales"].append(0.7),
    "module": lambda side: side.loss.net.__setitem__(1, nn.GELU()),
    "new group": new_head,
    "parameter outside the optimiser": setting("loss.net.0.bias", nn.Parameter(torch.ones(4))),
    "forward replaced": setting("loss.net.1.forward", lambda _: torch.sin),
    "transform": setting("transform", lambda _: partial(scaled, factor=2)),
    "clipping": setting("max_grad_norm", 0.1),
    "target period": setting("target_every", 3),
    "hard updates": setting(
        "target_updater", lambda side: HardUpdate(side.loss, value_network_update_interval=3)
    ),
}
STEPPED = {
    "hook": lambda side: side.optimizer.register_step_post_hook(clip_weights),
    "SGD": optimizer(torch.optim.SGD, momentum=0.9),
    "amsgrad": optimizer(torch.optim.Adam, amsgrad=True, eps=1e-3),
    "twice": lambda side: side.optimizer.param_groups[0]["params"].append(side.loss.net[0].weight),
    "HalfUpdate": setting("target_updater", lambda side: HalfUpdate(side.loss, tau=0.1)),
    "replaced": setting("optimizer.step", lambda own: lambda step=own.step: [step(), step()]),
}
HOOKS = {
    "forward": lambda side: side.loss.net[0].register_forward_hook(lambda _, x, y: 2 * y),
    "pre": lambda side: side.loss.net.register_forward_pre_hook(lambda _, x: -x[0]),
    "backward": lambda side: side.loss.net[1].register_full_backward_hook(
        lambda _, g, __: (-g[0],)
    ),
    "tensor": lambda side: side.loss.net[3].weight.register_hook(torch.neg),
    "gradient": lambda side: side.loss.net[3].weight.register_post_accumulate_grad_hook(
        lambda p: (p.grad.zero_(), None)[1]
    ),
}


@pytest.fixture
def told(caplog):
    return lambda: [record.getMessage() for record in caplog.records if record.name == "tdrl"]


def made(pair):
    return int(pair.learner.explain().partition("Traces made: ")[2][0])


@pytest.mark.slow
@pytest.mark.parametrize("meanwhile", [None, lambda side: None], ids=["update_many", "start"])
@pytest.mark.parametrize("name", FREE | RETRACED)
def test_a_change_between_updates_is_followed_and_compiled(name, meanwhile, told):
    pair = Pair()
    pair.learn()
    pair.change((FREE | RETRACED)[name])
    assert pair.learn(2, updates=5, meanwhile=meanwhile) == "compiled"
    assert made(pair) == 1 + (name in RETRACED)
    assert told() == []


@pytest.mark.parametrize(
    "name",
    [
        *("weights assigned", "weights changed in place", "buffer filled", "state cleared"),
        *("options", "tau", "frozen", "number", "hook"),
    ],
)
def test_a_change_between_start_and_finish_is_followed(name):
    pair = Pair()
    assert pair.learn(meanwhile=lambda side: None) == "compiled"
    change = (FREE | RETRACED | STEPPED)[name]
    if name == "weights changed in place":  # without drawing random numbers

        def change(side):
            side.loss.net[0].weight.data.mul_(0.5)

    pair.learn(meanwhile=change)
    pair.learn()


@pytest.mark.parametrize("name", STEPPED)
def test_other_optimisers_and_updaters_take_their_own_step_after_compiled_gradients(name, told):
    pair = Pair()
    pair.learn()
    pair.change(STEPPED[name])
    assert pair.learn(3) == "traced"
    (message,) = told()
    assert name in message and name in pair.learner.explain()
    assert "Through torch: nothing" in pair.learner.explain()
    if name == "hook":
        assert max(p.abs().max() for p in pair.learner.loss.parameters()) == 0.1


@pytest.mark.parametrize("name", [*HOOKS, "all modules", "all optimisers"])
def test_a_hook_slows_the_learner_only_while_it_is_there(name, told):
    pair, handles, calls = Pair(), [], []
    pair.learn()
    if name in HOOKS:
        pair.change(lambda side: handles.append(HOOKS[name](side)))
    elif name == "all modules":
        handles.append(register_module_forward_hook(lambda module, *_: calls.append(module)))
    else:
        handles.append(register_optimizer_step_post_hook(lambda own, *_: calls.append(own)))
    try:
        assert pair.learn(2) != "compiled"
    finally:
        for handle in handles:
            handle.remove()
    if name not in HOOKS:
        assert calls.count(pair.learner.loss) + calls.count(pair.learner.optimizer) == 4
    assert pair.learn() == "compiled"
    (message,) = told()
    assert "hook" in message


def test_states_that_were_seen_before_need_no_new_trace():
    pair = Pair()
    for turn in range(12):
        pair.change(lambda side, t=turn: side.loss.net.train(t % 2 == 0))
        pair.change(lambda side, t=turn: side.loss.net[0].requires_grad_(t % 2 == 1))
        assert pair.learn() == "compiled"
    assert made(pair) == 2


def test_a_scheduler_and_many_layouts_of_batches():
    pair = Pair(mode="traced")
    schedules = []
    pair.change(lambda side: schedules.append(ExponentialLR(side.optimizer, 0.5)))
    for rows in 8, 5, 8, 3, 5:
        assert pair.learn(rows=rows) == "traced"
        assert pair.learner.reason is None
        for schedule in schedules:
            schedule.step()
    assert made(pair) == 3


def test_explain_names_the_mode_the_key_and_what_goes_through_torch():
    pair = Pair(partial(Bendable, lambda loss, y, batch: y.flip(0)))
    assert pair.learner.explain() == "Mode: compiled.\nNothing is traced until the next update."
    assert pair.learn(meanwhile=lambda side: None) == "compiled"
    pair.change(RETRACED["number"])
    pair.learn()
    account = pair.learner.explain()
    assert "x [8, 3] torch.float32" in account and "last change was to loss.factor" in account
    assert "Through torch: aten.flip.default x2." in account and "background: yes" in account


def test_a_saved_optimizer_state_is_not_touched_by_later_updates():
    pair = Pair()
    pair.learn()
    saved = pair.learner.optimizer.state_dict()["state"]
    before = copy.deepcopy(saved)
    pair.change(FREE["state cleared"])
    pair.learn()
    assert_close(saved, before, rtol=0, atol=0)


def test_a_number_that_keeps_changing_is_not_compiled_each_time_and_may_settle(told, monkeypatch):
    pair, builds, build = Pair(), [], toolchain.build
    monkeypatch.setattr("tdrl.tracing.program.build", lambda code: builds.append(1) or build(code))
    for turn in range(20):
        pair.change(setting("loss.factor", 1 + turn / 50))
        mode = pair.learn()
    assert (mode, len(builds)) == ("eager", 1 + FREE_RETRACES)
    assert told() == ["The update runs eagerly, because loss.factor keeps changing."]
    assert pair.learn(3) == "compiled"


@dataclasses.dataclass
class Settings:
    scale: float = 1.0


@dataclasses.dataclass(slots=True)
class Slotted:
    scale: float = 1.0


def test_globals_closures_class_attributes_and_plain_objects_are_followed(monkeypatch):
    class Custom(Bendable):
        strength = 1.0

    inner, plain, slotted, array = 1.0, Settings(), Slotted(), np.ones(2, np.float32)

    def bend(loss, y, batch):
        scale = SCALE * inner * loss.strength * plain.scale * slotted.scale
        return y * scale * torch.tensor(array)

    pair = Pair(lambda: Custom(bend), mode="traced")
    for turn in range(7):
        assert pair.learn() == "traced"
        assert made(pair) == turn + 1
        inner = 0.5 if turn == 0 else inner
        array[0] = 2 if turn == 1 else array[0]
        owners = {2: plain, 3: slotted}
        if turn in owners:
            owners[turn].scale = 0.7
        if turn == 4:
            Custom.strength = 1.3
        if turn == 5:
            monkeypatch.setitem(globals(), "SCALE", 0.6)
    assert "SCALE" in pair.learner.explain()


@pytest.mark.parametrize("size", [None, 4])
def test_what_a_cache_holds_is_followed(size):
    source = {"scale": 1.0}

    @lru_cache(size)
    def options(name):
        return [source[name]]

    pair = Pair(lambda: Bendable(lambda loss, y, batch: y * options("scale")[0]), mode="traced")
    assert pair.learn(2) == "traced" and made(pair) == 1
    options("scale")[0] = -2.0
    assert pair.learn() == "traced"
    options.cache_clear()
    assert pair.learn() == "traced"
    source["scale"] = 3.0
    options.cache_clear()
    pair.learn(3)


def test_views_and_thread_locals_are_followed():
    entries, local, memory = {"scale": 1.0}, threading.local(), bytearray([1])
    view, values, local.scale = MappingProxyType(entries), (other := {0: 1.0}).values(), 1.0
    window = memoryview(memory)

    def bend(loss, y, batch):
        return y * view["scale"] * sum(values) * local.scale * window[0]

    pair = Pair(lambda: Bendable(bend), mode="traced")
    for owner, key in (entries, "scale"), (other, 0), (vars(local), "scale"), (memory, 0):
        pair.learn()
        owner[key] = 2
    assert pair.learn() == "traced" and made(pair) == 5


def running_average(loss, y, batch):
    loss.ema = 0.9 * getattr(loss, "ema", torch.tensor(0.5)) + 0.1 * y.detach().mean()
    return y * loss.ema


def counting(loss, y, batch):
    loss.factor *= 0.9
    return y


def appending(loss, y, batch):
    loss.options["scales"].append(1 / len(loss.options["scales"]))
    return y


def assigning_data(loss, y, batch):
    loss.goal.data = loss.goal.data + 0.1
    return y


def filling_an_array(loss, y, batch):
    loss.array += 0.1
    return y * float(loss.array[0])


def in_place_on_the_batch(loss, y, batch):
    batch["action"].add_(1)
    return y * batch["action"][:, None]


class ThroughNumPy(torch.autograd.Function):
    forward = staticmethod(lambda context, y: y.clone())
    backward = staticmethod(lambda context, g: torch.from_numpy(np.sign(g.numpy())))


def with_extras(bend):
    loss = Bendable(bend)
    loss.generator, loss.rng = torch.Generator().manual_seed(1), np.random.default_rng(1)
    loss.array = np.ones(1)
    if "count" in getattr(bend, "__code__").co_names:  # noqa: B009
        loss.count = itertools.count(1)
    return loss


PROXY, PHYSICS = weakref.proxy(SETTINGS := Settings()), mujoco.MjOption()
UNTRACEABLE = {
    "changes loss.ema": running_average,
    "changes loss.factor": counting,
    "changes loss.options.scales": appending,
    "goal": assigning_data,
    "changes loss.array": filling_an_array,
    "in place": in_place_on_the_batch,
    "by numpy": lambda loss, y, b: y[range(len(y)), b["action"].numpy()][:, None],
    "leave torch": lambda loss, y, b: y * float(np.asarray(b["x"]).max()),
    "by tolist": lambda loss, y, b: y * sum(b["action"].tolist()),
    "NumPy or Python": lambda loss, y, b: ThroughNumPy.apply(y),
    "item": lambda loss, y, b: y * y.mean().item(),
    "branches": lambda loss, y, b: y if b["x"].mean() > 0 else -y,
    "shape": lambda loss, y, b: y * y[y > -9].mean(),
    "torch.Generator": lambda loss, y, b: y + torch.randn(2, generator=loss.generator),
    "sets the state": lambda loss, y, b: y * (torch.manual_seed(3) and 1),
    "NumPy's random": lambda loss, y, b: y * np.random.uniform(0.5, 2),
    "draws NumPy's": lambda loss, y, b: y * loss.rng.uniform(0.5, 2),
    "Python's random": lambda loss, y, b: y * random.uniform(0.5, 2),
    "iterator": lambda loss, y, b: y / next(loss.count),
    "calls time": lambda loss, y, b: y * (time.time() > 0),
    "calls os.": lambda loss, y, b: y * float(os.environ.get("TDRL_TEST_SCALE", 2)),
    "fspath": lambda loss, y, b: y * bool(Path(__file__).read_text()),
    "weak proxy": lambda loss, y, b: y * PROXY.scale,
    "C extension": lambda loss, y, b: y * PHYSICS.timestep,
    "grad": lambda loss, y, b: y * (1 if loss.net[0].bias.grad is None else 2),
}


@pytest.mark.slow
@pytest.mark.parametrize("cause", UNTRACEABLE)
def test_what_no_trace_can_express_runs_eagerly_with_one_message(cause, told):
    pair = Pair(partial(with_extras, UNTRACEABLE[cause]))
    assert pair.learn(6) == "eager"
    (message,) = told()
    assert cause in message and cause in pair.learner.reason


def test_a_rehearsal_prints_nothing(capsys):
    Pair(partial(Bendable, lambda loss, y, batch: print("forward") or y)).learn(updates=3)
    assert capsys.readouterr().out.count("forward") == 6


def test_a_schedule_on_the_learners_own_count_runs_eagerly():
    pair = Pair()
    pair.change(lambda side: setattr(side.loss, "bend", lambda _, y, __: y / side.updates))
    pair.change(setting("updates", 1))
    assert pair.learn(2) == "eager"


def test_a_first_call_that_differs_from_the_rest_is_made_eagerly():
    def bend(loss, y, batch):
        is_first, loss.offset = loss.offset is None, 0.1
        return y * (5 if is_first else 1)

    pair = Pair(partial(Bendable, bend))
    assert [pair.learn(), pair.learn()] == ["eager", "compiled"]


def test_tensors_that_forward_changes_in_place_stay_compiled():
    def bend(loss, y, batch):
        loss.goal.lerp_(y.detach().mean(), 0.1)
        return y

    assert Pair(partial(Bendable, bend)).learn(3) == "compiled"


@pytest.mark.parametrize("meanwhile", [None, lambda side: None])
def test_a_sanity_check_is_compiled_and_the_block_is_redone_if_it_fails(meanwhile, told):
    pair = Pair(partial(Bendable, lambda loss, y, batch: y if (batch["x"] < 9).all() else 0 * y))
    assert pair.learn() == "compiled"
    assert (
        pair.learn(edit=lambda batches: batches["x"][1].fill_(10), meanwhile=meanwhile) == "eager"
    )
    assert pair.learn() == "compiled"
    assert len(told()) == 1


def test_a_value_that_python_reads_from_a_steady_tensor_is_checked():
    pair = Pair(partial(Bendable, lambda loss, y, batch: y * loss.goal.item()))
    assert pair.learn() == "compiled"
    pair.change(FREE["buffer filled"])
    assert pair.learn(2) == "compiled"


def test_an_action_out_of_range_raises_as_in_torch():
    pair = Pair(partial(Bendable, lambda loss, y, batch: y.gather(1, batch["action"][:, None])))
    assert pair.learn() == "compiled"
    batch = TensorDict(x=torch.ones(8, 3), action=torch.full((8,), 2), batch_size=[8])
    with pytest.raises(RuntimeError, match="out of bounds"):
        pair.learner.update(batch)


def test_autocast_and_lazy_modules_are_followed():
    pair = Pair()
    pair.learn()
    pair.change(lambda side: side.loss.net.__setitem__(0, nn.LazyLinear(4)))
    assert [pair.learn(), pair.learn()] == ["eager", "compiled"]
    with torch.autocast("cpu", cache_enabled=False):
        assert pair.learn() == "eager"


class Formula(LossModule):
    def __init__(self, formula, start=0.0):
        super().__init__()
        self.weight, self.formula = nn.Parameter(torch.tensor(start)), formula

    def forward(self, batch):
        return TensorDict(loss_formula=self.formula(self, batch["x"]))


def constant(value, updates):
    return TensorDict(x=torch.full((updates, 4), float(value)), batch_size=[updates, 4])


def test_a_running_average_in_forward_reaches_its_value():
    def formula(loss, x):
        loss.ema = 0.999 * loss.ema + 0.001 * x.mean()
        return (loss.weight - loss.ema).square()

    loss = Formula(formula)
    loss.ema = 0.5
    TracedLearner(loss, torch.optim.Adam(loss.parameters())).update_many(constant(1, 500))
    assert loss.ema.item() == pytest.approx(1 - 0.5 * 0.999**500, abs=1e-4)


def test_an_epsilon_stays():
    loss = Formula(lambda loss, x: -(1 - (x + loss.weight).sigmoid() + 1e-8).log())
    learner = TracedLearner(loss, torch.optim.Adam(loss.parameters()))
    learner.update_many(constant(1, 1))
    assert learner.update_many(constant(20, 1))["loss_formula"] == pytest.approx(-math.log(1e-8))
    assert learner.mode == "compiled"


@pytest.mark.parametrize("gradient", [0, 1e-19, 1e-25, 1])
def test_adam_with_a_tiny_eps(gradient):
    weights = []
    for kind in TracedLearner, EagerLearner:
        loss = Formula(lambda loss, x: loss.weight * x)
        learner = kind(loss, torch.optim.Adam(loss.parameters(), eps=1e-30))
        learner.update_many(constant(gradient, 5))
        assert getattr(learner, "mode", "compiled") == "compiled"
        weights.append(loss.weight)
    assert_close(*weights, rtol=1e-3, atol=0)


def test_priorities_come_back_under_the_losss_own_key():
    found = []
    for kind in TracedLearner, EagerLearner:
        torch.manual_seed(0)
        _, loss, updater = stock_losses.build("dqn")
        loss.set_keys(priority=("extra", "surprise"))
        batch = stock_losses.batches("dqn", (8,))
        kind(loss, torch.optim.Adam(loss.parameters()), updater).update(batch)
        found.append(batch["extra", "surprise"])
    assert_close(*found)


class RandomChanges(RuleBasedStateMachine):
    """The traced mode takes the same decisions as the compiled one, without the wait for C++."""

    mode = "traced"
    changes = FREE | RETRACED | STEPPED | {"train": lambda side: side.loss.train()}
    changes |= {"thawed": lambda side: side.loss.net.requires_grad_()}
    changes |= {"plain Adam": optimizer(torch.optim.Adam, eps=1e-3)}

    def __init__(self):
        super().__init__()
        self.pair, self.handles = Pair(mode=self.mode), []
        assert self.pair.learn() == self.mode

    @rule(
        names=st.lists(st.sampled_from(list(changes)), min_size=1, max_size=3), early=st.booleans()
    )
    def change(self, names, early):
        for name in names:
            self.pair.change(self.changes[name])
        self.pair.learn(meanwhile=(lambda side: None) if early else None)

    @rule(name=st.sampled_from(list(HOOKS)))
    def hook_and_unhook(self, name):
        handles = []
        if self.pair.plain.loss.net[0].weight.requires_grad:
            self.pair.change(lambda side: handles.append(HOOKS[name](side)))
        self.pair.learn()
        for handle in handles:
            handle.remove()

    @rule(updates=st.integers(1, 4), rows=st.sampled_from([8, 8, 5]))
    def learn(self, updates, rows):
        self.pair.learn(updates=updates, rows=rows)


class RandomCompiledChanges(RandomChanges):
    mode = "compiled"


TestRandomChanges, TestRandomCompiledChanges = (
    RandomChanges.TestCase,
    RandomCompiledChanges.TestCase,
)
TestRandomChanges.settings = settings(max_examples=12, stateful_step_count=10)
TestRandomCompiledChanges.settings = settings(max_examples=3, stateful_step_count=10)
