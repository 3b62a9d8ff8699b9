"""Training on the plants of `plants.py`, with default settings.

    python -m tests.benchmarks.control rival --plant Oven Motor Inventory Crane
    python -m tests.benchmarks.control controller --plant Oven Motor --seeds 0 1 2
    python -m tests.benchmarks.control controller --algorithm ppo --set steps=300000
    python -m tests.benchmarks.control history --plant BareOven
    python -m tests.benchmarks.control smoothness --plant BareOven --set history=6

Each case is a function that trains, and returns a line about what came of it.
"""

import argparse
import tempfile
import time
from typing import Any

import tdrl
from tdrl.cli.values import read_kwargs
from tdrl.results import compare, evaluate_run

PLANTS = "tests.benchmarks.plants"


def controller(plant: str, algorithm: str, **settings: Any) -> str:
    """Correct the plant's own controller, which is what the first evaluation plays."""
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


def rival(plant: str, algorithm: str, **settings: Any) -> str:
    """Learn from nothing, and play the same 100 episodes as the plant's own controller."""
    run = tdrl.train(algorithm, env=f"{PLANTS}:{plant}", **{"eval_every": 0} | settings)
    result = compare(run, f"{PLANTS}:{plant}.controller", 100)
    own, other = result.policy["return"].value, result.controller["return"].value
    return f"return {own:.0f}, the controller's {other:.0f}; better: {result.verdict or 'neither'}"


def history(plant: str, algorithm: str, history: int = 6, **settings: Any) -> str:
    """Train with and without a history."""
    (without, _), (own, _) = _without_and_with(plant, algorithm, settings, history=history)
    verdict = "better" if own > without else "NOT better"
    return f"return {without:.0f}, and with --history {history} {own:.0f} ({verdict})"


def smoothness(plant: str, algorithm: str, smoothness: float = 4, **settings: Any) -> str:
    """Train with and without a penalty, which is to halve the movement for 5% of the return."""
    rough, smooth = _without_and_with(plant, algorithm, settings, smoothness=smoothness)
    lost, share = (rough[0] - smooth[0]) / abs(rough[0]), smooth[1] / rough[1]
    return (
        f"--smoothness {smoothness} takes the return from {rough[0]:.0f} to {smooth[0]:.0f} "
        f"({-lost:+.1%}), and the movement from {rough[1]:.1f} to {smooth[1]:.1f} ({share:.0%}): "
        f"{'met' if lost <= 0.05 and share <= 0.5 else 'NOT met'}"
    )


def _without_and_with(
    plant: str, algorithm: str, settings: dict[str, Any], **change: Any
) -> list[tuple[float, float]]:
    """The return and the movement of two runs, on the same 100 new episodes."""
    env, found = f"{PLANTS}:{plant}", []
    for name, more in {"without": {}, "with": change}.items():
        own = settings | more | {"run_dir": f"{settings['run_dir']}/{name}"}
        played = evaluate_run(tdrl.train(algorithm, env=env, **own), 100, env=env)
        found.append((played["return"].value, played["movement"].value))
    return found


CASES = {"rival": rival, "controller": controller, "history": history, "smoothness": smoothness}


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
