"""The episodes in progress, as columns, so that thousands of envs need no loop."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

_ENTRY = np.dtype(
    [("number", "i8"), ("first", "i8"), ("last", "i8"), ("length", "i8"), ("total_reward", "f8")]
)
_NAMES = _ENTRY.names or ()
_NONE = (-1, 0, 0, 0, 0.0)


class OpenEpisodes:
    """The episode in progress of each stream, which is one env of one source.

    Args:
        episodes: What `to_json` returned.

    Attributes:
        table: Has a slot for each stream that was ever named. `number` is -1 where no episode is in
            progress. `first` and `last` are the positions of an episode's observations so far.
    """

    def __init__(self, episodes: Mapping[str, Mapping[str, Any]] | None = None) -> None:
        episodes = episodes or {}
        entries = [tuple(episode[name] for name in _NAMES) for episode in episodes.values()]
        self.table = np.array(entries, _ENTRY)
        self._slots = {stream: slot for slot, stream in enumerate(episodes)}
        self._sources: dict[tuple[str, int], np.ndarray] = {}

    @property
    def entries(self) -> np.ndarray:
        """A copy of the part of `table` that holds episodes."""
        entries: np.ndarray = self.table[self.table["number"] >= 0]
        return entries

    def slots(self, streams: Iterable[str]) -> np.ndarray:
        """Return the places of streams in `table`, which grows for those that are new."""
        slots = [self._slots.setdefault(stream, len(self._slots)) for stream in streams]
        if missing := len(self._slots) - len(self.table):
            self.table = np.append(self.table, np.array([_NONE] * missing, _ENTRY))
        return np.array(slots, np.int64)

    def slots_of(self, source: str, envs: int) -> np.ndarray:
        """Return the slots of the envs of a source, shape [envs]."""
        if (source, envs) not in self._sources:
            self._sources[source, envs] = self.slots(f"{source}/{env}" for env in range(envs))
        return self._sources[source, envs]

    def newest(self, slots: np.ndarray) -> np.ndarray | None:
        """Return the positions of the newest observations in slots, if all have an episode."""
        return None if -1 in self.table["number"][slots].tolist() else self.table["last"][slots]

    def to_json(self) -> dict[str, dict[str, Any]]:
        """Return the episodes in progress, by their streams."""
        episodes = [dict(zip(_NAMES, entry, strict=True)) for entry in self.table.tolist()]
        pairs = zip(self._slots, episodes, strict=True)
        return {stream: episode for stream, episode in pairs if episode["number"] >= 0}

    def __eq__(self, other: object) -> bool:
        return isinstance(other, OpenEpisodes) and self.to_json() == other.to_json()
