"""The CPU time of every algorithm, preset and command, on a small and a large input.

    python -m tests.benchmarks.commands [PATTERN ...] [--list] [--keep FOLDER] [--profile]

A pattern such as 'train/*/fast/small' or 'cli/*' chooses cases. Training is timed in its steady
state, and a command from launch to exit. A case that compiles is slow to start the first time.
MBPO refits its model only every 250 steps, so give it `--seconds 10`.
"""

import argparse
import contextlib
import cProfile
import fnmatch
import io
import itertools
import logging
import os
import pstats
import shutil
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import torch

import tdrl
from tdrl.algorithms import ALGORITHMS, OffPolicyConfig
from tdrl.buffers import merge_buffers
from tdrl.cli import main as command
from tdrl.config.presets import presets_of
from tdrl.datasets.minari import export_minari, import_minari
from tdrl.pipelines import export_log, import_log
from tdrl.results import evaluate_run, export_policy
from tests.helpers import ROOT

SIZES = ("small", "large")
ENVS = {"small": "Pendulum-v1", "large": "Humanoid-v5"}
DISCRETE = {"small": "CartPole-v1", "large": "Taxi"}
WITH_COSTS = {"small": "SafetySwimmerVelocity-v1", "large": "SafetyPointGoal1-v0"}
LOGS = {"small": (10_000, 3, 1), "large": (300_000, 17, 6)}  # rows, observations, actions
RUNS = {"small": 2, "large": 200}
VARIANTS = {
    "sac/prioritized": {"priority_alpha": 0.6},
    "dqn/prioritized": {"priority_alpha": 0.6},
    "sac/n-step": {"n_step": 3},
}
QUIET = {"video": False, "eval_episodes": 0}
PROFILE = cProfile.Profile()


class Stopwatch(tdrl.Observer):
    """Times a run from its third turn with updates, and then stops it."""

    def __init__(self, options):
        self.options, self.launched, self.marks = options, time.process_time(), []

    def on_step(self, run):
        if updates := run.agent.learner.updates:
            if not self.marks or updates > self.marks[-1][2]:
                self.marks.append((time.process_time(), run.step, updates))
            if len(self.marks) == 3 and self.options.profile:
                PROFILE.enable()
            if len(self.marks) > 3 and self.marks[-1][0] > self.marks[2][0] + self.options.seconds:
                PROFILE.disable()
                run.stop()

    def __str__(self):
        seconds, steps, updates = np.subtract(self.marks[-1], self.marks[2])
        first = self.marks[0][0] - self.launched
        return (
            f"{steps / seconds:9,.0f} steps/s {updates / seconds:9,.0f} updates/s "
            f"{first:6.1f} s to the first"
        )


def training(algorithm, size, options, **settings):
    kind = ALGORITHMS[algorithm]
    envs = WITH_COSTS if algorithm.endswith("-lag") else DISCRETE if algorithm == "dqn" else ENVS
    settings |= {"buffer": buffer(size)} if kind.offline else {"env": envs[size]}
    if issubclass(kind, OffPolicyConfig) and not kind.offline:
        settings["warmup"] = 1000
    with tempfile.TemporaryDirectory(dir=".") as folder:
        watch = Stopwatch(options)
        tdrl.train(kind, run_dir=folder, observers=[watch], steps=10**6, **QUIET | settings)
    return str(watch)


def kept(make):
    """Make an input only if an earlier case has not left it in the folder, and return its path."""

    def path_of(*words):
        if not (path := Path(f"{make.__name__}_{'.'.join(words)}")).exists():
            make(path, *words)
        return path

    return path_of


@kept
def log(path, size, suffix):
    if suffix != "npz":
        return export_log(buffer(size), path)
    (rows, observed, acted), draw = LOGS[size], np.random.default_rng(0).standard_normal
    shapes = {"observations": (rows, observed), "actions": (rows, acted), "rewards": rows}
    arrays = {key: draw(shape, np.float32) for key, shape in shapes.items()}
    np.savez(path, **arrays, terminals=np.arange(rows) % 1000 == 999)


@kept
def buffer(path, size):
    import_log(log(size, "npz"), path)


@kept
def run(path, size):
    settings = {"steps": 200, "warmup": 200, "log_every": 10, "eval_episodes": 1}
    tdrl.train("sac", env=ENVS[size], run_dir=path, **QUIET | settings)


@kept
def runs(path, size):
    for seed in range(RUNS[size]):
        copy = shutil.copytree(run("small"), path / str(seed), ignore=lambda *_: ["buffer"])
        config = copy / "config.json"
        config.write_text(config.read_text().replace('"seed": 0', f'"seed": {seed}'))


def fresh(suffix=""):
    return Path(tempfile.mkdtemp(dir="out")) / f"new{suffix}"


def to_minari(path):
    os.environ["MINARI_DATASETS_PATH"] = str(fresh().absolute())
    return export_minari(path, "steps-v0")


def cpu_seconds():
    children = os.times()
    return time.process_time() + children.children_user + children.children_system


def timed(prepare, options):
    """Time the call that `prepare` returns, and repeat a quick one."""
    call, start = prepare(), cpu_seconds()
    with PROFILE if options.profile else contextlib.nullcontext():
        for calls in itertools.count(1):
            call()
            if (seconds := cpu_seconds() - start) > options.seconds / 4:
                return f"{seconds / calls * 1e3:12,.3f} ms"


def launched(words):
    program = [sys.executable, "-m", "tdrl", *map(str, words)]
    environment = os.environ | {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"}
    subprocess.run(program, env=environment, check=True, capture_output=True)


def command_lines(size):
    """Return, by name, functions that give a command's words."""
    short = ("--env", ENVS[size], "--steps", 2000, "--warmup", 1000)
    lines = {
        "train": lambda: ["train", "sac", *short, "--run-dir", fresh()],
        "check": lambda: ["check", ENVS[size]],
        "eval": lambda: ["eval", run(size)],
        "export": lambda: ["export", run(size), "-o", fresh(".onnx")],
        "export-c": lambda: ["export", run(size), "-o", fresh(".c")],
        "export-torch": lambda: ["export", run(size), "-o", fresh(".pt2")],
        "report": lambda: ["report", runs(size), "-o", fresh(".html")],
        "plot": lambda: ["plot", runs(size), "-o", fresh(".png")],
        "buffer-info": lambda: ["buffer", "info", buffer(size)],
        "buffer-plot": lambda: ["buffer", "plot", buffer(size), "-o", fresh(".png")],
        "buffer-import": lambda: ["buffer", "import", log(size, "csv"), fresh()],
        "buffer-export": lambda: ["buffer", "export", buffer(size), fresh(".csv")],
    }
    if size == "small":
        lines |= {"help": lambda: ["--help"], "train-help": lambda: ["train", "sac", "--help"]}
    return lines


def given(function, *inputs):
    """Return a function that makes the inputs, and returns the call of `function` with them."""
    return lambda: partial(function, *(make() for make in inputs))


def python_calls(size):
    """Return, by name, functions that make the inputs and return the call."""
    own_run, own_buffer = partial(run, size), partial(buffer, size)

    def policy():
        return tdrl.load_policy(own_run())

    def observation():
        return np.zeros(policy().spaces.observation_size, np.float32)

    def in_process(name):
        words = command_lines(size)[name]
        return given(lambda _: command([*map(str, words())]), words)

    calls = {
        "load_policy": given(tdrl.load_policy, own_run),
        "act": given(lambda policy, seen: policy.act(seen), policy, observation),
        "evaluate_run": given(lambda path: evaluate_run(tdrl.Result(path)), own_run),
        "export_policy": given(lambda policy: export_policy(policy, fresh(".onnx")), policy),
        "merge_buffers": given(lambda path: merge_buffers([path], fresh()), own_buffer),
    }
    calls["export_minari"] = given(to_minari, own_buffer)
    dataset = given(to_minari, own_buffer)
    calls["import_minari"] = given(lambda path: import_minari(path, fresh()), lambda: dataset()())
    for kind in ("npz", "h5", "csv"):
        file = partial(log, size, kind)
        calls[f"import_log-{kind}"] = given(lambda path: import_log(path, fresh()), file)
        export = partial(lambda suffix, path: export_log(path, fresh(suffix)), f".{kind}")
        calls[f"export_log-{kind}"] = given(export, own_buffer)
    return calls | {n: in_process(n) for n in ("check", "report", "buffer-info", "buffer-plot")}


def cases():
    """Yield each case's name, with a function of the options that returns its figures."""
    for size in SIZES:
        for name, kind in ALGORITHMS.items():
            for preset in presets_of(kind):
                yield f"train/{name}/{preset}/{size}", partial(training, name, size, preset=preset)
        for name, settings in VARIANTS.items():
            yield f"train/{name}/{size}", partial(training, name.split("/")[0], size, **settings)
        for name, words in command_lines(size).items():
            launch = given(lambda _, words=words: launched(words()), words)
            yield f"cli/{name}/{size}", partial(timed, launch)
        for name, prepare in python_calls(size).items():
            yield f"python/{name}/{size}", partial(timed, prepare)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("patterns", nargs="*", default=["*"])
    parser.add_argument("--list", action="store_true", help="name the cases, and run none")
    parser.add_argument("--seconds", type=float, default=1, help="of training, in each case")
    parser.add_argument("--keep", help="a folder that keeps the inputs for the next time")
    parser.add_argument("--profile", action="store_true", help="say where each case's time goes")
    options = parser.parse_args()
    torch.set_num_threads(1)
    logging.disable(logging.INFO)
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(options.keep or scratch):
        for name, measure in sorted(cases()):
            if not any(fnmatch.fnmatch(name, pattern) for pattern in options.patterns):
                continue
            Path("out").mkdir(exist_ok=True)
            with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(sys.stdout):
                figures = "" if options.list else measure(options)
            shutil.rmtree("out")
            print(f"{name:36}{figures}", flush=True)
            if PROFILE.getstats():
                pstats.Stats(PROFILE).sort_stats("cumulative").print_stats("tdrl/", 20)
                PROFILE.clear()


if __name__ == "__main__":
    main()
