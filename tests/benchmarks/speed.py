"""Steps per second of the whole training loop, beside other libraries on the same settings.

    uv run --group bench python -m tests.benchmarks.speed [sac sac-small cores rows ...]

Each contender trains in a process of its own, with one thread on the same core. They take turns,
so that a drift in the machine's speed hits all alike. Start-up and compilation are not timed.
`cores` and `rows` compare tdrl's `plain` SAC with itself: on more cores, and with more data.
`cores-tqc` and `cores-redq` do the first for those algorithms. With `--checkout FOLDER`, a case's
contenders of tdrl race against their like from another checkout.
"""

import argparse
import os
import statistics
import subprocess
import sys
import time

import psutil

LINE_UPS = {
    "sac": ["tdrl", "sb3", "sbx", "torchrl", "products"],
    "sac-small": ["tdrl", "sb3"],
    "cores": ["two-cores", "one-core"],
    "cores-tqc": ["two-cores", "one-core"],
    "cores-redq": ["two-cores", "one-core"],
    "rows": ["1M", "100k"],
    "td3": ["tdrl", "sb3"],
    "tqc": ["tdrl", "sb3"],
    "dqn": ["tdrl", "sb3"],
    "ppo": ["tdrl", "sb3"],
    "ppo-fast": ["tdrl", "sb3"],
}
STEPS_PER_TURN = {"sac": 100, "td3": 160, "tqc": 12, "dqn": 2000, "ppo": 2048, "ppo-fast": 2048}
STEPS_PER_TURN |= {"sac-small": 300, "cores": 2000, "rows": 2000}
STEPS_PER_TURN |= {"cores-tqc": 400, "cores-redq": 200}
WARMUP = 960  # a whole number of every contender's batches


class Turns:
    """In a contender: called with the step count, it times each turn and waits for the next."""

    def __init__(self, steps, warmup):
        self.steps, self.warmup, self.started = steps, warmup, None

    def __call__(self, step):
        if step <= self.warmup or (step - self.warmup) % self.steps:
            return
        speed = self.steps / (time.perf_counter() - self.started) if self.started else 0
        memory = psutil.Process().memory_info()
        print("turn", speed, (memory.rss - getattr(memory, "shared", 0)) / 2**20, flush=True)
        if not sys.stdin.readline():
            sys.exit()
        self.started = time.perf_counter()


def result_of(child):
    for line in child.stdout:
        if line.startswith("turn"):
            return tuple(map(float, line.split()[1:]))
    sys.exit(f"{child.args[-1]} failed")


def race(algorithm, names, rounds, checkout=None):
    command = [sys.executable, "-m", __spec__.name, algorithm, "--contender"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    environment = {**os.environ, "OMP_NUM_THREADS": "1", "JAX_PLATFORMS": "cpu"}
    children = {n: subprocess.Popen([*command, n], env=environment, **pipes) for n in names}
    if checkout:
        there = {"cwd": checkout, "env": environment | {"PYTHONPATH": checkout}}
        children[checkout] = subprocess.Popen([*command, names[0]], **there, **pipes)
    speeds, memory = {name: [] for name in children}, {}
    try:
        for child in children.values():
            result_of(child)
        for _ in range(rounds):
            for name, child in children.items():
                print(file=child.stdin, flush=True)
                speed, memory[name] = result_of(child)
                speeds[name].append(speed)
    finally:
        for child in children.values():
            child.communicate()
    first = speeds[names[0]]
    for name, own in speeds.items():
        ratios = sorted(ours / theirs for ours, theirs in zip(first, own, strict=True))
        speed = statistics.median(own)
        spread = f"{statistics.median(ratios):.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f})"
        print(f"| {algorithm} | {name} | {speed:.1f} | {spread} | {memory[name]:.0f} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("algorithms", nargs="*", default=list(LINE_UPS))
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--checkout", type=os.path.abspath)
    parser.add_argument("--contender", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.contender:
        if hasattr(os, "sched_setaffinity"):
            cores = 2 if options.contender == "two-cores" else 1
            os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])
        from tests.benchmarks.contenders import CONTENDERS

        algorithm = options.algorithms[0]
        warmup = 2048 if algorithm.startswith("ppo") else WARMUP  # there, the first rollout
        CONTENDERS[options.contender](algorithm, warmup, Turns(STEPS_PER_TURN[algorithm], warmup))
        return
    print("| Case | Contender | Steps/s | The first's ratio to it | MB beside mapped files |")
    print("|---" * 5 + "|")
    for algorithm in options.algorithms:
        names = LINE_UPS[algorithm]
        if not options.checkout:
            race(algorithm, names, options.rounds)
            continue
        for name in (name for name in names if name in ("tdrl", "one-core", "two-cores")):
            race(algorithm, [name], options.rounds, options.checkout)


if __name__ == "__main__":
    main()
