"""Logs and reuse: learning from a CSV file, ten million rows, and many short episodes.

    python -m tests.benchmarks.logs learn [--seeds 1 2 3]
    python -m tests.benchmarks.logs size [--rows 10000000] [--formats npz h5 csv]
    python -m tests.benchmarks.logs short

`learn` takes the log of docs/logs.md, trains with no env, and plays the ONNX file on the pendulum.
"""

import argparse
import contextlib
import csv
import io
import re
import tempfile
import threading
import time
from pathlib import Path

import gymnasium
import h5py
import numpy as np
import onnxruntime
import psutil
import torch
from tensordict import TensorDict

from tdrl import EpisodicBuffer, Run, train
from tdrl.algorithms import TD3Config
from tdrl.cli import main as tdrl
from tdrl.pipelines import export_log, import_log
from tests.helpers import ROOT


def learn(options):
    logger = re.search(r"```python\n(.*?)```", (ROOT / "docs/logs.md").read_text(), re.DOTALL)[1]
    exec(logger, names := {})
    with Path("rig.csv").open() as file:
        logged = sum(float(row["reward"]) for row in csv.DictReader(file)) / 100
    print(f"the log's mean return: {logged:.1f}")
    print(f"its controller on the test's starts: {play(lambda x: [names['controller'](*x)]):.1f}")
    columns = {"observations": ["cos", "sin", "speed"], "actions": "torque", "rewards": "reward"}
    import_log(
        "rig.csv", "rig", columns=columns | {"episode": "trial"}, action_low=-2, action_high=2
    )
    for seed in options.seeds:
        with contextlib.redirect_stdout(io.StringIO()):
            run = train(options.algorithm, buffer="rig", steps=options.steps, seed=seed)
            tdrl(["export", str(run.path)])
        policy = onnxruntime.InferenceSession(run.path / "policy.onnx")
        score = play(lambda x, p=policy: p.run(["action"], {"observation": x[None]})[0][0])
        print(f"seed {seed}: {score:.1f}", flush=True)


def play(act):
    """Return the mean return from 200 starts that the log does not have."""
    env, total = gymnasium.make("Pendulum-v1"), 0.0
    for seed in range(1000, 1200):
        seen, _ = env.reset(seed=seed)
        for _ in range(200):
            seen, reward, *_ = env.step(act(seen))
            total += reward
    return total / 200


def size(options):
    generator, rows = np.random.default_rng(0), options.rows
    with h5py.File("source.h5", "w") as file:
        for key, shape in {"observations": (3,), "actions": (1,), "rewards": ()}.items():
            file[key] = generator.standard_normal((rows, *shape), np.float32)
        file["terminals"] = np.arange(rows) % 1000 == 999
    import_log("source.h5", "source")
    for suffix in options.formats:
        with measured(f"{suffix} export"):
            export_log("source", f"out.{suffix}")
        with measured(f"{suffix} import"):
            assert len(import_log(f"out.{suffix}", suffix)) == rows


def private():
    """Return the process's memory, without the cached pages of mapped files."""
    memory = psutil.Process().memory_info()
    return memory.rss - memory.shared


AT_START = private()


@contextlib.contextmanager
def measured(name):
    """Print the CPU time, and how far `private` memory has risen over that after the imports."""

    def watch():
        while not done.wait(0.02):
            seen.append(private())

    seen, done, start = [private()], threading.Event(), time.process_time()
    threading.Thread(target=watch, daemon=True).start()
    yield
    done.set()
    rise = (max(seen) - AT_START) / 1e6
    print(f"{name}: {time.process_time() - start:.2f} s, {rise:.0f} MB more", flush=True)


def short(_):
    count = 20_000
    after = {"observation": torch.randn(count, 3), "reward": torch.randn(count, 1)}
    after["terminated"] = torch.ones(count, 1, dtype=torch.bool)
    before = {"observation": torch.randn(count, 3), "action": torch.randn(count, 1)}
    steps = TensorDict(before | {"next": after}, [count])
    with measured("writing, one extend"), EpisodicBuffer("one", env="Pendulum-v1") as buffer:
        buffer.extend(steps)
    with measured("writing, 200 envs"), EpisodicBuffer("many", env="Pendulum-v1") as buffer:
        buffer.extend(steps.reshape(200, 100))
    with Run(TD3Config(buffer="one")) as run:
        policy = run.config.build(run.spaces).explorer.policy
        with measured("reusing: the copy, and the observations' statistics"):
            for block in run.open_buffer(None, "one").episodes().blocks():
                policy.observe(block)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("job", choices=("learn", "size", "short"))
    parser.add_argument("--algorithm", default="iql")
    parser.add_argument("--steps", type=int, default=10_000)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--rows", type=int, default=10_000_000)
    parser.add_argument("--formats", nargs="+", default=["npz", "h5", "csv"])
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        globals()[arguments.job](arguments)
