"""All that a training loop needs of an algorithm."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from tdrl.agents.rewards import Rewards
from tdrl.agents.rollouts import Rollouts
from tdrl.objectives import Constraint
from tdrl.protocols import Schedule


@dataclass(frozen=True)
class Agent:
    """What `Run.train` trains. What is None here, the run takes from its config.

    Attributes:
        explorer: The policy that collects: an `Explorer`, or any `TensorDictModule`.
        learner: A `Learner`; or with `rollouts`, a `RolloutLearner`.
        constraint: The cost limits, whose multipliers the run keeps current; if there are any.
        rewards: Turns the env's rewards into those that are learned from.
        schedules: Each is called before every batch, after those of the config.
        rollouts: Makes the agent on-policy, and turns collected batches into its rollouts.
        warmup: Off-policy, nothing is learned until there are this many frames, reused ones
            included. An `Explorer` acts at random meanwhile, unless the run has an `init`.
        batch_size: Off-policy, the rows of each update.
        updates_per_step: Off-policy, the updates that each decision earns after the warm-up.
        overlap: Off-policy, make the updates that a local collector's batch earns while it is
            collected, on a second core if there is one. They then sample from the data before it.
    """

    explorer: Any
    learner: Any
    constraint: Constraint | None = None
    rewards: Rewards | None = None
    schedules: Sequence[Schedule] = ()
    rollouts: Rollouts | None = None
    warmup: int | None = None
    batch_size: int | None = None
    updates_per_step: float | None = None
    overlap: bool | None = None

    @property
    def loss(self) -> Any:
        """The learner's `LossModule`, or None if it shows none."""
        return getattr(self.learner, "loss", None)

    @property
    def optimizer(self) -> Any:
        """The learner's optimiser, or several as one; or None if it shows none."""
        return getattr(self.learner, "optimizer", None)

    @property
    def optimizers(self) -> list[Any]:
        """Each of the learner's optimisers."""
        if self.optimizer is None:
            return []
        return list(getattr(self.optimizer, "members", [self.optimizer]))

    def with_defaults(self, **values: Any) -> Self:
        """Return a copy with these values for the attributes that are None."""
        return replace(self, **{k: v for k, v in values.items() if getattr(self, k) is None})
