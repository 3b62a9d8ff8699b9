"""Learning from one rollout by passes over it."""

from collections.abc import Callable
from typing import Any

import torch
from tensordict import TensorDictBase

from tdrl.learners.eager import EagerLearner, mean_metrics

Estimator = Callable[[TensorDictBase], TensorDictBase]
_BLOCK_BYTES = 8 << 20  # of shuffled rows at a time, so that pictures are not all held twice


class EpochLearner:
    """Learns from a rollout by `epochs` passes over it, in minibatches drawn without replacement.

    Args:
        learner: Makes one update from each minibatch.
        estimator: Returns a rollout with its advantages and value targets set.
        batch_size: The rows of a minibatch, or None for all. Rows that do not fill a last
            minibatch are left out of that pass.
        refresh: Whether to estimate the advantages anew before each pass (Andrychowicz et al.
            2021), rather than once.
        sequence_length: If given, a minibatch is made of runs of that many consecutive steps.
    """

    def __init__(
        self,
        learner: EagerLearner,
        estimator: Estimator,
        epochs: int = 10,
        batch_size: int | None = 64,
        refresh: bool = False,
        sequence_length: int | None = None,
    ) -> None:
        self.sequence_length = sequence_length
        self.learner, self.estimator = learner, estimator
        self.loss = learner.loss
        self.epochs, self.batch_size, self.refresh = epochs, batch_size, refresh

    @property
    def optimizer(self) -> Any:
        """The optimiser of the inner learner."""
        return self.learner.optimizer

    @optimizer.setter
    def optimizer(self, optimizer: Any) -> None:
        self.learner.optimizer = optimizer

    @property
    def updates(self) -> int:
        """The number of its updates so far."""
        return self.learner.updates

    @property
    def grad_norm(self) -> float:
        """That of its latest update."""
        return self.learner.grad_norm

    def learn(self, rollout: TensorDictBase) -> dict[str, float]:
        """Learn from consecutive steps, [time] or [envs, time], and return the mean outputs."""
        history = []
        for epoch in range(self.epochs):
            if self.refresh or not epoch:
                rows = self.rows(rollout)
                if length := self.sequence_length:
                    rows = rows[: len(rows) // length * length].reshape(-1, length)
            size = len(rows)
            if self.batch_size:
                size = min(max(self.batch_size // (self.sequence_length or 1), 1), size)
            order = torch.randperm(len(rows))[: len(rows) // size * size].view(-1, size)
            for block in order.split(_minibatches_at_a_time(rows, size)):
                history += [self.learner.update_many(_taken(rows, block))] * len(block)
        return mean_metrics(history)

    def rows(self, rollout: TensorDictBase) -> TensorDictBase:
        """Return the rollout's steps with their advantages, of shape [steps]."""
        return self.estimator(rollout).exclude("next").reshape(-1)

    def state_dict(self) -> dict[str, Any]:
        """Return the state of the inner learner."""
        return self.learner.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take up what `state_dict` returned."""
        self.learner.load_state_dict(state)


def _minibatches_at_a_time(rows: TensorDictBase, size: int) -> int:
    columns = [x for x in rows.values(True, True) if isinstance(x, torch.Tensor)]
    on_cpu = sum(x.nbytes for x in columns if x.is_cpu)  # a GPU is waited for after each block
    return max(_BLOCK_BYTES * len(rows) // max(on_cpu * size, 1), 1)


def _taken(rows: TensorDictBase, order: torch.Tensor) -> TensorDictBase:
    """Return `rows[order]`. Indexing copies number by number, and takes several times longer."""
    if not all(isinstance(column, torch.Tensor) for column in rows.values()):
        return rows[order]
    places = {device: order.flatten().to(device) for device in {x.device for x in rows.values()}}

    def take(column: torch.Tensor) -> torch.Tensor:
        flat = column.flatten(1).squeeze(1) if column.ndim > 1 else column
        return flat.index_select(0, places[column.device]).view(*order.shape, *column.shape[1:])

    return rows.apply(take, batch_size=[*order.shape, *rows.shape[1:]])
