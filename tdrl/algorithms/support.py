"""Which algorithm takes what, and the refusal of the rest."""

from collections.abc import Collection
from typing import Any

from tdrl.algorithms.registry import all_algorithms
from tdrl.errors import TdrlError
from tdrl.spaces import Spaces

_WORDS = {
    "continuous": "continuous actions",
    "discrete": "discrete actions",
    "multi-discrete": "several choices in one action",
    "mixed": "continuous and discrete parts in one action",
    "images": "images",
    "memory": "--recurrent",
    "agents": "several agents",
    "encoder": "an encoder of your own",
    "privileged": "--privileged",
}
_CLASHES = {("agents", "memory"), ("agents", "images")}


def needs_of(spaces: Spaces, recurrent: bool = False) -> list[str]:
    """Return what an algorithm's `supports` must hold for it to learn on these spaces."""
    wanted = {"images": spaces.images, "agents": spaces.agents, "memory": recurrent}
    wanted["privileged"] = spaces.privileged
    return [spaces.action.kind, *(name for name, is_wanted in wanted.items() if is_wanted)]


def algorithms_for(spaces: Spaces) -> list[str]:
    """Return the names of the algorithms that can learn from an env with these spaces alone."""
    able = _able(needs_of(spaces))
    return [name for name, kind in able.items() if spaces.costs or not hasattr(kind, "cost_limit")]


def require(kind: Any, needs: Collection[str]) -> None:
    """Refuse a config class that does not support all of `needs`, and name those that do."""
    for first, second in _CLASHES:
        if first in needs and second in needs:
            raise TdrlError(
                f"No algorithm takes {_WORDS[first]} with {_WORDS[second]}. Without the latter, "
                f"use: {', '.join(_able([need for need in needs if need != second]))}."
            )
    if lacking := [need for need in needs if need not in kind.supports]:
        raise TdrlError(
            f"{kind.algorithm} does not take {_WORDS[lacking[0]]}. "
            f"For {' and '.join(_WORDS[need] for need in needs)}, use: {', '.join(_able(needs))}."
        )


def _able(needs: Collection[str]) -> dict[str, Any]:
    return {
        name: kind
        for name, kind in sorted(all_algorithms().items())
        if {*needs} <= getattr(kind, "supports", set()) and not kind.offline
    }
