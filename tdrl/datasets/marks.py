"""The columns of a log that mark its episodes under names that tdrl does not read by itself."""

import re
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from tdrl.datasets.rows import Log, Rows, flag_of
from tdrl.errors import StorageError, TdrlError

_UNITS = "ep|episode|trial|traj|trajectory|demo|rollout"
_DONE = r"(is_)?dones?"
_START = rf"({_UNITS})_starts?|(is_)?(first|init)|new_episode"
_LABEL = rf"({_UNITS})(_?(id|idx|index|no|num|number))?s?|run_?(id|idx|index|no|num|number)"
_ANY = rf"(.*_)?({_UNITS}|done|reset|start|first|last|is_init|step_type)s?(_.*)?|{_LABEL}"
_COUNTER = r"((episode|ep|time)_?)?step(_?(id|idx|index|count))?|frame_index"
_BOUNDARIES = {"episode", "episode_starts", "next_observations"}


def is_unmarked(rows: Log) -> bool:
    """Tell whether nothing that is read marks episodes."""
    return not (rows.groups or _keys(rows) & {*_BOUNDARIES, "terminals", "timeouts"})


def refuse_unread_marks(rows: Log) -> None:
    """Refuse a log whose steps would cross a reset, or lose a termination, for an unread column."""
    keys, patterns = _keys(rows), [_ANY] if is_unmarked(rows) else []
    if not (rows.groups or keys & _BOUNDARIES or keys >= {"terminals", "timeouts"}):
        patterns += [_START, _LABEL, _DONE]
    if "terminals" not in keys and not rows.groups:
        patterns += [_DONE, "is_terminal"]
    if patterns and (mark := _first(rows.unused, "|".join(patterns))):
        raise TdrlError(
            f"In {rows.path}, {mark!r} may mark episodes. Name it with --episode, "
            "--episode-starts, --terminals or --timeouts; or give --one-episode."
        )
    for key in ("terminals", "timeouts", "episode"):
        if start := _first(rows.titles.get(key, []), _START):
            raise TdrlError(
                f"In {rows.path}, {start!r} marks first rows, so {flag_of(key)} would give steps "
                "across resets. Name it with --episode-starts."
            )


def with_true_terminals(rows: Log) -> Log:
    """Beside `timeouts`, a column `done` is true at both endings, and a terminal at the others."""
    if "timeouts" not in rows.titles or not _first(rows.titles.get("terminals", []), _DONE):
        return rows

    def chunks() -> Iterator[Rows]:
        for chunk in rows.chunks():
            yield chunk | {"terminals": chunk["terminals"] * (chunk["timeouts"] == 0)}

    return replace(rows, chunks=chunks)


def step_counter(rows: Log) -> str | None:
    """Return the unread column that counts steps, in a log with no other marks."""
    return _first(rows.unused, _COUNTER) if is_unmarked(rows) else None


def by_counter(rows: Log) -> Log:
    """Take what was read as `episode` for a count of steps, which goes back at each reset."""

    def chunks() -> Iterator[Rows]:
        before = -np.inf
        for chunk in rows.chunks():
            try:
                counts = chunk.pop("episode").astype(float)
            except ValueError:
                raise StorageError(
                    f"In {rows.path}, {rows.titles['episode'][0]!r} is no count of steps. Name "
                    "the column that marks episodes, or give --one-episode."
                ) from None
            yield chunk | {"episode_starts": np.diff(counts, prepend=before) < 0}
            before = counts[-1]

    return replace(rows, chunks=chunks)


def _keys(rows: Log) -> set[str]:
    return {key.partition("/")[0] for key in rows.titles}


def _first(names: list[str], pattern: str) -> str | None:
    fits = re.compile(pattern).fullmatch
    words = re.compile(r"(?<=[a-z])(?=[A-Z\d])|\W+").sub
    return next((name for name in names if fits(words("_", name[:100]).lower())), None)
