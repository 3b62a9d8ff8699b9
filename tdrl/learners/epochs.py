"""Learning from one rollout by passes over it."""

from collections.abc import Callable
from typing import Any

import torch
from tensordict import TensorDictBase

from tdrl.learners.eager import EagerLearner, mean_metrics

Estimator = Callable[[TensorDictBase], TensorDictBase]


class EpochLearner:
    """`epochs` passes in minibatches drawn without replacement; one whole batch without a size.

    Rows that do not fill a last minibatch sit that pass out. `estimator` sets the advantages,
    before each pass if `refresh` is set (Andrychowicz et al. 2021), or else once. With a
    `sequence_length`, a minibatch is made of runs of that many consecutive steps.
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
        self.loss, self.optimizer = learner.loss, learner.optimizer
        self.epochs, self.batch_size, self.refresh = epochs, batch_size, refresh

    def learn(self, rollout: TensorDictBase) -> dict[str, float]:
        """Consecutive steps, [time] or [envs, time], as the networks expect them."""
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
            history.append(self.learner.update_many(rows[order]))
        return mean_metrics(history)

    def rows(self, rollout: TensorDictBase) -> TensorDictBase:
        """The rollout's steps with their advantages, flat."""
        return self.estimator(rollout).exclude("next").reshape(-1)

    def state_dict(self) -> dict[str, Any]:
        return self.learner.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.learner.load_state_dict(state)
