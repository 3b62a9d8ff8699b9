"""Wall time from launch to a return of 900 on walker-walk, beside other libraries' SAC.

    uv run --group bench python -m tests.benchmarks.race [--patience 10 10] [--earlier CHECKOUT]

Each run has one core, action repeat 2, and 10 evaluation episodes every 10,000 frames. All of it is
timed. Two runs go at a time, so each has a like neighbour.
"""

import argparse
import csv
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
PEERS, SEEDS, ANNEAL_FRAMES = {"sb3": "Stable-Baselines3", "sbx": "SBX"}, range(5), 100_000


def report(frames, score):
    print("evaluation", frames, score, flush=True)


def run_tdrl(seed):
    import tdrl.algorithms

    def on_row(row):
        if "eval/return" in row:
            report(row["step"], row["eval/return"])

    settings = {"eval_every": EVERY, "eval_episodes": EPISODES, "action_repeat": REPEAT}
    if hasattr(tdrl.algorithms.SACConfig, "anneal_steps"):  # an earlier checkout may not anneal
        settings["anneal_steps"] = ANNEAL_FRAMES  # as in a run of the default length
    tdrl.train("sac", env=TASK, seed=seed, steps=MOST_FRAMES, callbacks=[on_row], **settings)


def nearest_settings(name):
    """Those of `fast` that the peers have. The target entropy is the middle of our ramp."""
    networks = {"net_arch": {"pi": [128, 128], "qf": [96, 96, 96]}, "n_critics": 1}
    settings = {"learning_rate": 1e-3, "batch_size": 128, "tau": 0.01, "gamma": 0.98}
    settings |= {"learning_starts": 1_000, "train_freq": 20, "gradient_steps": 40}
    settings |= {"ent_coef": "auto_0.1", "target_entropy": -6.75, "policy_kwargs": networks}
    if name == "sbx":
        settings |= {"policy_delay": 4, "policy_kwargs": networks | {"layer_norm": True}}
    return settings


def run_peer(name, seed):
    from stable_baselines3.common.evaluation import evaluate_policy
    from stable_baselines3.common.monitor import Monitor
    from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize
    from suite_env import FlatSuiteTask

    def normalized(seed, **options):
        env = DummyVecEnv([lambda: Monitor(FlatSuiteTask(TASK, seed, REPEAT))])
        return VecNormalize(env, norm_reward=False, **options)

    library = __import__("stable_baselines3" if name == "sb3" else name)
    env, judge = normalized(seed), normalized(seed + 1, training=False)
    model = library.SAC("MlpPolicy", env, seed=seed, device="cpu", **nearest_settings(name))
    for frames in range(EVERY, MOST_FRAMES + 1, EVERY):
        model.learn(EVERY // REPEAT, reset_num_timesteps=False)
        judge.obs_rms = env.obs_rms
        report(frames, evaluate_policy(model, judge, EPISODES)[0])


def timed(name, seed, cores, most_seconds=float("inf"), goal=GOAL, checkout="."):
    """Seconds and frames at the evaluation that ended the run, and the best return until then."""
    core, best = cores.get(), 0
    command = [sys.executable, __file__, "--contender", name, str(seed), str(core)]
    environment = {"OMP_NUM_THREADS": "1", "JAX_PLATFORMS": "cpu"}
    environment["PYTHONPATH"] = Path(checkout).resolve()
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
    parser.add_argument("--earlier", help="a checkout of another commit of tdrl, to race too")
    parser.add_argument("--contender", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.contender:
        name, seed, core = options.contender
        os.sched_setaffinity(0, {int(core)})
        return run_tdrl(int(seed)) if name == "tdrl" else run_peer(name, int(seed))

    cores = queue.Queue()
    for core in sorted(os.sched_getaffinity(0))[:2]:
        cores.put(core)
    checkouts = {"tdrl": "."} | ({"tdrl, earlier": options.earlier} if options.earlier else {})
    for checkout in checkouts.values():
        timed("tdrl", 0, cores, goal=0, checkout=checkout)  # warms the cache
    table = csv.writer(sys.stdout, lineterminator="\n")
    table.writerow(["Library", "Seed", "Seconds", "Frames", "Best return", "tdrl is sooner by"])

    def write(name, seed, result, ratio=""):
        seconds, frames, best = result
        table.writerow([name, seed, f"{seconds:,.0f}", f"{frames:,.0f}", f"{best:.0f}", ratio])
        sys.stdout.flush()

    with ThreadPoolExecutor(2) as pool:
        ours = {
            (name, seed): pool.submit(timed, "tdrl", seed, cores, checkout=checkout)
            for seed in SEEDS
            for name, checkout in checkouts.items()
        }
        for name, seed in sorted(ours):
            write(name, seed, ours[name, seed].result())
        median = statistics.median(ours["tdrl", seed].result()[0] for seed in SEEDS)
        limits = [patience * median for patience in options.patience]
        theirs = pool.map(lambda name, limit: timed(name, 0, cores, limit), PEERS, limits)
        for name, result in zip(PEERS.values(), theirs, strict=True):
            ratio = f"{'more than ' * (result[2] < GOAL)}{result[0] / median:.1f} times"
            write(name, 0, result, ratio)


if __name__ == "__main__":
    main()
