"""Forwards to `tdrl.observers.costs`."""

from tdrl.envs.costs import costs_in, per_cost
from tdrl.observers.costs import verdict

__all__ = ["costs_in", "per_cost", "verdict"]
