"""Noticing when something that a trace froze has changed. The learner itself uses `Traces`."""

from typing import Any

from torch import nn

from tdrl.tracing.reading import Reads
from tdrl.tracing.snapshot import Snapshot


class FrozenValues:
    """The Python values, and the identity of the tensors, of a module and of `more`."""

    def __init__(self, root: nn.Module, more: list[dict[Any, Any]]) -> None:
        self._arguments = {"root": root, "more": more}, Reads(reflects=True)
        self._snapshot = Snapshot(*self._arguments)

    def changed(self) -> str | None:
        """Return the name of a value that has changed, if any has."""
        now = Snapshot(*self._arguments)
        path = now.difference(self._snapshot) or now.moved(self._snapshot)
        return path and path.rpartition(".")[2]
