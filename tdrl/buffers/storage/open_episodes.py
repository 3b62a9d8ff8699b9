"""The episodes in progress, as columns, so that thousands of envs need no loop."""

from collections.abc import Iterable, Iterator, Mapping, MutableMapping
from dataclasses import dataclass

import numpy as np

_ENTRY = np.dtype(
    [("number", "i8"), ("first", "i8"), ("last", "i8"), ("length", "i8"), ("total_reward", "f8")]
)
_NONE = (-1, 0, 0, 0, 0.0)


@dataclass
class OpenEpisode:
    """An episode in progress. `first` and `last` are the positions of its observations so far."""

    number: int
    first: int
    last: int
    length: int = 0
    total_reward: float = 0.0


class OpenEpisodes(MutableMapping[str, OpenEpisode]):
    """Maps each stream, which is one env of one source, to a copy of its episode in progress.

    Attributes:
        table: Has `OpenEpisode`'s fields, in one slot for each stream that was ever named. The
            number is -1 where no episode is in progress.
    """

    def __init__(self, episodes: Mapping[str, OpenEpisode] | None = None) -> None:
        self.table = np.zeros(0, _ENTRY)
        self._slots: dict[str, int] = {}
        self._sources: dict[tuple[str, int], np.ndarray] = {}
        self.slots(episodes or ())
        self.update(episodes or {})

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

    def __getitem__(self, stream: str) -> OpenEpisode:
        episode = OpenEpisode(*self.table[self._slots[stream]].item())
        if episode.number < 0:
            raise KeyError(stream)
        return episode

    def __setitem__(self, stream: str, episode: OpenEpisode) -> None:
        (slot,) = self.slots([stream])
        self.table[slot] = tuple(vars(episode).values())

    def __delitem__(self, stream: str) -> None:
        self.table[self._slots[stream]] = _NONE

    def __iter__(self) -> Iterator[str]:
        numbers = self.table["number"].tolist()
        return (stream for stream, slot in self._slots.items() if numbers[slot] >= 0)

    def __len__(self) -> int:
        return len(self.entries)
