"""Killing whole runs in a chosen phase, and resuming them. Shared by a test and a benchmark.

Each run is a fork of this process, which has imported torch already.
"""

import functools
import importlib
import multiprocessing
import os
import sys
import time
from collections import defaultdict
from contextlib import contextmanager, suppress
from pathlib import Path

import gymnasium
import numpy as np

from tdrl import EpisodicBuffer, load_policy
from tdrl.cli import main
from tdrl.envs.simulators.mujoco_setup import working_backend
from tdrl.observers.evaluation import Evaluator
from tdrl.observers.video import Recorder
from tdrl.tracing import toolchain
from tdrl.training import Run
from tests import toys
from tests.helpers import differences, metrics, same
from tests.leftovers import forked, left_in

PHASES = ("start-up", "training", "saving", "evaluation", "video", "shutdown")
TINY = "--env Drawn-v0 --hidden 16 16 --batch-size 16 --num-envs 2 --steps 240 --log-every 40"
TINY += " --checkpoint-every 60 --eval-every 80 --eval-episodes 2 --video-every 120"


class Drawn(toys.Reach):
    metadata = {"render_modes": ["rgb_array"]}  # noqa: RUF012

    def __init__(self, render_mode=None):
        super().__init__()
        self.render_mode = render_mode

    def render(self):
        return np.zeros((16, 16, 3), np.uint8)


class Trial:
    """One command, first run to its end in `root`/whole, which also times its phases."""

    def __init__(self, root, flags):
        self._root, self._flags, self.kills = root, flags.split(), 0
        for name in ("torch._dynamo", "matplotlib.figure", "tdrl.observers.renderer"):
            importlib.import_module(name)  # or each fork would
        working_backend()
        self._whole = root / "whole"
        self._whole.mkdir(parents=True)
        with self._running(self._whole) as (child, events):
            seen = list(events)
            child.join()
        assert child.exitcode == 0, (self._whole / "output").read_text()
        self.spans = defaultdict(list)
        for index, (phase, start) in enumerate(seen):
            end = seen[index + 1][1] if index + 1 < len(seen) else time.monotonic()
            self.spans[phase].append((index, end - start))

    def kill_and_resume(self, phase, chance):
        """SIGKILL a run at a random moment of `phase`, and return the phase that it was in."""
        self.kills += 1
        (folder := self._root / str(self.kills)).mkdir()
        spans = self.spans[phase]
        ((wanted, seconds),) = chance.choices(spans, [seconds for _, seconds in spans])
        delay = chance.uniform(0, seconds)
        with self._running(folder) as (child, events):
            for index, (reached, start) in enumerate(events):
                if index == wanted:
                    time.sleep(max(start + delay - time.monotonic(), 0))
                    child.kill()
                hit = reached
            child.join()
        assert left_in(folder) == []
        with self._running(folder) as (resumed, events):
            list(events)
            resumed.join()
        assert resumed.exitcode == 0, (folder / "output").read_text()
        assert left_in(folder, 0.5) == []
        assert_same_run(folder / "run", self._whole / "run")
        return hit if child.exitcode else None

    @contextmanager
    def _running(self, folder):
        # A run that was killed before it wrote its config is started again by the same command.
        begun = (folder / "run" / "config.json").exists()
        arguments = ["--resume", "run"] if begun else [*self._flags, "--run-dir", "run"]
        ours, theirs = multiprocessing.Pipe(duplex=False)

        def events():
            with suppress(EOFError), ours:
                while True:
                    phase, start = ours.recv_bytes().decode().split()
                    yield phase, float(start)

        with forked(functools.partial(_train, arguments, theirs), folder) as child:
            theirs.close()
            yield child, events()


def assert_same_run(resumed, whole):
    assert differences(resumed, whole) == [] and metrics(resumed) == metrics(whole)
    assert same(EpisodicBuffer.open(whole)[:], EpisodicBuffer.open(resumed)[:])
    for name in ("policy", "best"):
        ours, theirs = (load_policy(run / f"{name}.safetensors") for run in (resumed, whole))
        assert all(value.equal(ours.state_dict()[k]) for k, value in theirs.state_dict().items())
    videos = [{v.name: v.read_bytes() for v in run.glob("videos/*")} for run in (resumed, whole)]
    assert videos[0].keys() == videos[1].keys() and videos[0] == videos[1]


def _train(arguments, pipe):
    """Runs the command, and announces each phase that it enters or returns to."""
    phases = ["start-up"]

    def announce():
        pipe.send_bytes(f"{phases[-1]} {time.monotonic()}".encode())

    def announcing(function, inside, afterwards):
        def call(*given, **named):
            phases.append(inside)
            announce()
            try:
                return function(*given, **named)
            finally:
                phases.pop()
                phases[-1] = afterwards or phases[-1]
                announce()

        return call

    os.register_at_fork(after_in_child=pipe.close)
    gymnasium.register("Drawn-v0", Drawn)
    sys.stdout = sys.stderr = Path("output").open("a", buffering=1)  # noqa: SIM115
    for owner, name, inside, afterwards in [
        (Run, "begin", "start-up", "training"),
        (Run, "_write_checkpoint", "saving", None),
        (Evaluator, "record", "evaluation", None),
        (Recorder, "record", "video", None),
        (toolchain, "_compile", "compiling", None),
        (Run, "finish", "shutdown", "shutdown"),
    ]:
        setattr(owner, name, announcing(getattr(owner, name), inside, afterwards))
    announce()
    main(["train", *arguments])
