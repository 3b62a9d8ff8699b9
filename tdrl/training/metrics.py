"""`metrics.jsonl`, and the averages that go into it."""

import json
import math
import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from tensordict import TensorDictBase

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

    def write_row(self, step: int) -> None:
        if not self._sums:
            return
        means = {name: total / count for name, (total, count) in sorted(self._sums.items())}
        self._sums = {}
        self.latest |= means
        values = {name: value if math.isfinite(value) else None for name, value in means.items()}
        line = json.dumps({"step": step, "time": round(self.seconds, 3), **values}) + "\n"
        try:
            with self.path.open("ab") as file:
                self._size += file.write(line.encode())
        except OSError as error:
            raise StorageError(f"Cannot write {self.path}: {error.strerror}.") from error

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


class EpisodeTracker:
    """Adds up each env's rewards and costs across batches of [envs, time]."""

    def __init__(self) -> None:
        self._running: list[list[float]] = []

    def finished_in(self, batch: TensorDictBase) -> list[list[float]]:
        """The return, the number of decisions and the costs of each episode that ends here."""
        after, shape = batch.get("next"), (-1, batch.shape[-1])
        dones = after.get("done").numpy(force=True).reshape(shape)
        columns = [after.get("reward").numpy(force=True), np.ones(dones.shape)]
        columns += [after.get("cost").numpy(force=True)] if "cost" in after else []
        steps = np.concatenate([column.reshape(*dones.shape, -1) for column in columns], axis=-1)
        sums = steps.cumsum(1)
        counted = -np.array(self._running) if self._running else np.zeros_like(sums[:, 0])
        finished = []
        for env, end in zip(*dones.nonzero(), strict=True):
            finished.append((sums[env, end] - counted[env]).tolist())
            counted[env] = sums[env, end]
        self._running = (sums[:, -1] - counted).tolist()
        return finished

    def forget(self, envs: list[int]) -> None:
        for env in envs if self._running else ():
            self._running[env] = [0.0] * len(self._running[env])

    def state_dict(self) -> dict[str, Any]:
        return {"running": self._running}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._running = state["running"]


def read_metrics(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_text().splitlines()]
