"""Forwards to `tdrl.loops.off_policy`. Its protocols are those of `tdrl`, with every option."""

from collections.abc import Callable
from typing import Any, Protocol

from tensordict import TensorDictBase

from tdrl.loops.off_policy import train_off_policy
from tdrl.protocols import Schedule, Stateful
from tdrl.run.capacity import check_room

__all__ = ["Learner", "Replay", "Schedule", "check_room", "train_off_policy"]


class Replay(Stateful, Protocol):
    """A `tdrl.Replay` that samples in bulk, takes priorities and has a state."""

    def extend(self, batch: TensorDictBase, /) -> object: ...
    def sample(self, shape: tuple[int, int], /) -> TensorDictBase: ...
    def update_tensordict_priority(self, batch: TensorDictBase, /) -> None: ...


class Learner(Stateful, Protocol):
    """A `tdrl.Learner` that updates in blocks, also in the background, and has a state."""

    loss: Any

    def update_many(self, batches: TensorDictBase, /) -> dict[str, float]: ...
    def start(self, batches: TensorDictBase, /) -> Callable[[], dict[str, float]]: ...
