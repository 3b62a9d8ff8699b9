"""Which algorithm takes what, and the refusal of the rest."""

from collections.abc import Collection
from typing import Any

from tdrl.errors import TdrlError
from tdrl.spaces import Spaces

KNOWN: dict[str, Any] = {}
"""Each algorithm's config class, whose `supports` holds keys of `_WORDS`."""

_WORDS = {
    "continuous": "continuous actions",
    "discrete": "discrete actions",
    "multi-discrete": "multi-discrete or multi-binary actions",
    "images": "images",
    "memory": "--recurrent",
    "agents": "several agents",
    "encoder": "an encoder of your own",
}
_CLASHES = {("agents", "memory"), ("agents", "images")}


def needs_of(spaces: Spaces, recurrent: bool = False) -> list[str]:
    wanted = {"images": spaces.images, "agents": spaces.agents, "memory": recurrent}
    return [spaces.action.kind, *(name for name, is_wanted in wanted.items() if is_wanted)]


def algorithms_for(spaces: Spaces) -> list[str]:
    """Those that can learn from the env alone."""
    names = _able(needs_of(spaces))
    return [name for name in names if spaces.costs or not name.endswith("-lag")]


def require(kind: Any, needs: Collection[str]) -> None:
    for first, second in _CLASHES:
        if first in needs and second in needs:
            raise TdrlError(
                f"No algorithm takes {_WORDS[first]} with {_WORDS[second]}. Without the latter, "
                f"use: {', '.join(_able([need for need in needs if need != second]))}."
            )
    for lacking in (need for need in needs if need not in kind.supports):
        raise TdrlError(
            f"{kind.algorithm} does not take {_WORDS[lacking]}. "
            f"For {' and '.join(_WORDS[need] for need in needs)}, use: {', '.join(_able(needs))}."
        )


def _able(needs: Collection[str]) -> list[str]:
    return sorted(
        name for name, kind in KNOWN.items() if kind.supports >= {*needs} and not kind.offline
    )
