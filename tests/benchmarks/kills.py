"""SIGKILL at random moments: of a buffer's writer 200 times, and of compiled training runs.

uv run python -m tests.benchmarks.kills
"""

import random
import tempfile
import time
from pathlib import Path

from tests.crashing import kill_writers
from tests.helpers import python, start_python
from tests.run.test_resume import assert_identical

# The ring has 1,012 rows, so the first kill of each run lands before it wraps and the second after.
FLAGS = "--capacity 500 --max-episode-steps 50 --action-repeat 1 --steps 3000 --warmup 200"
FLAGS += " --checkpoint-every 300 --log-every 100 --eval-every 1000 --eval-episodes 1 --no-video"
KILL_WINDOWS = (3, 8), (13, 24)  # in rows of metrics.jsonl


def kill_and_resume(root, env, num_envs, chance):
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
    with tempfile.TemporaryDirectory() as folder:
        episodes = kill_writers(Path(folder, "buffer"), kills=200)
        print(f"200 kills over {episodes:,} episodes: every commit was whole", flush=True)
        chance = random.Random(0)
        for env in ("walker-walk", "HalfCheetah-v5"):
            for num_envs in (1, 4):
                kill_and_resume(Path(folder, f"{env}-{num_envs}"), env, num_envs, chance)
                print(f"{env}, {num_envs} envs: identical after two kills", flush=True)
