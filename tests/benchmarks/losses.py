"""Updates per second of TorchRL's ten usual losses, compiled and eager.

    uv run python -m tests.benchmarks.losses [sac td3 ...]

The two learners take turns on one thread, with blocks of random transitions of a walker's size.
"""

import argparse
import statistics
import time

import torch
from torchrl.data import Bounded, OneHot

from tdrl.learners import TracedLearner
from tests import stock_losses

OBSERVATIONS, ACTIONS, HIDDEN = 24, 6, (128, 128)


def learner_of(name, mode):
    torch.manual_seed(0)
    spec = OneHot(ACTIONS) if name == "dqn" else Bounded(-2, 2, (ACTIONS,))
    _, loss, updater = stock_losses.build(name, OBSERVATIONS, spec, HIDDEN)
    return TracedLearner(loss, torch.optim.Adam(loss.parameters(), 3e-4), updater, mode=mode)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=stock_losses.NAMES)
    parser.add_argument("--batch-size", type=int, default=128)
    parser.add_argument("--block", type=int, default=10)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    torch.set_num_threads(1)
    print("Loss,Compiled,Eager,Ratio")
    for name in options.names:
        learners = {mode: learner_of(name, mode) for mode in ("compiled", "eager")}
        speeds = {mode: [] for mode in learners}
        for _ in range(1 + options.rounds):  # the first one compiles
            shape = options.block, options.batch_size
            batches = stock_losses.batches(name, shape, OBSERVATIONS, ACTIONS)
            for mode, learner in learners.items():
                start = time.perf_counter()
                learner.update_many(batches.copy())
                speeds[mode].append(options.block / (time.perf_counter() - start))
                assert learner.mode == mode, learner.reason
        compiled, eager = (own[1:] for own in speeds.values())
        ratios = sorted(ours / theirs for ours, theirs in zip(compiled, eager, strict=True))
        medians = [f"{statistics.median(own):.0f}" for own in (compiled, eager)]
        spread = f"{statistics.median(ratios):.1f} ({ratios[0]:.1f} to {ratios[-1]:.1f})"
        print(name, *medians, spread, sep=",", flush=True)


if __name__ == "__main__":
    main()
