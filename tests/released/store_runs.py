"""Store the tiny runs that `test_stored_runs.py` opens, and what their code does with them.

git worktree add /tmp/released 271892d
PYTHONPATH=/tmp/released python tests/released/store_runs.py tests/stored/v1/trained
"""

import json
import os
import runpy
import shlex
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np

import tdrl
from tdrl.cli import main

SHARED = "--hidden 8 --learner eager --no-video --eval-episodes 1 --max-episode-steps 20"
SHARED += " --num-envs 2 --batch-size 8 --steps 60"
REPLAY = "--capacity 200 --warmup 30 --env Pendulum-v1"
MODEL = "--model-hidden 8 --models 3 --elites 2 --rollouts 20 --refit-every 30"
MODEL += " --model-batch-size 8 --model-max-updates 10 --updates-per-step 1"
COMMANDS = {
    "sac": f"tdrl train sac {REPLAY}",
    "ppo": "tdrl train ppo --env Pendulum-v1 --steps-per-batch 15 --epochs 2",
    "mbpo": f"tdrl train mbpo {REPLAY} {MODEL}",
    "sac-lag": f"tdrl train sac-lag {REPLAY} --env tests.toys:SpendTwice --cost-limit 1 2",
    "dqn": f"tdrl train dqn {REPLAY} --env CartPole-v1 --recurrent gru --memory-size 4"
    " --sequence-length 4 --burn-in 2",
    "recipe": f"python recipes/sac_dmc.py {REPLAY}",
    "group": f"tdrl train td3 {REPLAY} --seeds 2 --jobs 1",
}
RESUMED_TO = 120


def execute(command: str) -> None:
    sys.orig_argv = words = shlex.split(command)
    if words[0] == "tdrl":
        sys.argv, sys.modules["__main__"].__file__ = words, "tdrl"
        main(words[1:])
    else:
        sys.argv = words[1:]
        runpy.run_path(words[1], run_name="__main__")


def action(run: Path | str) -> object:
    policy = tdrl.load_policy(run)
    return np.asarray(policy.act([0.25] * policy.spaces.observation_size)).tolist()


def figures(run: Path) -> dict[str, float]:
    return {k: v for k, v in tdrl.Result(run).metrics[-1].items() if k != "time"}


def store(out: Path) -> None:
    shutil.copytree(Path(tdrl.__file__).parents[1] / "recipes", "recipes")
    expected = {}
    for name, command in COMMANDS.items():
        execute(f"{command} {SHARED} --run-dir {name}")
        left_out = shutil.ignore_patterns(".*", "*.png", "*.log")
        shutil.copytree(name, out / name, ignore=left_out)
        runs = [config.parent for config in sorted(Path(name).rglob("config.json"))]
        for run in runs:
            config = json.loads((run / "config.json").read_text())
            config["command"][0] = Path(config["command"][0]).name  # not this machine's path
            (out / run / "config.json").write_text(json.dumps(config, indent=2))
            expected[run.as_posix()] = {"action": action(run)}
        execute(f"{command.partition(' --')[0]} --resume {name} --steps {RESUMED_TO}")
        for run in runs:
            expected[run.as_posix()] |= {"resumed_action": action(run), "resumed": figures(run)}
    (out / "expected.json").write_text(json.dumps(expected, indent=1))


if __name__ == "__main__":
    folder = Path(sys.argv[1]).absolute()
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        store(folder)
