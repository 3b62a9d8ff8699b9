import hashlib
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch
from tensordict import TensorDict

from tdrl.algorithms import ALGORITHMS, OnPolicyConfig
from tdrl.algorithms.inheritance import read_task
from tdrl.config.resolving import resolve
from tdrl.pipelines import train
from tdrl.training.checkpoint import read_checkpoint

ROOT = Path(__file__).parent.parent
SMALL = {
    "hidden": (32, 32),
    "batch_size": 32,
    "learner": "traced",
    "video": False,
    "eval_episodes": 2,
    "capacity": 10_000,
}
SMALL_MODEL = {
    "model_hidden": (32, 32),
    "model_batch_size": 32,
    "model_max_updates": 100,
    "models": 3,
    "elites": 2,
    "rollouts": 500,
    "refit_every": 100,
}


def small_config(algorithm, **settings):
    model = SMALL_MODEL if algorithm == "mbpo" else {}
    settings = {**SMALL, **model, **settings}
    if issubclass(ALGORITHMS[algorithm], OnPolicyConfig):  # these would be refused as idle
        settings.pop("warmup", None)
        settings["capacity"] = settings["capacity"] if settings.get("record") else None
    return ALGORITHMS[algorithm](**settings)


def inherited(config):
    """The config with what it takes from earlier runs and data, before any env is built."""
    return resolve(*read_task(config))


def small_run(algorithm, run_dir, **settings):
    return train(small_config(algorithm, run_dir=run_dir, **settings)).path


def resume(algorithm, run_dir, **changes):
    return train(ALGORITHMS[algorithm].from_run(run_dir, **changes)).path


def small_flags(**settings):
    flags = []
    for name, value in {**SMALL, **settings}.items():
        values = value if isinstance(value, tuple) else (value,)
        flags += [f"--no-{name}"] if value is False else [f"--{name}", *map(str, values)]
    return flags


def start_python(*arguments, cwd=ROOT, **environment):
    return subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        cwd=cwd,
        env={**os.environ, **environment},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def python(*arguments, **options):
    """Run to a successful end, and return stdout and stderr."""
    child = start_python(*arguments, **options)
    out, err = child.communicate(timeout=600)
    assert child.returncode == 0, err
    return out, err


def metrics(run_dir):
    """The rows, without their wall time."""
    lines = (Path(run_dir) / "metrics.jsonl").read_text().splitlines()
    return [{k: v for k, v in json.loads(line).items() if k != "time"} for line in lines]


def training_state(run_dir):
    """All that a checkpoint holds, flat and comparable, except clocks and commit counts."""

    def leaves(node, path):
        if isinstance(node, dict | TensorDict | list | tuple):
            for key, value in node.items() if hasattr(node, "items") else enumerate(node):
                yield from leaves(value, (*path, key))
        elif path[0] != "metrics" and path[-1] != "commit":
            is_array = isinstance(node, torch.Tensor | np.ndarray)
            yield path, np.asarray(node).tobytes() if is_array else node

    return dict(leaves(read_checkpoint(Path(run_dir) / "checkpoints" / "latest.safetensors"), ()))


def differences(first_run, second_run):
    first, second = training_state(first_run), training_state(second_run)
    return [key for key in first.keys() | second.keys() if first.get(key) != second.get(key)]


def fingerprint(folder):
    files = [file for file in Path(folder).rglob("*") if file.is_file() and "lock" not in file.name]
    return {file: hashlib.sha256(file.read_bytes()).hexdigest() for file in files}


def episode(number, length, ending="truncated", start=0, rewards=None):
    """Steps `start` to `length` of an episode that observes (number, step)."""
    t = torch.arange(start, length + 1, dtype=torch.float32)
    observations = torch.stack([torch.full_like(t, number), t], -1)
    last = (t[1:] == length)[:, None]
    after = {
        "observation": observations[1:],
        "reward": (t[1:] if rewards is None else torch.tensor(rewards).float())[:, None],
        "terminated": last & (ending in ("terminated", "both")),
        "truncated": last & (ending in ("truncated", "both")),
        "done": last & (ending != "open"),
    }
    step = {"observation": observations[:-1], "action": number - t[:-1, None] / 4, "next": after}
    return TensorDict(step, [length - start])


def same(first, second):
    """Whether `second` has all of `first`'s entries."""
    return all(torch.equal(value, second[key]) for key, value in first.items(True, True))
