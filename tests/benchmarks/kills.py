"""SIGKILL at random moments: of a buffer's writer, of small whole runs, and of simulators' runs.

uv run python -m tests.benchmarks.kills writers runs simulators
"""

import argparse
import itertools
import random
import tempfile
import time
from collections import Counter
from pathlib import Path

from tests.crashing import kill_writers
from tests.helpers import python, start_python
from tests.killing import PHASES, TINY, Trial
from tests.training.test_resume import assert_identical

# The ring has 1,012 rows, so the first kill of each run lands before it wraps and the second after.
FLAGS = "--capacity 500 --max-episode-steps 50 --action-repeat 1 --steps 3000 --warmup 200"
FLAGS += " --checkpoint-every 300 --log-every 100 --eval-every 1000 --eval-episodes 1 --no-video"
KILL_WINDOWS = (3, 8), (13, 24)  # in rows of metrics.jsonl
COMMANDS = (
    "sac --warmup 40 --capacity 100",
    "td3 --warmup 40 --subprocess-envs --learner eager",
    "ppo --steps-per-batch 10 --record --learner eager",
)


def writers(root, kills):
    episodes = kill_writers(root / "buffer", kills=kills)
    print(f"{kills} kills over {episodes:,} episodes: every commit was whole", flush=True)


def runs(root, kills):
    trials = [Trial(root / flags.split()[0], f"{flags} {TINY}") for flags in COMMANDS]
    chance, hits = random.Random(0), Counter()
    for phase, trial in itertools.cycle(itertools.product(PHASES, trials)):
        if hit := trial.kill_and_resume(phase, chance):  # or else it ended before the signal came
            hits[hit] += 1
            print(f"{hits.total()} runs resumed exactly, with no process left: {hits}", flush=True)
        if hits.total() == kills:
            return


def simulators(root, _):
    chance = random.Random(0)
    for env, num_envs in itertools.product(("walker-walk", "HalfCheetah-v5"), (1, 4)):
        kill_twice(root / f"{env}-{num_envs}", env, num_envs, chance)
        print(f"{env}, {num_envs} envs: identical after two kills", flush=True)


def kill_twice(root, env, num_envs, chance):
    train = ["-m", "tdrl", "train", "sac"]
    flags = [*FLAGS.split(), "--env", env, "--num-envs", num_envs, "--run-dir"]
    python(*train, *flags, root / "whole")
    arguments, log = [*flags, root / "killed"], root / "killed" / "metrics.jsonl"
    for window in KILL_WINDOWS:
        child, rows = start_python(*train, *arguments), chance.randrange(*window)
        while child.poll() is None and not (log.exists() and log.read_text().count("\n") >= rows):
            time.sleep(0.01)
        time.sleep(chance.uniform(0, 0.2))
        child.kill()
        child.communicate()
        assert child.returncode == -9
        arguments = ["--resume", root / "killed"]
    python(*train, *arguments)
    assert_identical(root / "killed", root / "whole")


if __name__ == "__main__":
    cases = {case.__name__: case for case in (writers, runs, simulators)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(cases), help=", ".join(cases))
    parser.add_argument("--kills", type=int, default=200)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        for name in options.names:
            cases[name](Path(folder), options.kills)
