"""`metrics.jsonl`, and the averages that go into it."""

import json
import math
import os
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from tdrl.config.record import note_stop
from tdrl.errors import StorageError
from tdrl.protocols import Observer

if TYPE_CHECKING:
    from tdrl.run.run import Run

Callback = Callable[[Mapping[str, Any]], object]
"""It gets each row of metrics.jsonl. If it returns true, the run ends early, in good order."""


class MetricsLog:
    """Averages values between rows. Restoring it drops later rows, so that none is doubled.

    Attributes:
        latest: The last value that was written under each name.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.latest: dict[str, float] = {}
        self._sums: dict[str, list[float]] = {}
        self._size = 0
        self._started = time.monotonic()

    @property
    def seconds(self) -> float:
        """The time that the run has taken, over all of its starts."""
        return time.monotonic() - self._started

    @property
    def has_values(self) -> bool:
        """Whether anything was recorded since the last row."""
        return bool(self._sums)

    def record(self, values: Mapping[str, float]) -> None:
        """Add values by name. The next row has the mean of each name's values."""
        for name, value in values.items():
            entry = self._sums.setdefault(name, [0.0, 0])
            entry[0] += float(value)
            entry[1] += 1

    def record_each(self, name: str, values: np.ndarray) -> None:
        """Add many values of one name at once, with the same result as one by one."""
        if len(values):
            total, count = self._sums.get(name, (0.0, 0))
            self._sums[name] = [float(np.append(total, values).cumsum()[-1]), count + len(values)]

    def write_row(self, step: int, discard: bool = False) -> dict[str, Any] | None:
        """Append the means as a row, and return it; or None if there are none, or to `discard`."""
        if discard or not self._sums:
            self._sums = {}
            return None
        means = {name: total / count for name, (total, count) in sorted(self._sums.items())}
        self._sums = {}
        self.latest |= means
        values = {name: value if math.isfinite(value) else None for name, value in means.items()}
        row = {"step": step, "time": round(self.seconds, 3), **values}
        try:
            with self.path.open("ab") as file:
                self._size += file.write(f"{json.dumps(row)}\n".encode())
        except OSError as error:
            raise StorageError(f"Cannot write {self.path}: {error.strerror}.") from error
        return row

    def state_dict(self) -> dict[str, Any]:
        """Make the file durable, and return its length with the values not yet written."""
        if self._size:
            with self.path.open("ab") as file:
                os.fsync(file.fileno())
        return {
            "size": self._size,
            "seconds": self.seconds,
            "sums": self._sums,
            "latest": self.latest,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Cut the file back to where it was, and take over the rest of `state`."""
        self._sums, self.latest = state["sums"], state["latest"]
        self._started -= state["seconds"]
        with self.path.open("a+b") as file:
            file.seek(0)
            # Never in mid-line, as it would be if the file had been cut since.
            self._size = file.truncate(file.read(state["size"]).rfind(b"\n") + 1)


class RowWriter(Observer):
    """Writes a row when one is due and after each evaluation, and hands it to the callbacks."""

    def __init__(self, callbacks: Sequence[Callback] = ()) -> None:
        self._callbacks = callbacks

    def on_step(self, run: "Run[Any]") -> None:
        if run.due(run.config.log_every) or run.due(run.config.eval_every) or run.done:
            self._write(run)

    def on_row(self, run: "Run[Any]", row: Mapping[str, Any]) -> None:
        for callback in self._callbacks:
            if callback(row):
                run.stop()

    def on_finish(self, run: "Run[Any]") -> None:
        if run.metrics.has_values:
            self._write(run)
            run.save()
        if run.step < run.config.steps:
            note_stop(run.path, run.step)

    def _write(self, run: "Run[Any]") -> None:
        run.notify("before_row")
        if row := run.metrics.write_row(run.step, discard=run.team.rank > 0):
            run.notify("on_row", row)


def read_metrics(path: Path) -> list[dict[str, Any]]:
    """Return the rows of a `metrics.jsonl`, without a last line that is still being written."""
    try:
        lines = [line for line in path.read_bytes().split(b"\n")[:-1] if line.strip()]
        # A row may follow the stump of one that was cut short.
        rows = [json.loads(line[max(line.rfind(b'{"step": '), 0) :]) for line in lines]
        if not all(isinstance(row, dict) and {"step", "time"} <= row.keys() for row in rows):
            raise ValueError("a line has no step or no time")
    except (OSError, ValueError, RecursionError) as error:
        raise StorageError(f"{path} is damaged: {error}.") from error
    return rows
