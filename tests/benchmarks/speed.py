"""Steps per second of the whole training loop, beside other libraries on the same settings.

    uv run --group bench python -m tests.benchmarks.speed [sac td3 tqc dqn ppo]

Each contender trains in a process of its own, with one thread on the same core. They take turns,
so that a drift in the machine's speed hits all alike. Start-up and compilation are not timed.
"""

import argparse
import os
import resource
import statistics
import subprocess
import sys
import time

LINE_UPS = {
    "sac": ["tdrl", "sb3", "sbx", "torchrl", "products"],
    "td3": ["tdrl", "sb3"],
    "tqc": ["tdrl", "sb3"],
    "dqn": ["tdrl", "sb3"],
    "ppo": ["tdrl", "sb3"],
    "ppo-fast": ["tdrl", "sb3"],
}
STEPS_PER_TURN = {"sac": 100, "td3": 160, "tqc": 12, "dqn": 2000, "ppo": 2048, "ppo-fast": 2048}
WARMUP = 960  # a whole number of every contender's batches


class Turns:
    """In a contender: called with the step count, it times each turn and waits for the next."""

    def __init__(self, steps, warmup):
        self.steps, self.warmup, self.started = steps, warmup, None

    def __call__(self, step):
        if step <= self.warmup or (step - self.warmup) % self.steps:
            return
        speed = self.steps / (time.perf_counter() - self.started) if self.started else 0
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        print("turn", speed, peak / (2**20 if sys.platform == "darwin" else 2**10), flush=True)
        if not sys.stdin.readline():
            sys.exit()
        self.started = time.perf_counter()


def result_of(child):
    for line in child.stdout:
        if line.startswith("turn"):
            return tuple(map(float, line.split()[1:]))
    sys.exit(f"{child.args[-1]} failed")


def race(algorithm, rounds):
    command = [sys.executable, "-m", __spec__.name, algorithm, "--contender"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    environment = {**os.environ, "OMP_NUM_THREADS": "1", "JAX_PLATFORMS": "cpu"}
    children = {
        n: subprocess.Popen([*command, n], env=environment, **pipes) for n in LINE_UPS[algorithm]
    }
    speeds, peaks = {name: [] for name in children}, {}
    try:
        for child in children.values():
            result_of(child)
        for _ in range(rounds):
            for name, child in children.items():
                print(file=child.stdin, flush=True)
                speed, peaks[name] = result_of(child)
                speeds[name].append(speed)
    finally:
        for child in children.values():
            child.communicate()
    for name, own in speeds.items():
        ratios = sorted(ours / theirs for ours, theirs in zip(speeds["tdrl"], own, strict=True))
        speed = statistics.median(own)
        spread = f"{statistics.median(ratios):.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f})"
        print(f"| {algorithm} | {name} | {speed:.1f} | {spread} | {peaks[name]:.0f} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("algorithms", nargs="*", default=list(LINE_UPS))
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--contender", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.contender:
        if hasattr(os, "sched_setaffinity"):
            os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
        from tests.benchmarks.contenders import CONTENDERS

        algorithm = options.algorithms[0]
        warmup = 2048 if algorithm.startswith("ppo") else WARMUP  # there, the first rollout
        CONTENDERS[options.contender](algorithm, warmup, Turns(STEPS_PER_TURN[algorithm], warmup))
        return
    print("| Algorithm | Library | Steps/s | tdrl's ratio to it | Peak MB |\n|---|---|---|---|---|")
    for algorithm in options.algorithms:
        race(algorithm, options.rounds)


if __name__ == "__main__":
    main()
