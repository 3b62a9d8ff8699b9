"""Finding out whether a user's env gives costs, which no space declares."""

import time
from contextlib import suppress

import numpy as np

from tdrl.envs.simulators import Simulator

# An env may name a cost only in the steps that have one, so one step is not enough to tell.
_MAX_STEPS, _MAX_SECONDS = 1_000, 0.5


def count_costs(simulator: Simulator) -> int:
    """Play the start of an episode at random, on a simulator that is then of no further use."""
    generator, state = np.random.default_rng(0), np.random.get_state()
    deadline = time.monotonic() + _MAX_SECONDS
    with suppress(Exception):  # the env's faults are reported where it is really used
        simulator.reset(0)
        for _ in range(_MAX_STEPS):
            action = simulator.spaces.action.random(generator)
            ended = any(simulator.step(simulator.spaces.action.to_env(action))[2:])
            if ended or simulator.cost is not None or time.monotonic() > deadline:
                break
    np.random.set_state(state)
    return 0 if simulator.cost is None else int(np.size(simulator.cost))
