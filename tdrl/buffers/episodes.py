"""A buffer's episodes as a sequence."""

from collections.abc import Sequence
from typing import Any, overload

import numpy as np
from tensordict import TensorDictBase

from tdrl.buffers.storage import EpisodeStorage
from tdrl.errors import StorageError


class Episodes(Sequence[TensorDictBase]):
    """The episodes that a buffer held when this was made, oldest first.

    Each is read and checked on access, as a TensorDict of shape [time].

    Args:
        storage: The buffer's storage.
        finished_only: Whether to leave out the episodes in progress.

    Attributes:
        ids: Shape [episodes]. An id is never used twice in a buffer.
        lengths: Shape [episodes]. The number of steps.
        returns: Shape [episodes]. The undiscounted sum of rewards.
        finished: Shape [episodes]. False for an episode in progress.
    """

    def __init__(self, storage: EpisodeStorage, finished_only: bool = False) -> None:
        self._storage = storage
        ring, manifest = storage.ring, storage.ring.manifest
        numbers = np.arange(manifest.first_episode, manifest.next_episode)
        finished = ~np.isin(
            numbers, [episode.number for episode in manifest.open_episodes.values()]
        )
        chosen = finished if finished_only else slice(None)
        records = ring.all_records()[chosen]
        ring.check_not_overwritten()
        self._numbers = numbers[chosen]
        self.ids: np.ndarray = ring.episode_id(self._numbers)
        self.lengths: np.ndarray = records["length"].astype(np.int64)
        self.returns: np.ndarray = records["return"].copy()
        self.finished: np.ndarray = finished[chosen]

    def __len__(self) -> int:
        return len(self._numbers)

    @overload
    def __getitem__(self, index: int) -> TensorDictBase: ...
    @overload
    def __getitem__(self, index: slice) -> list[TensorDictBase]: ...
    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return [self[position] for position in range(len(self))[index]]
        ring, number = self._storage.ring, int(self._numbers[index])
        if number < ring.manifest.first_episode:
            raise StorageError(
                f"Episode {self.ids[index]} was evicted after episodes() was called."
            )
        ring.record_open_episodes()
        episode = self._storage.read(ring.verified_rows_of(number)[:-1], with_episode=True)
        return episode.refine_names("time")
