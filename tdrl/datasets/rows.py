"""Rows of a log under D4RL's keys, and how they pair up into steps."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from tdrl.errors import StorageError

Rows = dict[str, np.ndarray]
"""Consecutive rows by key, each [rows, ...]. The key `place` says where each is in its file.

An observation of several arrays has a key for each, such as `observations/speed`.
"""
Columns = Mapping[str, Sequence[str]]
"""What a file calls the keys, where that is not their own name."""

REQUIRED = ("observations", "actions", "rewards")
IMAGES = ("pixels", *(f"pixels_{number}" for number in range(1, 16)))
"""Images beside `observations`, as an export has them."""
OBSERVED = ("observations", "action_masks", "privileged", *IMAGES)
"""What is known before an action. With `next_` in front, each is what is known after it."""
NUMBERS = (*OBSERVED, *(f"next_{key}" for key in OBSERVED), "actions", "rewards", "costs")
FLAGS = ("terminals", "timeouts", "episode_starts")
SCALARS = (*FLAGS, "rewards", "episode")
KEYS = (*NUMBERS, *FLAGS, "episode")
ALIASES = {
    "observations": ("obs", "observation"),
    "next_observations": ("next_obs", "next_observation"),
    "actions": ("action",),
    "rewards": ("reward",),
    "terminals": ("terminated", "terminations", "terminal"),
    "timeouts": ("truncated", "truncations", "timeout"),
    "episode_starts": ("episode_start", "is_first"),
}
"""Other usual names, which count if the key's own is absent. `done` could mean either ending."""


def flag_of(key: str) -> str:
    """Return the flag that names a key's columns."""
    return "--" + key.replace("_", "-")


def ways_to_name(key: str) -> str:
    """Return what a user can give where a key's columns are not found."""
    return "--rewards, or give --no-rewards" if key == "rewards" else flag_of(key)


@dataclass
class Log:
    """An open file of rows.

    Attributes:
        unit: What a `place` counts: a "row", from 0, or a "line", from 1.
        size: At least the number of its rows.
        chunks: Reads its rows from the start, a bounded number at a time.
        titles: For each key that it has, the names of the columns, or of the array.
        unused: The columns or arrays that are not read.
        origin: The JSON text that an export has left with it, if there is any.
        groups: The names of the groups, if each episode has one. `episode` is a place in them.
    """

    path: Path
    unit: str
    size: int
    chunks: Callable[[], Iterator[Rows]]
    titles: dict[str, list[str]]
    unused: list[str] = field(default_factory=list)
    origin: str | None = None
    groups: Sequence[str] = ()

    def refuse_where(self, wrong: np.ndarray, rows: Rows, key: str, why: str) -> None:
        """Raise `StorageError` at the first number of `rows[key]` for which `wrong` is true."""
        if not wrong.any():
            return
        table = wrong.reshape(len(wrong), -1)
        row, column = divmod(int(table.argmax()), table.shape[1])
        titles, value = self.titles[key], rows[key].reshape(table.shape)[row, column]
        name = titles[column] if len(titles) == table.shape[1] else f"{titles[0]}[{column}]"
        name = f"{self.groups[rows['episode'][row]]}/{name}" if self.groups else name
        raise StorageError(
            f"In {self.unit} {rows['place'][row]} of {self.path}, {name!r} is {value!s}, {why}"
        )

    def checked(self) -> Iterator[Rows]:
        """Yield the chunks with finite float32 numbers and boolean flags, or name a row without."""
        for rows in self.chunks():
            numbers = [key for key in rows if key.partition("/")[0] in NUMBERS]
            for key in (key for key in numbers if rows[key].dtype.kind == "f"):
                with np.errstate(over="ignore"):
                    values = rows[key].astype(np.float32, copy=False)
                why = "which is no finite float32. Mend that, or remove its episode."
                self.refuse_where(~np.isfinite(values), rows, key, why)
                rows[key] = values
            for key in FLAGS:
                values = rows.get(key, np.zeros(len(rows["place"]), bool))
                self.refuse_where((values != 0) & (values != 1), rows, key, "and must be 0 or 1.")
                rows[key] = values.astype(bool)
            yield rows


def as_steps(chunks: Iterable[Rows]) -> Iterator[Rows]:
    """Give each row its `next_observations`, and a flag wherever its episode ends.

    An episode ends at a flag, before a start, at a change of `episode`, at the last row, and
    where the next observation is not the following row's. In a log without next observations, the
    last row of an episode that has not terminated only completes the step before it.
    """
    waiting: Rows = {}
    for rows in chunks:
        rows = {k: np.concatenate([waiting[k], v]) for k, v in rows.items()} if waiting else rows
        yield _pair(rows, max(len(rows["place"]) - 2, 0))  # a row's fate hangs on the next two
        waiting = {key: values[-2:] for key, values in rows.items()}
    if waiting:
        yield _pair(waiting, len(waiting["place"]))


def _pair(rows: Rows, count: int) -> Rows:
    """Return the steps among the first `count` rows."""
    observed, terminals = [key for key in OBSERVED if key in rows], rows["terminals"]
    ends = terminals | rows["timeouts"]
    ends[-1] = True
    if "episode" in rows:
        ends[:-1] |= rows["episode"][:-1] != rows["episode"][1:]
    if "episode_starts" in rows:
        ends[:-1] |= rows["episode_starts"][1:]
    steps = dict(rows)
    if f"next_{observed[0]}" in rows:
        is_step = np.ones_like(ends)
        for key in observed:
            jumps = rows[f"next_{key}"][:-1] != rows[key][1:]
            ends[:-1] |= jumps.any(tuple(range(1, jumps.ndim)))
    else:
        # Nothing is bootstrapped from what follows a termination, so any observation will do.
        steps |= {f"next_{key}": rows[key][np.arange(len(ends)) + ~ends] for key in observed}
        is_step = terminals | ~ends
        ends[:-1] |= ~is_step[1:]
    steps["timeouts"] = rows["timeouts"] | (ends & ~terminals)
    return {key: values[:count][is_step[:count]] for key, values in steps.items()}
