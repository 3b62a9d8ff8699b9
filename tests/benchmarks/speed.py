"""Steps per CPU second of the whole training loop, beside other libraries on the same settings.

    uv run --group bench python -m tests.benchmarks.speed [CASE ...] [--checkout FOLDER] [--write]

Each contender trains in a process of its own, on the same core. They take turns, so that a drift
in the machine's speed hits all alike. Start-up and compiling are not timed. With `--checkout`,
tdrl also races the tdrl in that folder, and does so over whole runs, from launch to exit.
"""

import argparse
import csv
import json
import os
import resource
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from tests.benchmarks.cases import CASES, WHOLE_RUNS
from tests.benchmarks.contenders import CONTENDERS

ROOT = Path(__file__).parents[2]
TABLE = ROOT / "docs" / "data" / "steps_per_second.csv"
HEADER = ("Case", "tdrl", "Beside", "Its steps/s", "Ratio")
ONE_THREAD = {"OMP_NUM_THREADS": "1", "JAX_PLATFORMS": "cpu"}
# RLtools brings an MKL of its own, so it gets an environment of its own.
RLTOOLS = "uv run -q --isolated --no-project --with rltools[mkl]==2.2.1,gymnasium,psutil python"


class Turns:
    """In a contender: called with the step count, it times each turn and waits for the next."""

    def __init__(self, case):
        self.turn, self.step, self.started = case.turn, 0, 0.0
        self.due = case.settings.get("warmup", 0) + 2 * case.turn  # when all is compiled

    def __call__(self, step):
        if step < self.due:
            return
        speed = (step - self.step) / (time.process_time() - self.started)
        memory = psutil.Process().memory_info()
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - memory.shared
        print("turn", speed, max(peak, memory.rss - memory.shared), file=sys.__stdout__, flush=True)
        if not sys.stdin.readline():
            sys.exit()
        self.step, self.due, self.started = step, step + self.turn, time.process_time()


def start(case, name, checkout=ROOT):
    python = RLTOOLS.split() if name == "rltools" else [sys.executable]
    # The benchmark is always this checkout's, and only tdrl is the other's.
    script = f"import sys; sys.path.insert(0, {str(checkout)!r}); import tdrl; del sys.path[0]; "
    script = (script if name == "tdrl" else "") + f"import {__spec__.name} as speed; "
    command = [*python, "-c", f"{script}speed.contend({case!r}, {name!r})"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    return subprocess.Popen(command, cwd=ROOT, env=os.environ | ONE_THREAD, **pipes)


def contend(case, name):
    CONTENDERS[name][1](CASES[case], Turns(CASES[case]))


def result_of(child):
    for line in child.stdout:
        if line.startswith("turn"):
            return tuple(map(float, line.split()[1:]))
    sys.exit(f"This contender failed: {child.args[-1]}")


def race(case, peers, rounds, checkout):
    """Return each contender's speeds."""
    children = {CONTENDERS[name][0]: start(case, name) for name in ("tdrl", *peers)}
    if checkout:
        children[describe(checkout)] = start(case, "tdrl", checkout)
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
    print("Peak MB beside mapped files:", {name: round(x / 2**20) for name, x in memory.items()})
    return speeds


def whole_run(arguments, checkout):
    """Return the frames per CPU second of `tdrl train`, with its evaluations and its plot."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "tdrl", "train", *shlex.split(arguments)]
        command += ["--no-video", "--run-dir", folder]
        variables = os.environ | {"PYTHONPATH": str(checkout)}
        before = sum(os.times()[2:4])
        subprocess.run(command, cwd=checkout, env=variables, check=True, capture_output=True)
        seconds = sum(os.times()[2:4]) - before
        last_row = Path(folder, "metrics.jsonl").read_text().splitlines()[-1]
        return json.loads(last_row)["step"] / seconds


def race_whole_runs(arguments, rounds, checkout):
    checkouts = {"tdrl": ROOT, describe(checkout): checkout}
    for folder in checkouts.values():
        whole_run(f"{arguments} --steps 4096", folder)  # fills the compile cache
    speeds = {name: [] for name in checkouts}
    for _ in range(rounds):
        for name, folder in checkouts.items():
            speeds[name].append(whole_run(arguments, folder))
    return speeds


def describe(checkout):
    command = ["git", "-C", checkout, "rev-parse", "--short=7", "HEAD"]
    return f"tdrl at {subprocess.check_output(command, text=True).strip()}"


def rows_of(title, speeds):
    ours, rows = speeds.pop("tdrl"), []
    for name, theirs in speeds.items():
        ratios = sorted(a / b for a, b in zip(ours, theirs, strict=True))
        spread = f" ({ratios[0]:.2f} to {ratios[-1]:.2f})" if len(ratios) > 1 else ""
        case = ("", "") if rows else (title, figure(ours))
        rows.append((*case, name, figure(theirs), f"{statistics.median(ratios):.2f}{spread}"))
    return rows or [(title, figure(ours), "", "", "")]


def figure(speeds):
    return f"{float(f'{statistics.median(speeds):.3g}'):,g}"


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES | WHOLE_RUNS))
    parser.add_argument("--peers", nargs="*", choices=CONTENDERS, help="only these of a case's")
    parser.add_argument("--rounds", type=int, default=5, help="turns of each contender")
    parser.add_argument("--runs", type=int, default=1, help="whole runs of each checkout")
    parser.add_argument("--checkout", type=lambda folder: Path(folder).resolve())
    parser.add_argument("--write", action="store_true", help="replace the table in docs/data")
    options = parser.parse_args()
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    table = []
    for name in options.cases or [*CASES, *(WHOLE_RUNS if options.checkout else ())]:
        if name in WHOLE_RUNS:
            title, arguments = WHOLE_RUNS[name]
            speeds = race_whole_runs(arguments, options.runs, options.checkout)
        else:
            title, peers = CASES[name].title, CASES[name].peers
            peers = [peer for peer in peers if options.peers is None or peer in options.peers]
            checkout = options.checkout if name in options.cases else None
            speeds = race(name, peers, options.rounds, checkout)
        for row in rows_of(title, speeds):
            print("|", " | ".join(row), "|", flush=True)
            table.append(row)
    if options.write:
        with TABLE.open("w", newline="") as file:
            csv.writer(file, lineterminator="\n").writerows([HEADER, *table])


if __name__ == "__main__":
    main()
