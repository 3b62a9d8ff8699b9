"""No process outlives its run, whatever it is doing and however the run ends."""

import ctypes
import multiprocessing
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tdrl.children import Family
from tdrl.config.origin import Origin
from tdrl.groups.group import Group
from tdrl.groups.program import Program
from tdrl.groups.supervisor import run_group
from tdrl.observers.video import Recorder
from tdrl.tracing import toolchain
from tdrl.training import Interrupted, RunConfig
from tests import toys
from tests.distributed import wait_until
from tests.helpers import small_run
from tests.leftovers import forked, left_in, working_in

# It is deaf to signals and to its input, and has a child of its own.
STUBBORN = "#!/bin/sh\ntrap '' HUP INT TERM\nsleep 600 &\ntouch hung$$\nwait\n"


class Hanging(toys.Reach):
    """Starts a program as a simulator's client might, and then hangs with the GIL held."""

    def step(self, action):
        if not multiprocessing.current_process().daemon:  # the run tries one step out itself
            return super().step(action)
        subprocess.Popen(["sleep", "600"])
        Path(f"hung{os.getpid()}").touch()
        ctypes.PyDLL(None).sleep(600)


def wait_for_hung(folder, count):
    wait_until(lambda: len(list(folder.glob("hung*"))) == count, 30)
    assert len(working_in(folder)) > 2 * count


@pytest.fixture
def stubborn(tmp_path):
    (script := tmp_path / "stubborn").write_text(STUBBORN)
    script.chmod(0o755)
    return str(script)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_hung_envs_end_with_their_run(tmp_path, monkeypatch, number):
    monkeypatch.setattr("tdrl.envs.batches.processes._SECONDS_TO_CLOSE", 0.5)

    def train():
        with pytest.raises(Interrupted):
            settings = {"subprocess_envs": True, "num_envs": 3, "warmup": 0}
            small_run("sac", "run", env=f"{__name__}:Hanging", **settings)

    with forked(train, tmp_path) as run:
        wait_for_hung(tmp_path, 3)
        os.kill(run.pid, number)
        if number == signal.SIGTERM:
            time.sleep(1.5)
            os.kill(run.pid, number)
        run.join(20)
        assert run.exitcode == (0 if number == signal.SIGTERM else -number)
    assert left_in(tmp_path) == []


@pytest.mark.parametrize("forks", [True, False])
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_a_groups_runs_end_with_it(tmp_path, monkeypatch, stubborn, number, forks):
    runs = {name: {"env": "x", "seed": 0} for name in "ab"}
    group = Group(tmp_path / "group", {}, {"steps": 10}, runs)
    make, become = (lambda given: RunConfig(**given)), lambda _: os.execv(stubborn, [stubborn])
    monkeypatch.setattr(Program, "can_fork", forks)

    def supervise():
        with pytest.raises(Interrupted):
            run_group(group, Program(RunConfig, make, become, Origin(), [stubborn]), jobs=2)

    with forked(supervise, tmp_path) as run:
        wait_for_hung(tmp_path, 2)
        os.kill(run.pid, number)
        if number == signal.SIGTERM:
            time.sleep(1.5)
            assert len(working_in(tmp_path)) == 7  # it waits for their checkpoints
            os.kill(run.pid, number)
        run.join(20)
        assert run.exitcode == (0 if number == signal.SIGTERM else -number)
    assert left_in(tmp_path) == []


@pytest.mark.parametrize("helper", ["compiler", "renderer"])
def test_hung_helpers_end_with_a_killed_run(tmp_path, monkeypatch, stubborn, helper):
    monkeypatch.setenv("CXX", stubborn)
    monkeypatch.setenv("TDRL_CACHE", str(tmp_path))
    monkeypatch.setattr(sys, "executable", stubborn)
    monkeypatch.setattr("tdrl.observers.video.working_backend", lambda: None)
    work = {
        "compiler": lambda: toolchain.build(""),
        "renderer": lambda: Recorder(tmp_path, 0).record(tmp_path / "a.mp4", 1, 1),
    }
    with forked(work[helper], tmp_path):
        wait_for_hung(tmp_path, 1)
    assert left_in(tmp_path) == []


def test_a_rank_ends_when_torchrun_is_killed(tmp_path):
    def rank():
        os.environ.update(WORLD_SIZE="2", TORCHELASTIC_RUN_ID="none")
        small_run("sac", "run", env="tests.toys:Reach", steps=10**9, warmup=10**9)

    def launcher():
        with forked(rank, tmp_path) as child:
            child.join()

    with forked(launcher, tmp_path):
        wait_until((tmp_path / "run" / "metrics.jsonl").exists)
    assert left_in(tmp_path) == []


def test_a_pools_worker_can_fork_as_for_a_video(tmp_path):
    def worker():
        with Family() as family:
            assert family.fork((tmp_path / "forked").touch).wait() == 0
        assert multiprocessing.current_process().daemon

    process = multiprocessing.get_context("fork").Process(target=worker, daemon=True)
    process.start()
    process.join(60)
    assert process.exitcode == 0 and (tmp_path / "forked").exists()


def test_a_fork_neither_keeps_a_family_alive_nor_ends_it(tmp_path, stubborn):
    (elsewhere := tmp_path / "elsewhere").mkdir()
    (own := tmp_path / "own").mkdir()

    def parent():
        family = Family()
        family.start([stubborn])
        with forked(lambda: (family.end(), Path("ended").touch(), time.sleep(600)), elsewhere):
            time.sleep(600)

    with forked(parent, own):
        wait_until((elsewhere / "ended").exists)
        wait_for_hung(own, 1)
    assert left_in(own) == [] and len(left_in(elsewhere, 0)) == 1
