"""`metrics.jsonl`, and the averages that go into it."""

import json
import math
import os
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import reduce
from operator import add
from pathlib import Path
from typing import Any

import numpy as np

from tdrl.config.record import add_to_config
from tdrl.errors import StorageError
from tdrl.protocols import Observer, RunView

Callback = Callable[[Mapping[str, Any]], object]
"""It gets each row of metrics.jsonl. If it returns true, the run ends early, in good order."""
Point = tuple[int, float, float]
"""A step, the seconds until then, and a metric's value."""
MAX_POINTS = 2_000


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

    @property
    def means(self) -> dict[str, float]:
        """What a row would hold if it were written now."""
        return {name: total / count for name, (total, count) in sorted(self._sums.items())}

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
            self._sums[name] = [reduce(add, values.tolist(), total), count + len(values)]

    def write_row(self, step: int, discard: bool = False) -> dict[str, Any] | None:
        """Append the means as a row, and return it; or None if there are none, or to `discard`."""
        means, self._sums = self.means, {}
        if discard or not means:
            return None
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
            whole = 0  # never in mid-line, as it would be if the file had been cut since
            file.seek(0)
            for line in file:
                if not line.endswith(b"\n") or whole + len(line) > state["size"]:
                    break
                whole += len(line)
            self._size = file.truncate(whole)


class CallbackObserver(Observer):
    """Hands each row to a callback, and stops the run if that returns true."""

    def __init__(self, callback: Callback) -> None:
        self._callback = callback

    def on_row(self, run: RunView, row: Mapping[str, Any]) -> None:
        if self._callback(row):
            run.stop()


class RowWriter(Observer):
    """Writes a row when one is due and after each evaluation."""

    def on_step(self, run: RunView) -> None:
        if run.due(run.config.log_every) or run.due(run.config.eval_every) or run.done:
            self.write(run)

    def on_finish(self, run: RunView) -> None:
        if run.metrics.has_values:
            self.write(run)
            run.save()
        if run.step < run.config.steps:
            add_to_config(run.path, stopped_at=run.step)

    def write(self, run: RunView) -> None:
        """Write a row now, if anything was recorded."""
        run.notify("before_row")
        if row := run.metrics.write_row(run.step, discard=run.rank > 0):
            run.notify("on_row", row)


class Outline:
    """A log of any length in bounded memory: each metric's last value, and its thinned curve.

    Attributes:
        step: That of the last row, or 0.
        seconds: That row's time.
    """

    def __init__(self, rows: Iterable[Mapping[str, Any]]) -> None:
        self.step, self.seconds = 0, 0.0
        self._last: dict[str, Point] = {}
        self._curves: dict[str, list[Point]] = defaultdict(list)
        counts, strides = dict[str, int](), dict[str, int]()
        for row in rows:
            self.step, self.seconds = int(row["step"]), row["time"]
            for key, value in row.items():
                if key in ("step", "time") or not isinstance(value, int | float):
                    continue
                self._last[key] = point = (self.step, self.seconds, value)
                counts[key] = count = counts.get(key, -1) + 1
                if count % strides.get(key, 1) == 0:
                    (curve := self._curves[key]).append(point)
                    if len(curve) > MAX_POINTS:
                        del curve[1::2]
                        strides[key] = 2 * strides.get(key, 1)

    @property
    def names(self) -> list[str]:
        """The metrics that have a value."""
        return list(self._last)

    def points(self, key: str) -> list[Point]:
        """Return a metric's values, evenly thinned past `MAX_POINTS`, with the first and last."""
        curve = self._curves.get(key, [])
        return curve if not curve or curve[-1] is self._last[key] else [*curve, self._last[key]]


def read_metrics(path: Path) -> Iterator[dict[str, Any]]:
    """Yield the rows of a `metrics.jsonl`, without a last line that is still being written."""
    try:
        with path.open("rb") as file:
            for line in file:
                if line.endswith(b"\n") and not line.isspace():
                    # A row may follow the stump of one that was cut short.
                    row = json.loads(line[max(line.rfind(b'{"step": '), 0) :])
                    if not (isinstance(row, dict) and _has_place(row)):
                        raise ValueError("a line has no step or no time")
                    yield row
    except (OSError, ValueError, RecursionError) as error:
        raise StorageError(f"{path} is damaged: {error}.") from error


def _has_place(row: dict[str, Any]) -> bool:
    return all(isinstance(row.get(key), int | float) for key in ("step", "time"))
