"""Training on the plants of `plants.py`, with default settings.

    python -m tests.benchmarks.control controller --plant Oven Motor --seeds 0 1 2
    python -m tests.benchmarks.control controller --algorithm ppo --set steps=300000

Each case is a function that trains, and returns a line about what came of it.
"""

import argparse
import tempfile
import time
from typing import Any

import tdrl
from tdrl.cli.values import read_kwargs
from tdrl.results import compare

PLANTS = "tests.benchmarks.plants"


def controller(plant: str, algorithm: str, **settings: Any) -> str:
    """Correct the plant's own controller, which is what the evaluation of step 0 plays."""
    name = f"{PLANTS}:{plant}.controller"
    run = tdrl.train(algorithm, env=f"{PLANTS}:{plant}", controller=name, **settings)
    first, *later = (value for _, value in run.curve("eval/return"))
    shares = [value / first for value in later]
    line = f"cost over the controller's: {' '.join(f'{share:.3f}' for share in shares)}"
    line += f" ({'none' if max(shares) <= 1.1 else 'SOME'} more than 10% worse)"
    for episodes in (20, 100):
        result = compare(run, name, episodes)
        line += f"; gain on {episodes} episodes {result.difference['return']}"
        line += f", better: {result.verdict or 'neither'}"
    return line


CASES = {"controller": controller}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=CASES)
    parser.add_argument("--plant", nargs="+", default=["Oven"])
    parser.add_argument("--algorithm", default="sac")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE")
    options = parser.parse_args()
    for plant in options.plant:
        for seed in options.seeds:
            with tempfile.TemporaryDirectory() as folder:
                start, own = time.process_time(), {"seed": seed, "run_dir": folder, "video": False}
                settings = own | read_kwargs(options.set)
                line = CASES[options.case](plant, options.algorithm, **settings)
            seconds = time.process_time() - start
            print(f"{plant}, seed {seed}: {line} ({seconds:.0f} CPU s)", flush=True)


if __name__ == "__main__":
    main()
