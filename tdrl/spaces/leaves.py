"""The arrays inside an action that is a Dict or a Tuple."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Leaf:
    """One array inside an env's own action.

    Attributes:
        path: The keys and indices that lead to it. It is empty if the array is the action.
        in_tuple: For each of those, whether it indexes a tuple. A dict may have integer keys too.
        shape: Its shape in the action.
        dtype: The name of its NumPy type.
        is_box: Whether its space is a Box, of floats or of integers.
        columns: Where each of its elements is in the flat action.
    """

    path: tuple[str | int, ...] = ()
    in_tuple: tuple[bool, ...] = ()
    shape: tuple[int, ...] = ()
    dtype: str = "float32"
    is_box: bool = True
    columns: tuple[int, ...] = ()

    @property
    def name(self) -> str:
        """How messages refer to it, such as `action['valve']`."""
        return "action" + "".join(f"[{key!r}]" for key in self.path)

    @property
    def is_discrete(self) -> bool:
        """Whether it is a single choice."""
        return not (self.is_box or self.shape)

    def row(self, bound: Any) -> tuple[Any, ...]:
        """Return a bound, given for all of its elements or for each, as one value for each."""
        return tuple(np.broadcast_to(bound, self.shape).ravel().tolist())

    def take(self, action: Any) -> Any:
        """Return it from an env's own action."""
        for key in self.path:
            action = action[key]
        return action


def nest(
    pairs: Sequence[tuple[Leaf, Any]], as_dict: Any = dict, as_tuple: Any = tuple, depth: int = 0
) -> Any:
    """Put a value for each leaf into the dicts and tuples that the leaves' paths describe."""
    first, value = pairs[0]
    if len(first.path) == depth:
        return value
    groups: dict[str | int, list[tuple[Leaf, Any]]] = {}
    for pair in pairs:
        groups.setdefault(pair[0].path[depth], []).append(pair)
    inner = {key: nest(group, as_dict, as_tuple, depth + 1) for key, group in groups.items()}
    return as_tuple(inner.values()) if first.in_tuple[depth] else as_dict(inner)
