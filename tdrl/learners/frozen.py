"""Noticing when something that a trace froze has changed."""

from operator import is_
from typing import Any

from torch import Tensor, nn


class FrozenValues:
    """The Python numbers, and the identity of the tensors, of a module and all that it holds."""

    def __init__(self, root: nn.Module, more: list[dict[Any, Any]]) -> None:
        modules, pending = {}, [root]
        while pending:
            module = pending.pop()
            if id(module) not in modules:
                modules[id(module)] = module
                # A LossModule keeps its networks in __dict__, outside its children.
                pending += [v for v in vars(module).values() if isinstance(v, nn.Module)]
                pending += module.children()
        holders = [d for m in modules.values() for d in (vars(m), m._buffers, m._parameters)]
        self._entries = [
            (holder, name, value)
            for holder in holders + more
            for name, value in holder.items()
            if isinstance(value, int | float | Tensor)
        ]
        self._holders, self._names, self._values = zip(*self._entries, strict=True)

    def changed(self) -> str | None:
        """The name of a value that has changed, if any has."""
        if all(map(is_, map(dict.get, self._holders, self._names), self._values)):
            return None  # the usual case, without a loop in Python
        for holder, name, value in self._entries:
            now = holder.get(name)
            if now is not value and (isinstance(value, Tensor) or now != value):
                return str(name)
        return None
