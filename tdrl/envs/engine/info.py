"""What an env tells in `info`: whether an episode succeeded, and the entries of `--info`."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from tdrl.errors import EnvError

SUCCESS = "is_success"
"""Counts at an episode's last step, as in Stable-Baselines3 and the Fetch tasks."""
REACHED = "success"
"""Counts at any step, as in Meta-World and the mazes."""
Columns = dict[str, np.ndarray]
Totals = dict[str, list[float]]
"""For each name, the sum of its values and their number. `episodes` counts all that ended."""


def lookup(info: Any, key: str) -> np.ndarray | None:
    """Return an entry of a dict or a TensorDict as floats, or None. Dots lead into nested ones."""
    if not hasattr(info, "get"):
        return None
    value, (first, _, rest) = info.get(key, None), key.partition(".")
    if value is None:
        return lookup(info.get(first, None), rest) if rest else None
    try:
        return np.asarray(value.numpy(force=True) if torch.is_tensor(value) else value, float)
    except (TypeError, ValueError):
        raise EnvError(f"info[{key!r}] is {value!r:.80}, and only numbers can be logged.") from None


class InfoRows(Mapping[str, Any]):
    """An `info` for each env, read as that of a Gymnasium vector env.

    Args:
        rows: The envs' own. A key's values are stacked when it is read, with zeros for the envs
            that lack it, and `_key` marks the others.
        shared: Entries of the whole batch.
    """

    def __init__(self, rows: Sequence[Any], shared: Mapping[str, Any] | None = None) -> None:
        self._rows = [row if isinstance(row, Mapping) else {} for row in rows]
        self._shared = shared or {}

    def __contains__(self, key: Any) -> bool:
        return key in self._shared or any(key in row for row in self._rows)

    def __getitem__(self, key: str) -> Any:
        if key in self._shared:
            return self._shared[key]
        if key not in self:
            if key.startswith("_") and key[1:] in self:
                return np.array([key[1:] in row for row in self._rows])
            raise KeyError(key)
        example = next(row[key] for row in self._rows if key in row)
        if isinstance(example, Mapping):
            return InfoRows([row.get(key) for row in self._rows])
        return np.array([row.get(key, np.zeros_like(example)) for row in self._rows])

    def __iter__(self) -> Iterator[str]:
        return iter(dict.fromkeys(key for row in (self._shared, *self._rows) for key in row))

    def __len__(self) -> int:
        return sum(1 for _ in self)


def vector_lookup(info: Any, key: str, envs: int) -> np.ndarray:
    """Return an entry of a batch's `info` as [envs], with NaN for the envs that lack it."""
    values = lookup(info, key)
    if values is None or not values.size:
        return np.full(envs, np.nan)
    column = values.reshape(envs, -1).mean(1) if values.ndim else np.full(envs, values)
    outer, dot, last = key.rpartition(".")
    given = lookup(info, f"{outer}{dot}_{last}")
    return column if given is None else np.where(given, column, np.nan)


class EpisodeInfo:
    """Sums up the `info` of each env's episode.

    An episode has `success`; and for each key `info/KEY`, the last value, and `info/KEY_mean`, the
    mean of the steps that had one.

    Args:
        keys: The entries to follow, beside those of success.
        read: Gives a key's values in the last frame, [envs], with NaN where it has none.
    """

    def __init__(self, keys: Sequence[str], envs: int, read: Callable[[str], np.ndarray]) -> None:
        self.keys, self._read = tuple(keys), read
        self._last, self._sums, self._counts = np.zeros((3, len(self.keys), envs))
        self._reached = np.full(envs, np.nan)
        self._final: Columns = {}

    def begin(self, envs: np.ndarray) -> None:
        """Start new episodes in these envs."""
        self._sums[:, envs] = self._counts[:, envs] = 0
        self._reached[envs] = np.nan

    def note_success(self) -> None:
        """Take in a frame's `info["success"]`, unless that is no number."""
        with suppress(EnvError, ValueError):
            self._reached = np.fmax(self._reached, self._read(REACHED))

    def step(self) -> None:
        """Take in a frame's values of the keys."""
        for index, key in enumerate(self.keys):
            values = self._read(key)
            given = np.isfinite(values)
            self._last[index, given] = values[given]
            self._sums[index, given] += values[given]
            self._counts[index] += given

    def finish(self, ended: np.ndarray) -> Columns:
        """Return the values of the episodes that `ended`, [envs], marks, with NaN for none."""
        success = self._read(SUCCESS)
        columns = {"success": np.where(np.isnan(success), self._reached, success)}
        counts = np.where(self._counts > 0, self._counts, np.nan)
        for key, last, total, count in zip(self.keys, self._last, self._sums, counts, strict=True):
            columns[f"info/{key}"] = np.where(count > 0, last, np.nan)
            columns[f"info/{key}_mean"] = total / count
        for name, column in columns.items():
            self._final[name] = np.where(ended, column, self._final.get(name, np.nan))
        return {name: column[ended] for name, column in columns.items()}

    def of_last_episode(self, env: int) -> dict[str, float]:
        """Return the values of the episode that an env ended last."""
        return {name: float(x[env]) for name, x in self._final.items() if np.isfinite(x[env])}


class InfoTotals:
    """Adds up the values of finished episodes, until a logger takes them."""

    def __init__(self) -> None:
        self._totals: Totals = {}

    def add(self, episodes: int, columns: Columns) -> None:
        """Take in so many episodes, with their values under each name. NaN is left out."""
        if episodes:
            self.merge({"episodes": [0.0, episodes]})
        for name, column in columns.items():
            if (given := column[np.isfinite(column)]).size:
                self.merge({name: [float(given.sum()), given.size]})

    def merge(self, totals: Totals) -> None:
        """Take in what another one's `take` returned."""
        for name, (total, count) in totals.items():
            before = self._totals.get(name, [0.0, 0])
            self._totals[name] = [before[0] + total, before[1] + count]

    def take(self) -> Totals:
        """Return the totals since the last call."""
        totals, self._totals = self._totals, {}
        return totals


def are_totals(data: Any, most: int) -> bool:
    """Tell whether JSON values are `Totals`, of from 1 to `most` episodes under each name."""
    return isinstance(data, dict) and all(
        isinstance(pair, list) and [*map(type, pair)] == [float, int] and 0 < pair[1] <= most
        for pair in data.values()
    )


def by_name(episodes: Sequence[Mapping[str, float]]) -> dict[str, list[float]]:
    """Return the episodes' values under each name. One that told of no success had none."""
    names = dict.fromkeys(name for episode in episodes for name in episode)
    filled = [{"success": 0.0, **episode} for episode in episodes]
    return {name: [episode[name] for episode in filled if name in episode] for name in names}
