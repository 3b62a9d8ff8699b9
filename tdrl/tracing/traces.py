"""The traces of one function: one for each state of Python that it has met."""

from collections import Counter
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from operator import is_
from typing import Any, Generic, Protocol, TypeVar

import torch
from tensordict.nn import composite_lp_aggregate
from tensordict.nn.probabilistic import interaction_type
from torch import UntypedStorage

from tdrl.internals.compiler import GLOBAL_MODULE_HOOKS, fp32_precision
from tdrl.tracing.reading import Reads
from tdrl.tracing.rehearsal import Rehearsal
from tdrl.tracing.snapshot import Snapshot
from tdrl.tracing.tape import UntraceableError

MOST_KEPT = 16
FREE_RETRACES = 3
"""After this many new traces for changes to one value, the next state has to last first."""
CALM = 1000
"""A value that has stayed for this many runs starts afresh."""
_VALUES_PER_RUN = 2000  # walking this many takes about as long as an untraced run


class Rebindable(Protocol):
    """A trace that can be pointed at other memory."""

    def rebind(self, moved: Mapping[UntypedStorage, UntypedStorage], /) -> None:
        """Use other memory from now on. `moved` maps storages of the recording to their heirs."""


Trace = TypeVar("Trace", bound=Rebindable)


@dataclass
class _Entry(Generic[Trace]):
    trace: Trace | str  # or why there can be none
    snapshot: Snapshot  # keeps alive the objects whose identities are in the key
    recorded: list[UntypedStorage]
    bound: list[UntypedStorage]


class Traces(Generic[Trace]):
    """Finds the trace that is right for the present state, and makes it if there is none.

    Attributes:
        roots: What the function is given, by name. Its owner keeps them up to date.
        reads: The names that the function has been seen to mention.
        snapshot: The state as it was last seen.
        made: How many traces have been made.
        cause: The path of the value whose change was last seen.
    """

    def __init__(self) -> None:
        self.roots: dict[str, Any] = {}
        self.reads = Reads()
        self.snapshot: Snapshot | None = None
        self.made = 0
        self.cause: str | None = None
        self._entries: dict[Hashable, _Entry[Trace]] = {}
        self._entry: _Entry[Trace] | None = None
        self._key: Hashable = None
        self._hash = 0
        self._found_for: list[Any] = []
        self._runs = self._next_look = 0
        self._refusal: str | None = None
        self._met: Counter[int] = Counter()  # how often each state without a trace has come up
        self._retraces: Counter[str | None] = Counter()
        self._changed_at: dict[str | None, int] = {}

    def set(self, name: str, value: object) -> None:
        """Set a root that counts by its value, and not by its identity."""
        if self.roots.get(name) != value:
            self.roots[name] = value

    def count(self, runs: int) -> None:
        """Count runs of the trace that was last found, for which `find` was not called."""
        self._runs += runs

    def has_same_roots(self) -> bool:
        """Return whether the roots are the objects for which a trace was last found."""
        return all(map(is_, self.roots.values(), self._found_for))

    def is_current(self) -> bool:
        """Return whether the trace that was last found is still right, just as it is."""
        self.set("torch's settings", _settings())
        return self.snapshot is not None and self.snapshot.holds() and not self.snapshot.has_moved()

    def find(self, make: Callable[[Rehearsal], Trace], device: torch.device, runs: int) -> Trace:
        """Return the trace for the present state.

        Args:
            make: Makes a trace, if one is needed.
            runs: How many runs it is wanted for; 0 if they have been counted before.

        Raises:
            UntraceableError: If the function has to run as it is for now.
        """
        self._runs += runs
        if self._runs < self._next_look:
            raise UntraceableError(self._waiting())
        if not self.is_current():
            self._look()
        entry = self._entry or self._make(make, device, runs)
        if isinstance(entry.trace, str):
            self._refusal = entry.trace
            raise UntraceableError(entry.trace)
        self._refusal, self._found_for = None, list(self.roots.values())
        return entry.trace

    def discard(self, cause: str) -> None:
        """Forget the trace that was last found, since it proved wrong."""
        self._entries.pop(self._key, None)
        self._entry, self._refusal = None, f"{cause} has changed"
        self._blame(cause)

    def _look(self) -> None:
        before = self.snapshot
        if not (before is not None and before.holds() and before.follow()):
            snapshot = self._take_snapshot()
            if before is not None and (path := snapshot.difference(before)):
                self._blame(path)
            self._entry = self._entries.get(self._key)
        entry, storages = self._entry, list(self.snapshot.storages)  # type: ignore[union-attr]
        if entry is not None and not isinstance(entry.trace, str) and entry.bound != storages:
            entry.trace.rebind(dict(zip(entry.recorded, storages, strict=True)))
            entry.bound = storages

    def _take_snapshot(self) -> Snapshot:
        self.snapshot = Snapshot(self.roots, self.reads)
        self._key = tuple(self.snapshot.tokens)
        self._hash = hash(self._key)
        return self.snapshot

    def _blame(self, cause: str) -> None:
        if self._runs - self._changed_at.get(cause, 0) >= CALM:
            del self._retraces[cause]
        self.cause, self._changed_at[cause] = cause, self._runs

    def _make(self, make: Callable[[Rehearsal], Trace], device: torch.device, runs: int) -> Any:
        assert self.snapshot is not None
        excess = self._retraces[self.cause] - FREE_RETRACES
        if len(self._met) > CALM:
            self._met.clear()
        self._met[self._hash] += 1 if runs else 0
        if excess >= 0 and self._met[self._hash] <= 2 << excess:
            self._changed_at[self.cause] = self._runs
            self._next_look = self._runs + len(self.snapshot.tokens) // _VALUES_PER_RUN
            raise UntraceableError(self._waiting())
        del self._met[self._hash]
        self._retraces[self.cause] += 1
        trace: Trace | str
        try:
            if any(GLOBAL_MODULE_HOOKS):
                raise UntraceableError("there is a hook on all modules")
            if torch.is_autocast_enabled(device.type):
                raise UntraceableError("autocast is on")
            trace = make(Rehearsal(self.roots, self.reads, device))
            self.made += 1
        except UntraceableError as error:
            trace = str(error)
        snapshot = self._take_snapshot()  # with the names that the rehearsal has brought up
        self._entry = _Entry(trace, snapshot, list(snapshot.storages), list(snapshot.storages))
        self._entries[self._key] = self._entry
        if len(self._entries) > MOST_KEPT:
            del self._entries[next(iter(self._entries))]
        return self._entry

    def _waiting(self) -> str:
        return self._refusal or f"{self.cause} keeps changing"


def _settings() -> Hashable:
    """What torch and TorchRL keep for a whole thread or process."""
    modes = torch.is_grad_enabled(), torch.is_autocast_enabled("cpu"), torch.is_autocast_enabled()
    sampling = interaction_type(), composite_lp_aggregate(nowarn=True)
    precisions = fp32_precision("mkldnn", "matmul"), fp32_precision("cuda", "matmul")
    return *modes, *sampling, *precisions, torch.get_default_dtype(), any(GLOBAL_MODULE_HOOKS)
