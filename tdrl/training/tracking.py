"""Forwards to `tdrl.observers.tracking`."""

from tensordict import TensorDictBase

from tdrl.objectives import Constraint
from tdrl.observers import tracking
from tdrl.observers.costs import update_constraint
from tdrl.observers.metrics import MetricsLog


class EpisodeTracker(tracking.EpisodeTracker):
    """An episode tracker that also updates a constraint."""

    def __init__(self, metrics: MetricsLog, costs: int, constraint: Constraint | None) -> None:
        super().__init__(metrics, costs)
        self._constraint = constraint

    def add(self, batch: TensorDictBase, frames: int, rank: int = 0) -> None:
        """Take in a batch of `frames` frames that the given rank has collected."""
        costs = self.count(batch, rank)
        if self._constraint is not None:
            update_constraint(self._constraint, batch, costs, frames, self._metrics)
