"""`metrics.jsonl`, and the averages that go into it."""

import json
import math
import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tdrl.errors import StorageError


class MetricsLog:
    """Averages values between rows. Restoring it drops later rows, so that none is doubled."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.latest: dict[str, float] = {}
        self._sums: dict[str, list[float]] = {}
        self._size = 0
        self._started = time.monotonic()

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._started

    def record(self, values: Mapping[str, float]) -> None:
        for name, value in values.items():
            entry = self._sums.setdefault(name, [0.0, 0])
            entry[0] += value
            entry[1] += 1

    def write_row(self, step: int, discard: bool = False) -> dict[str, Any] | None:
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
        self._sums, self.latest = state["sums"], state["latest"]
        self._started -= state["seconds"]
        self._size = min(state["size"], self.path.stat().st_size if self.path.exists() else 0)
        with self.path.open("ab") as file:
            file.truncate(self._size)


def read_metrics(path: Path) -> list[dict[str, Any]]:
    """Without a last line that is still being written."""
    try:
        rows = [json.loads(line) for line in path.read_bytes().split(b"\n")[:-1] if line.strip()]
        if not all(isinstance(row, dict) and {"step", "time"} <= row.keys() for row in rows):
            raise ValueError("a line has no step or no time")
    except (OSError, ValueError, RecursionError) as error:
        raise StorageError(f"{path} is damaged: {error}.") from error
    return rows
