"""Forwards to `tdrl.loops.on_policy`."""

from typing import Any, Protocol

from tdrl import protocols
from tdrl.loops.on_policy import train_on_policy

__all__ = ["RolloutLearner", "train_on_policy"]


class RolloutLearner(protocols.RolloutLearner, protocols.Stateful, Protocol):
    """A `tdrl.RolloutLearner` that has a loss and a state."""

    loss: Any
