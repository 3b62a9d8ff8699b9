"""Wall time from launch to a return of 900 on walker-walk, beside other libraries' default SAC.

    uv run --group bench python -m tests.benchmarks.race [--patience 20 15]

Each run has one core, action repeat 2, and 10 evaluation episodes every 10,000 frames. All of it is
timed. Two runs go at a time, so each has a like neighbour.
"""

import argparse
import os
import queue
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

TASK, GOAL, REPEAT, EVERY, EPISODES, MOST_FRAMES = "walker-walk", 900, 2, 10_000, 10, 1_000_000
PEERS = ("sb3", "sbx")


def report(frames, score):
    print("evaluation", frames, score, flush=True)


def run_tdrl(seed):
    import tdrl

    def on_row(row):
        if "eval/return" in row:
            report(row["step"], row["eval/return"])

    settings = {"eval_every": EVERY, "eval_episodes": EPISODES, "action_repeat": REPEAT}
    settings |= {"preset": "plain", "steps": MOST_FRAMES}
    tdrl.train("sac", env=TASK, seed=seed, callbacks=[on_row], **settings)


def run_peer(name, seed):
    from stable_baselines3.common.evaluation import evaluate_policy
    from stable_baselines3.common.monitor import Monitor

    from tests.benchmarks.suite_env import FlatSuiteTask

    library = __import__("stable_baselines3" if name == "sb3" else name)
    model = library.SAC("MlpPolicy", FlatSuiteTask(TASK, seed, REPEAT), seed=seed, device="cpu")
    judge = Monitor(FlatSuiteTask(TASK, seed + 1, REPEAT))
    for frames in range(EVERY, MOST_FRAMES + 1, EVERY):
        model.learn(EVERY // REPEAT, reset_num_timesteps=False)
        report(frames, evaluate_policy(model, judge, EPISODES)[0])


def timed(name, seed, cores, most_seconds=float("inf"), goal=GOAL):
    """Seconds and frames at the evaluation that ended the run, and the best return until then."""
    core, best = cores.get(), 0
    command = [sys.executable, "-m", __spec__.name, "--contender", name, str(seed), str(core)]
    environment = {"OMP_NUM_THREADS": "1", "JAX_PLATFORMS": "cpu", "PYTHONPATH": Path.cwd()}
    started = time.perf_counter()
    with (
        tempfile.TemporaryDirectory() as folder,
        subprocess.Popen(
            command, env=os.environ | environment, cwd=folder, stdout=subprocess.PIPE, text=True
        ) as child,
    ):
        for line in child.stdout:
            if line.startswith("evaluation"):
                seconds, (frames, score) = (
                    time.perf_counter() - started,
                    map(float, line.split()[1:]),
                )
                best = max(best, score)
                print(
                    f"{name} {seed}: {score:.0f} at {frames:.0f}, {seconds:.0f} s", file=sys.stderr
                )
                if best >= goal or seconds > most_seconds:
                    break
        child.kill()
    cores.put(core)
    if child.returncode > 0:
        sys.exit(f"{name} failed")
    return seconds, frames, best


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--patience",
        type=float,
        nargs=2,
        default=[float("inf")] * 2,
        help="give up on SB3 and on SBX after this many times tdrl's median",
    )
    parser.add_argument("--contender", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.contender:
        name, seed, core = options.contender
        os.sched_setaffinity(0, {int(core)})
        return run_tdrl(int(seed)) if name == "tdrl" else run_peer(name, int(seed))

    cores = queue.Queue()
    for core in sorted(os.sched_getaffinity(0))[:2]:
        cores.put(core)
    timed("tdrl", 0, cores, goal=0)  # warms the cache
    print("| Library | Seed | Seconds | Frames | Return | tdrl is sooner by |\n" + "|---" * 6 + "|")
    with ThreadPoolExecutor(2) as pool:
        ours = list(pool.map(lambda seed: timed("tdrl", seed, cores), range(5)))
        median = statistics.median(seconds for seconds, _, _ in ours)
        for seed, (seconds, frames, best) in enumerate(ours):
            print(f"| tdrl | {seed} | {seconds:.0f} | {frames:,.0f} | {best:.0f} | |", flush=True)
        limits = [patience * median for patience in options.patience]
        theirs = pool.map(lambda name, limit: timed(name, 0, cores, limit), PEERS, limits)
        for name, (seconds, frames, best) in zip(PEERS, theirs, strict=True):
            ratio = f"{'more than ' * (best < GOAL)}{seconds / median:.1f} times"
            print(f"| {name} | 0 | {seconds:.0f} | {frames:,.0f} | {best:.0f} | {ratio} |")


if __name__ == "__main__":
    main()
