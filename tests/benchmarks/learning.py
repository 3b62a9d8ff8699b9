"""The learning runs behind docs/benchmarks.md.

    uv run python -m tests.benchmarks.learning [NAME ...] [--root runs/benchmarks]

NAME is part of a case's name, such as `td3` or `pendulum`. Finished runs are read, not repeated.
"""

import argparse
import statistics
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tdrl.training.metrics import read_metrics

FAMILY = ("ddpg", "td3", "tqc", "d4pg")
PENDULUM, CHEETAH = "--env Pendulum-v1 --steps", "--env HalfCheetah-v5 --steps 30k"
# In order: {data} is the run of sac-walker with the same seed.
CASES = {
    "sac-cartpole": "sac",
    "sac-walker": "sac --env walker-walk --steps 150k --eval-every 10k",
    "sac-reuse": "sac --buffer {data} --steps 40k --eval-every 10k",
    **{f"{name}-pendulum": f"{name} {PENDULUM} 20k" for name in FAMILY},
    **{
        f"{name}-walker": f"{name} --env walker-walk --steps 200k --eval-every 50k"
        for name in FAMILY
    },
    **{f"{name}-pendulum": f"{name} {PENDULUM} 5k" for name in ("redq", "mbpo")},
    "sac-paper-cheetah": f"sac --preset paper {CHEETAH}",
    **{f"{name}-cheetah": f"{name} {CHEETAH}" for name in ("redq", "mbpo")},
    "mbpo-inverted": "mbpo --env InvertedPendulum-v5 --steps 10k",
    "dqn-cartpole": "dqn",
    **{f"{name}-offline": f"{name} --buffer {{data}}" for name in ("td3bc", "iql")},
}


def evaluations(root, case, seed):
    run_dir = root / f"{case}-{seed}"
    if not (run_dir / "curves.png").exists():
        algorithm, *flags = (
            word.format(data=root / f"sac-walker-{seed}") for word in CASES[case].split()
        )
        flags += ["--seed", str(seed), "--no-video", "--run-dir", run_dir]
        flags = ["--resume", run_dir] if run_dir.exists() else flags
        command = [sys.executable, "-m", "tdrl", "train", algorithm, *flags]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return [row for row in read_metrics(run_dir / "metrics.jsonl") if "eval/return" in row]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=[""])
    parser.add_argument("--root", type=Path, default=Path("runs/benchmarks"))
    parser.add_argument("--jobs", type=int, default=2)
    options = parser.parse_args()
    print("| Case | Final returns | Mean | Minutes |\n|---|---|---|---|")
    for case in (case for case in CASES if any(name in case for name in options.names)):
        seeds = range(1 if "cheetah" in case else 3)
        with ThreadPoolExecutor(options.jobs) as pool:
            runs = list(
                pool.map(lambda seed, case=case: evaluations(options.root, case, seed), seeds)
            )
        finals = [rows[-1]["eval/return"] for rows in runs]
        minutes = statistics.median(rows[-1]["time"] for rows in runs) / 60
        listed = ", ".join(f"{final:.0f}" for final in finals)
        print(f"| {case} | {listed} | {statistics.mean(finals):.0f} | {minutes:.1f} |", flush=True)
        if case in ("sac-walker", "sac-reuse"):
            firsts = [
                next((row["step"] for row in rows if row["eval/return"] >= 900), None)
                for rows in runs
            ]
            print(f"| {case}, frames to 900 | {firsts} | | |")


if __name__ == "__main__":
    main()
