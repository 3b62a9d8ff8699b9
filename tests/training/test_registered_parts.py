"""Any object's state in a run's checkpoint, observers of a run, and runs side by side."""

from collections import Counter, OrderedDict, deque
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tensordict import TensorDict
from torch import nn

import tdrl
from tdrl.files import tree_from_bytes, tree_to_bytes
from tdrl.modules import DeterministicActor, Policy
from tdrl.training import Run, RunConfig
from tdrl.training.states import from_plain, to_plain
from tests.helpers import SMALL, fingerprint, metrics
from tests.training.test_resume import Crash, crash_at

SHORT = {"env": "tests.toys:Reach", "steps": 100, "video": False, "eval_episodes": 1}


def stored(state):
    return from_plain(tree_from_bytes(tree_to_bytes({"state": to_plain(state)}, {}))["state"])


KEYS = st.sampled_from(["$type", "$tensor", "a/b", "a", "b", "0", 0, 1.5, None, (1, "a")])
LEAVES = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text()
LEAVES |= st.binary() | st.frozensets(st.integers(0, 5)) | st.integers(0, 9).map(torch.tensor)
STATES = st.recursive(
    LEAVES,
    lambda inner: st.one_of(
        *(st.lists(inner, max_size=3).map(kind) for kind in (list, tuple, deque)),
        *(st.dictionaries(KEYS, inner, max_size=3).map(kind) for kind in (dict, OrderedDict)),
    ),
)


@given(STATES)
def test_a_state_comes_back_with_every_type_as_it_was(state):
    assert repr(stored(state)) == repr(state)


@pytest.mark.parametrize(
    "state",
    [
        np.float32(0.1),
        np.float64(0.1),
        np.arange(6, dtype=np.uint32).reshape(2, 3).T,
        Counter({3: 2}),
        deque([1], maxlen=4),
        torch.Size([2, 3]),
        np.random.RandomState(0).get_state(),
        np.random.default_rng(0).bit_generator.state,
        TensorDict(a=torch.ones(2), b={"c": torch.zeros(2, 3)}, batch_size=2),
        {"a": {"b": torch.tensor(1)}, "a/b": torch.tensor(2)},
    ],
)
def test_the_states_of_numpy_and_torch_come_back(state):
    assert repr(stored(state)) == repr(state)


def own_loop(config, register=("network", "optimizer", "scheduler"), observers=()):
    with Run(config, observers=observers) as run:
        network = nn.Sequential(nn.Linear(1, 3), nn.BatchNorm1d(3))
        optimizer = torch.optim.Adam(network.parameters(), 0.1)
        scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 4])
        for name in register:
            run.register(name, locals()[name])
        policy = Policy(run.spaces, DeterministicActor(*run.spaces.specs(), (4,)))
        collector = run.make_collector(policy, steps_per_batch=5)
        run.begin(policy, source=collector)
        batches = iter(collector)
        while not run.done:
            batch = run.collect(batches)
            optimizer.zero_grad()
            network(batch["observation"].reshape(-1, 1) - 1000).pow(3).mean().backward()
            optimizer.step()
            scheduler.step()
            run.advance(batch)
        run.finish()
    return network.state_dict()


def test_an_optimiser_and_a_scheduler_resume_exactly_in_a_loop_of_ones_own(tmp_path, monkeypatch):
    whole = own_loop(RunConfig(run_dir=tmp_path / "whole", **SHORT))
    crash_at(monkeypatch, 60)
    with pytest.raises(Crash):
        own_loop(RunConfig(run_dir=tmp_path / "run", checkpoint_every=40, **SHORT))
    resumed = own_loop(RunConfig.from_run(tmp_path / "run"))
    torch.testing.assert_close(resumed, whole, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["network"], "has optimizer, and this program has not"),
        (["network", "optimizer", "scheduler"], "has no scheduler"),
    ],
)
def test_a_program_with_other_parts_cannot_resume(tmp_path, names, message):
    own_loop(RunConfig(run_dir=tmp_path, **SHORT), ["network", "optimizer"])
    before = fingerprint(tmp_path)
    with pytest.raises(tdrl.TdrlError, match=message):
        own_loop(RunConfig.from_run(tmp_path, steps=200), names)
    assert fingerprint(tmp_path) == before


class Opaque(nn.Module):
    def get_extra_state(self):
        return {"function": print}


@pytest.mark.parametrize(
    ("name", "part", "message"),
    [
        ("mine", object(), "needs state_dict"),
        ("metrics", nn.Identity(), "another part named 'metrics'"),
        ("mine", Opaque(), r"mine.*\['function'\] is a builtin_function"),
    ],
)
def test_what_cannot_join_the_checkpoint_is_refused_at_the_start(tmp_path, name, part, message):
    config = RunConfig(run_dir=tmp_path / "run", **SHORT)
    with pytest.raises(tdrl.TdrlError, match=message), Run(config) as run:
        run.register(name, part)
        run.begin(Policy(run.spaces, DeterministicActor(*run.spaces.specs(), (4,))))
    assert not (tmp_path / "run").exists()


class Diary(tdrl.Observer):
    def __init__(self):
        self.events, self.steps = [], 0

    def on_start(self, run):
        self.events.append(f"start {self.steps}")
        with pytest.raises(tdrl.TdrlError, match="before the loop"):
            run.register("late", nn.Identity())

    def on_batch(self, run, batch):
        self.steps += batch.numel()

    def on_step(self, run):
        self.events.append(f"step {run.step}" + " due" * run.due(30))
        if run.step == 40:
            run.stop()

    def before_row(self, run):
        run.metrics.record({"mine": self.steps})

    def on_row(self, run, row):
        self.events.append(f"row {row['mine']:.0f}")

    def on_checkpoint(self, run):
        self.events.append("checkpoint")

    def on_finish(self, run):
        self.events.append("finish")

    def on_close(self, run):
        self.events.append("close")

    def state_dict(self):
        return {"steps": self.steps}

    def load_state_dict(self, state):
        self.steps = state["steps"]


def test_an_observer_hears_each_event_stops_the_run_and_resumes_with_it(tmp_path):
    first, second, end = Diary(), Diary(), ["checkpoint", "finish", "close"]
    own_loop(RunConfig(run_dir=tmp_path, **SHORT | {"steps": 60}), observers=[first])
    assert first.events == ["start 0", "step 20", "step 40 due", "row 40", *end]
    own_loop(RunConfig.from_run(tmp_path), observers=[second])
    assert second.events == ["start 40", "step 60 due", "row 60", *end]
    assert ["eval/return" in row for row in metrics(tmp_path)] == [True, True]
    with pytest.raises(tdrl.TdrlError, match="callbacks"):
        Run(RunConfig(), observers=[print])


def test_runs_in_threads_or_inside_a_run_have_the_results_of_their_seeds(tmp_path):
    def train(name, *callbacks):
        return tdrl.train("sac", run_dir=tmp_path / name, callbacks=callbacks, **SMALL | SHORT)

    def train_inside(row):
        if not (tmp_path / "inner").exists():
            train("inner")

    alone = train("alone")
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(train, "ab"))
    train("outer", train_inside)
    for name in ("a", "b", "inner", "outer"):
        assert metrics(tmp_path / name) == metrics(alone)
