"""Sampling and learning a block of updates at once, with parts that may only do one."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import torch
from tensordict import TensorDictBase
from torchrl.data import ReplayBuffer

from tdrl.buffers import EpisodicBuffer
from tdrl.errors import TdrlError, log
from tdrl.learners.eager import mean_metrics
from tdrl.protocols import Replay
from tdrl.randomness import GlobalRandomState
from tdrl.training.stock_replay import StockReplay


class BlockReplay:
    """Samples the rows for a block of updates from any `Replay`: at once, if it can do that.

    Attributes:
        stored: What holds the steps, and joins the checkpoint.
    """

    def __init__(self, replay: Replay) -> None:
        is_stock = isinstance(replay, ReplayBuffer) and not isinstance(replay, EpisodicBuffer)
        self.stored: Any = StockReplay(replay) if is_stock else replay
        self._name = type(replay).__name__
        self._in_bulk: bool | None = None  # not known until it is tried

    def extend(self, batch: TensorDictBase) -> Any:
        """Store a batch of [time] or [envs, time], and return what the replay does."""
        return self.stored.extend(batch)

    def sample(self, updates: int, batch_size: int) -> TensorDictBase:
        """Return rows of shape [updates, batch_size]."""
        if self._in_bulk is None and (sample := self._try_bulk(updates, batch_size)) is not None:
            return sample
        if self._in_bulk:
            return self.stored.sample((updates, batch_size))
        return torch.stack([self.stored.sample(batch_size) for _ in range(updates)])

    def update_priorities(self, sample: TensorDictBase) -> None:
        """Hand a sample back with its `td_error`, in the pieces that it was drawn in."""
        if update := getattr(self.stored, "update_tensordict_priority", None):
            for piece in [sample] if self._in_bulk else sample.unbind(0):
                update(piece)

    def _try_bulk(self, updates: int, batch_size: int) -> TensorDictBase | None:
        generators = GlobalRandomState()
        before, sample = generators.state_dict(), None
        # A fault of another kind comes again, when it is asked for one batch.
        with suppress(TypeError, ValueError, IndexError, RuntimeError):
            sample = self.stored.sample((updates, batch_size))
        self._in_bulk = sample is not None and sample.shape[:2] == (updates, batch_size)
        if self._in_bulk:
            return sample
        generators.load_state_dict(before)  # or a resumed run would differ by this attempt
        log.info(f"A {self._name} samples for one update at a time, which is a little slower.")
        return None


class BlockLearner:
    """Makes a block of updates with any `Learner`: in one call, if it can do that."""

    def __init__(self, learner: Any) -> None:
        if not (hasattr(learner, "update") or hasattr(learner, "update_many")):
            raise TdrlError(
                f"A {type(learner).__name__} is no learner, since it has no update(batch). A loss "
                "goes into one: TracedLearner(loss, optimizer, target_updater)."
            )
        self._learner = learner

    @property
    def has_begun(self) -> bool:
        """Whether `start` did begin the updates. Otherwise they are made when it is completed."""
        return getattr(self._learner, "mode", None) == "compiled"

    def can_start(self) -> bool:
        """Tell whether it can learn while a batch is collected."""
        if not hasattr(self._learner, "start"):
            name = type(self._learner).__name__
            log.info(f"A {name} has no `start`, so it learns after each batch and not meanwhile.")
        return hasattr(self._learner, "start")

    def update_many(self, batches: TensorDictBase) -> Mapping[str, float]:
        """Make one update for each of `batches`, and return the means of the values to log."""
        if hasattr(self._learner, "update_many"):
            means: Mapping[str, float] = self._learner.update_many(batches)
            return means
        rows = batches.unbind(0)
        metrics = [dict(self._learner.update(batch) or {}) for batch in rows]
        if all("td_error" in batch for batch in rows):
            batches.set("td_error", torch.stack([batch["td_error"].detach() for batch in rows]))
        return mean_metrics([{k: float(v) for k, v in each.items()} for each in metrics])

    def start(self, batches: TensorDictBase) -> Callable[[], Mapping[str, float]]:
        """Begin `update_many`, and return the function that completes it."""
        finish: Callable[[], Mapping[str, float]] = self._learner.start(batches)
        return finish
