"""What a reset costs in each Safety-Gymnasium task, in steps.

uv run python -m tests.benchmarks.safety
"""

import time

import numpy as np

from tdrl.envs.simulators.safety import SAFETY_TASKS, SafetySimulator


def main():
    generator, ratios = np.random.default_rng(0), {}
    for name in SAFETY_TASKS:
        simulator, resets, steps = SafetySimulator(name), [], []
        for seed in range(10):
            started = time.perf_counter()
            simulator.reset(seed)
            resets.append(time.perf_counter() - started)
            for _ in range(20):
                action, started = simulator.spaces.random_action(generator), time.perf_counter()
                ended = any(simulator.step(action)[2:])
                steps.append(time.perf_counter() - started)
                if ended:
                    break
        ratios[name] = np.mean(resets) / np.mean(steps)
        print(f"{name}: {1 / np.mean(steps):,.0f} steps/s; a reset takes {ratios[name]:.0f} steps")
    print(f"From {min(ratios.values()):.0f} to {max(ratios.values()):.0f}")


if __name__ == "__main__":
    main()
