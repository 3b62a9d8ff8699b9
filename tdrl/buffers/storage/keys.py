"""Which entries of a batch a buffer stores."""

import warnings
from collections.abc import Iterable

from tensordict import NestedKey, unravel_key

from tdrl.buffers.storage.manifest import Field, Key
from tdrl.errors import StorageError
from tdrl.protocols import AUTORESET

POLICY_KEYS = ("action_log_prob", "is_init", "recurrent_state", "sample")
"""Entries that describe the collecting policy. They are stored only on request."""

FLAGS = ("done", "terminated", "truncated")
_MARKS = (*FLAGS, AUTORESET)
# The buffer works these out when it reads, or has them under `next`.
_DERIVED = {*FLAGS, "reward", "cost", "episode", "index", "row", "priority_weight"}
_BOOKKEEPING = {*_DERIVED, "collector", "td_error"}


class KeyFilter(dict[Key, bool]):
    """Maps each key to whether its tensor is stored, and warns once of what it leaves out unasked.

    A name in `keep` or `drop` stands for the entry at the root, for the one under `next`, and
    for all that is nested in them. `EpisodicBuffer` describes both.
    """

    def __init__(self, keep: Iterable[NestedKey] = (), drop: Iterable[NestedKey] = ()) -> None:
        self._keep, self._drop = _as_keys(keep), _as_keys(drop)
        if derived := sorted(key[0] for key in self._keep if key[0] in _DERIVED):
            raise StorageError(
                f"A buffer works out {derived} by itself. To store an entry of your own, give it "
                "another name."
            )
        self._untold: set[Key] = set()

    def include(self, fields: Iterable[Field]) -> None:
        """Store the entries of these fields from now on, whatever `drop` says."""
        for field in fields:
            self[field.key] = True
            if field.kind == "observation":
                self["next", *field.key] = True

    def is_requested(self, key: Key) -> bool:
        """Tell whether `keep` names this entry."""
        return _is_among(key, self._keep)

    def __missing__(self, key: Key) -> bool:
        stored = self[key] = self._decide(key)
        return stored

    def warn(self) -> None:
        """Warn of the entries that were left out unasked since the last call."""
        if self._untold:
            names = [key[0] if len(key) == 1 else key for key in sorted(self._untold)]
            self._untold = set()
            warnings.warn(
                f"The buffer does not store {names}. Give it keep={names} to store them, or "
                f"drop={names} to leave them out without this warning.",
                stacklevel=6,
            )

    def _decide(self, key: Key) -> bool:
        own = _without_next(key)
        if any(name.startswith("_") for name in key) or (len(own) == 1 and own[0] in _MARKS):
            return False
        if self.is_requested(key):
            return True
        if key[0] in _BOOKKEEPING or _is_among(key, self._drop):
            return False
        if key[0] in POLICY_KEYS or key[-1] in (*FLAGS, "is_init"):
            self._untold.add(own)
            return False
        return True


def _as_keys(names: Iterable[NestedKey]) -> set[Key]:
    keys = [unravel_key(name) for name in ([names] if isinstance(names, str) else names)]
    return {_without_next((key,) if isinstance(key, str) else key) for key in keys}


def _without_next(key: Key) -> Key:
    return key[1:] if key[0] == "next" and len(key) > 1 else key


def _is_among(key: Key, chosen: set[Key]) -> bool:
    own = _without_next(key)
    return any(own[:depth] in chosen for depth in range(1, len(own) + 1))
