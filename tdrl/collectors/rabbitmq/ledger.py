"""Which batches each worker has delivered, so that none counts twice."""

import copy
from typing import Any

_MAX_MISSING = 100


class Ledger:
    """Records the batch numbers of each worker. It remembers the last 100 that each skipped."""

    def __init__(self) -> None:
        self._workers: dict[str, dict[str, Any]] = {}
        self._sources = 0

    @property
    def steps(self) -> list[int]:
        """The steps of each worker, in the order in which they were first heard."""
        return [entry["steps"] for entry in self._workers.values()]

    def has(self, worker: int, number: int) -> bool:
        """Tell whether this worker's batch of this number was entered before."""
        entry = self._workers.get(str(worker))
        return entry is not None and number < entry["next"] and number not in entry["missing"]

    def enter(self, worker: int, number: int, steps: int) -> int:
        """Record a batch, and return its source, which only consecutive batches share."""
        fresh = {"next": 0, "missing": [], "steps": 0, "source": None}
        entry = self._workers.setdefault(str(worker), fresh)
        entry["steps"] += steps
        if number < entry["next"]:
            entry["missing"].remove(number)
            return self._new_source()
        if number > entry["next"] or entry["source"] is None:
            skipped = range(entry["next"], number)[-_MAX_MISSING:]
            entry["missing"] = [*entry["missing"], *skipped][-_MAX_MISSING:]
            entry["source"] = self._new_source()
        entry["next"] = number + 1
        return int(entry["source"])

    def state_dict(self) -> dict[str, Any]:
        """Return a copy of the records, as JSON values."""
        return {"workers": copy.deepcopy(self._workers), "sources": self._sources}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore what `state_dict` returned."""
        self._workers, self._sources = copy.deepcopy(state["workers"]), state["sources"]

    def _new_source(self) -> int:
        self._sources += 1
        return self._sources
