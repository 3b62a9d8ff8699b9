"""When Gymnasium's robots terminate, judged from the next observation: [B, O] -> bool [B].

The thresholds are those of the envs' default arguments.
"""

from collections.abc import Callable

import torch
from torch import Tensor

Termination = Callable[[Tensor], Tensor]


def never(observation: Tensor) -> Tensor:
    """Return False for each row."""
    return torch.zeros(len(observation), dtype=torch.bool, device=observation.device)


def hopper(observation: Tensor) -> Tensor:
    """Tell where the hopper is too low or tilted, or its state is out of range."""
    height, angle = observation[:, 0], observation[:, 1]
    return ~((height > 0.7) & (angle.abs() < 0.2) & (observation[:, 1:].abs() < 100).all(-1))


def walker2d(observation: Tensor) -> Tensor:
    """Tell where the walker is too low, too high or tilted."""
    height, angle = observation[:, 0], observation[:, 1]
    return ~((height > 0.8) & (height < 2.0) & (angle.abs() < 1.0))


def ant(observation: Tensor) -> Tensor:
    """Tell where the ant's torso is too low or too high, or its state is not finite."""
    height = observation[:, 0]
    return ~((height >= 0.2) & (height <= 1.0) & observation.isfinite().all(-1))


def humanoid(observation: Tensor) -> Tensor:
    """Tell where the humanoid's torso is too low or too high."""
    height = observation[:, 0]
    return ~((height > 1.0) & (height < 2.0))


def inverted_pendulum(observation: Tensor) -> Tensor:
    """Tell where the pole leans too far, or the state is not finite."""
    return ~((observation[:, 1].abs() <= 0.2) & observation.isfinite().all(-1))


_ROBOTS = {
    "Ant": ant,
    "HalfCheetah": never,
    "Hopper": hopper,
    "Humanoid": humanoid,
    "InvertedPendulum": inverted_pendulum,
    "Walker2d": walker2d,
}


def known_termination(env: str) -> Termination | None:
    """Return the termination function of a Gymnasium id, or None if there is none."""
    robot, _, version = env.rpartition("-")
    return _ROBOTS.get(robot) if version in ("v4", "v5") else None
