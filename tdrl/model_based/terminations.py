"""When Gymnasium's robots terminate, judged from the next observation: [B, O] -> bool [B].

The keyword arguments are the envs' own, with their defaults.
"""

import inspect
import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

Termination = Callable[[Tensor], Tensor]
Bounds = tuple[float, float]


def never(observation: Tensor) -> Tensor:
    """Return False for each row."""
    return torch.zeros(len(observation), dtype=torch.bool, device=observation.device)


def hopper(
    observation: Tensor,
    healthy_z_range: Bounds = (0.7, math.inf),
    healthy_angle_range: Bounds = (-0.2, 0.2),
    healthy_state_range: Bounds = (-100, 100),
) -> Tensor:
    """Tell where the hopper is too low or tilted, or its state is out of range."""
    fallen = walker2d(observation, healthy_z_range, healthy_angle_range)
    return fallen | ~_inside(observation[:, 1:], healthy_state_range).all(-1)


def walker2d(
    observation: Tensor, healthy_z_range: Bounds = (0.8, 2.0), healthy_angle_range: Bounds = (-1, 1)
) -> Tensor:
    """Tell where the walker is too low, too high or tilted."""
    height, angle = observation[:, 0], observation[:, 1]
    return ~(_inside(height, healthy_z_range) & _inside(angle, healthy_angle_range))


def ant(observation: Tensor, healthy_z_range: Bounds = (0.2, 1.0)) -> Tensor:
    """Tell where the ant's torso is too low or too high, or its state is not finite."""
    height, (low, high) = observation[:, 0], healthy_z_range
    return ~((height >= low) & (height <= high) & observation.isfinite().all(-1))


def humanoid(observation: Tensor, healthy_z_range: Bounds = (1.0, 2.0)) -> Tensor:
    """Tell where the humanoid's torso is too low or too high."""
    return ~_inside(observation[:, 0], healthy_z_range)


def inverted_pendulum(observation: Tensor) -> Tensor:
    """Tell where the pole leans too far, or the state is not finite."""
    return ~((observation[:, 1].abs() <= 0.2) & observation.isfinite().all(-1))


_ROBOTS: dict[str, Callable[..., Tensor]] = {
    "Ant": ant,
    "HalfCheetah": never,
    "Hopper": hopper,
    "Humanoid": humanoid,
    "InvertedPendulum": inverted_pendulum,
    "Walker2d": walker2d,
}
_POSITIONS = {"Ant": 2, "Hopper": 1, "Humanoid": 2, "Walker2d": 1}  # before the height, if observed


def known_termination(env: str, kwargs: Mapping[str, Any] | None = None) -> Termination | None:
    """Return the termination function of a Gymnasium id built with `kwargs`, if it is known."""
    (robot, _, version), kwargs = env.rpartition("-"), kwargs or {}
    function = _ROBOTS.get(robot) if version in ("v4", "v5") else None
    if function is None:
        return None
    if not kwargs.get("terminate_when_unhealthy", True):
        return never
    ranges = {
        name: kwargs[name] for name in inspect.signature(function).parameters if name in kwargs
    }
    judge = partial(function, **ranges) if ranges else function
    if kwargs.get("exclude_current_positions_from_observation", True):
        return judge
    return lambda observation: judge(observation[:, _POSITIONS.get(robot, 0) :])


def _inside(values: Tensor, bounds: Bounds) -> Tensor:
    return (values > bounds[0]) & (values < bounds[1])
