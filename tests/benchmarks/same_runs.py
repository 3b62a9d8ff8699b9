"""Check that a change keeps every algorithm's resolved settings and final weights.

python -m tests.benchmarks.same_runs before.json            # on the commit before the change
python -m tests.benchmarks.same_runs after.json before.json # lists what differs

Weights are compared bit for bit, so make both files on one machine.
"""

import contextlib
import hashlib
import io
import json
import os
import sys
import tempfile
from pathlib import Path

import tdrl
from tdrl.algorithms import ALGORITHMS, OnPolicyConfig

ENVS = {
    "endless": {"env": "cartpole-swingup"},
    "large": {"env": "humanoid-walk"},
    "terminating": {"env": "Hopper-v5"},
    "joints": {"env": "HalfCheetah-v5"},
    "large terminating": {"env": "Ant-v5"},
    "discrete": {"env": "CartPole-v1"},
    "many": {"env": "Pendulum-v1", "num_envs": 256},
    "many discrete": {"env": "CartPole-v1", "num_envs": 256},
    "memory": {"env": "Pendulum-v1", "recurrent": "gru"},
    "images": {"env": "tests.own_envs:Guess", "env_kwargs": {"view": "both"}},
    "agents": {"env": "tests.own_envs:Team"},
    "costs": {"env": "tests.toys:CostlyReach"},
    "robot": {"env": "SafetyPointCircle1-v0"},
}
TRAINED_ON = ("endless", "terminating", "discrete", "memory", "images", "agents", "costs")
SHORT = {"steps": 128, "num_envs": 2, "batch_size": 16, "max_episode_steps": 40, "capacity": 1000}
SHORT |= {"learner": "eager", "video": False, "eval_episodes": 1}
MODEL = {"model_hidden": (8,), "model_max_updates": 5, "rollouts": 20, "refit_every": 20}


def presets(kind):
    return [name for name in ("paper", "efficient", "plain") if hasattr(kind, name)] + ["fast"]


def resolved(kind, preset, task, spaces):
    config = kind(preset=preset, **task).resolved(spaces)
    return json.loads(json.dumps(config.as_json()))


def weights(kind, preset, task, folder):
    settings = SHORT | task | {"preset": preset} | (MODEL if kind.algorithm == "mbpo" else {})
    if issubclass(kind, OnPolicyConfig):
        settings |= {"steps_per_batch": 16, "epochs": 2, "record": True}
    elif kind.offline:
        data = tdrl.train("ppo", **SHORT | task, steps_per_batch=32, epochs=1, record=True)
        settings |= {"buffer": data.path, "steps": 8, "steps_per_batch": 4}
    else:
        settings |= {"warmup": 96, "updates_per_step": 0.5, "anneal_steps": 128}
    tensors = tdrl.train(kind, run_dir=folder, **settings).policy().parameters()
    return hashlib.sha256(b"".join(t.detach().numpy().tobytes() for t in tensors)).hexdigest()[:16]


def record():
    found = {}
    for name, task in ENVS.items():
        spaces = tdrl.make_env(task["env"], kwargs=task.get("env_kwargs")).spaces
        for algorithm, kind in ALGORITHMS.items():
            for preset in presets(kind):
                case = found[f"{algorithm} {preset} {name}"] = {}
                with contextlib.suppress(tdrl.TdrlError):  # it does not take this env
                    case |= {} if kind.offline else resolved(kind, preset, task, spaces)
                    if name in TRAINED_ON and (name == "costs") == algorithm.endswith("-lag"):
                        case["weights"] = weights(kind, preset, task, f"{len(found)}")
    return found


def differences(now, before):
    for case in sorted(now.keys() | before.keys()):
        ours, theirs = now.get(case, {}), before.get(case, {})
        for name in sorted(ours.keys() | theirs.keys()):
            if ours.get(name) != theirs.get(name):
                yield f"{case}: {name} was {theirs.get(name)}, and is {ours.get(name)}"


if __name__ == "__main__":
    output, *earlier = (Path(name).absolute() for name in sys.argv[1:])
    with tempfile.TemporaryDirectory() as scratch, contextlib.redirect_stdout(io.StringIO()):
        sys.path.insert(0, str(Path.cwd()))
        os.chdir(scratch)
        cases = record()
    output.write_text(json.dumps(cases, indent=1))
    trained = sum("weights" in case for case in cases.values())
    print(f"{sum(map(bool, cases.values()))} configs, of which {trained} were trained.")
    if changes := [line for f in earlier for line in differences(cases, json.loads(f.read_text()))]:
        sys.exit("\n".join(changes))
