"""Store the tiny runs that `test_stored_runs.py` opens, and what their code does with them.

Version 1 is from commit 271892d, and version 2 from 2b27602:

git worktree add ../released 2b27602
PYTHONPATH=$(realpath ../released) python tests/released/store_runs.py v2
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

STORED = Path(__file__).absolute().parents[1] / "stored"
HERE = "<folder>"  # stands in the stored files for the folder in which the runs were made
SHARED = "--hidden 8 --no-video --eval-episodes 1 --max-episode-steps 20"
SHARED += " --num-envs 2 --batch-size 8 --steps 60"
BUFFER = "--capacity 200 --warmup 30"
REPLAY = f"{BUFFER} --env Pendulum-v1"
MODEL = "--model-hidden 8 --models 3 --elites 2 --rollouts 20 --refit-every 30"
MODEL += " --model-batch-size 8 --model-max-updates 10 --updates-per-step 1"
V1 = {
    "sac": f"tdrl train sac {REPLAY}",
    "ppo": "tdrl train ppo --env Pendulum-v1 --steps-per-batch 15 --epochs 2",
    "mbpo": f"tdrl train mbpo {REPLAY} {MODEL}",
    "sac-lag": f"tdrl train sac-lag {BUFFER} --env tests.toys:SpendTwice --cost-limit 1 2",
    "dqn": f"tdrl train dqn {BUFFER} --env CartPole-v1 --recurrent gru --memory-size 4"
    " --sequence-length 4 --burn-in 2",
    "recipe": f"python recipes/sac_dmc.py {REPLAY}",
    "group": f"tdrl train td3 {REPLAY} --seeds 2 --jobs 1",
}
V2 = V1 | {
    "d4pg": f"tdrl train d4pg {REPLAY} --atoms 5 --learner traced",
    "her": f"tdrl train sac {BUFFER} --env tests.goal_envs:Ledge --her",
    "init": f"tdrl train sac {REPLAY} --init sac",
    "buffer": f"tdrl train sac {REPLAY} --buffer sac",
    "buffer-share": f"tdrl train td3 {REPLAY} --buffer sac --buffer-share 0.5",
    "offline": "tdrl train iql --buffer sac",
    "own-config": f"tdrl train guide/myopic.py:MyopicConfig {REPLAY} --preset hasty --horizon 10",
    "own-actor": f"python guide/own_actor.py {REPLAY}",
    "own-loss": f"python recipes/custom_algorithm.py {REPLAY} --critic-hidden 8",
    "torchrl": f"python recipes/custom_torchrl_parts.py {REPLAY}",
}
COMMANDS = {"v1": V1, "v2": V2}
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
    observation = [0.25] * policy.spaces.observation_size
    if Path(run).name == "her":
        observation = dict.fromkeys(["observation", "achieved_goal", "desired_goal"], (0.25,))
    return np.asarray(policy.act(observation)).tolist()


def figures(run: Path) -> dict[str, float]:
    return {k: v for k, v in tdrl.Result(run).metrics[-1].items() if k != "time"}


def replace_in_json(folder: Path, old: str, new: str) -> None:
    for file in folder.rglob("*.json"):
        file.write_text(file.read_text().replace(old, new))


def runs_of(name: str) -> list[Path]:
    return [config.parent for config in sorted(Path(name).rglob("config.json"))]


def store(commands: dict[str, str], out: Path) -> None:
    shutil.copytree(Path(tdrl.__file__).parents[1] / "recipes", "recipes")
    shutil.copytree(STORED / "v2" / "guide", "guide")
    expected = {}
    for name, command in commands.items():
        program, _, flags = command.partition(" --")
        execute(f"{program} {SHARED} --learner eager --{flags} --run-dir {name}")
        shutil.copytree(name, out / name, ignore=shutil.ignore_patterns(".*", "*.png", "*.log"))
        expected |= {run.as_posix(): {"action": action(run)} for run in runs_of(name)}
    replace_in_json(out, str(Path.cwd()), HERE)
    replace_in_json(out, sys.executable, "python")
    for name, command in reversed(commands.items()):  # a run before the one whose data it reads
        execute(f"{command.partition(' --')[0]} --resume {name} --steps {RESUMED_TO}")
        for run in runs_of(name):
            expected[run.as_posix()] |= {"resumed_action": action(run), "resumed": figures(run)}
    (out / "expected.json").write_text(json.dumps(expected, indent=1))


if __name__ == "__main__":
    version = sys.argv[1]
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        store(COMMANDS[version], STORED / version / "trained")
