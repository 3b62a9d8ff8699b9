"""A buffer's episodes as a sequence."""

import copy
import os
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, Self, overload

import numpy as np
import torch
from tensordict import TensorDictBase

from tdrl.buffers.rewards import RewardFunction
from tdrl.buffers.storage import EpisodeStorage
from tdrl.buffers.storage.manifest import Field
from tdrl.buffers.storage.origin import DataOrigin
from tdrl.errors import StorageError
from tdrl.spaces import History

if TYPE_CHECKING:
    from tdrl.buffers.episodic import EpisodicBuffer

_BLOCK_BYTES = 4 << 20


class Episodes(Sequence[TensorDictBase]):
    """The episodes that a buffer held when this was made, oldest first.

    Each is read and checked on access, as a TensorDict of shape [time]. A slice gives a list of
    them. A mask, or an array of places, gives those episodes as another `Episodes`.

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
        finished = ~np.isin(numbers, manifest.open_episodes.entries["number"])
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

    def __repr__(self) -> str:
        return f"Episodes({len(self)} with {self.lengths.sum()} steps)"

    @property
    def origin(self) -> DataOrigin:
        """The task that they are from."""
        return self._storage.ring.origin

    @property
    def fields(self) -> list[Field]:
        """The key, dtype and shape of each stored entry."""
        return list(self._storage.ring.manifest.fields)

    @overload
    def __getitem__(self, index: int) -> TensorDictBase: ...
    @overload
    def __getitem__(self, index: slice) -> list[TensorDictBase]: ...
    @overload
    def __getitem__(self, index: np.ndarray | torch.Tensor | Sequence[int]) -> Self: ...
    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[position] for position in range(len(self))[index]]
        places = index.numpy(force=True) if isinstance(index, torch.Tensor) else np.asarray(index)
        if places.ndim:
            return self._select(places)
        number = int(self._numbers[places])
        self._require_held(number)
        rows = self._storage.ring.verified_rows_of(number)[:-1]
        return self._storage.read(rows, with_episode=True).refine_names("time")

    def blocks(self, history: History | None = None) -> Iterator[TensorDictBase]:
        """Yield all steps in order, a few megabytes at a time, which is quick for any episodes.

        A block has the shape [steps], and may end within an episode. The last step of an episode
        in progress comes as truncated. With a `history`, the observations hold that.
        """
        ring = self._storage.ring
        if not len(self):
            return
        row_bytes = sum(column.row_bytes for column in ring.row_columns)
        size = max(_BLOCK_BYTES // (row_bytes * (history.length if history else 1)), 1)
        # Episodes that begin near each other, and in order, are found in one scan.
        apart = np.diff(ring.records(self._numbers)["first"] // size) != 0
        cuts = np.flatnonzero(apart | (np.diff(self._numbers) <= 0)) + 1
        for numbers in np.split(self._numbers, cuts):
            self._require_held(int(numbers[0]))
            rows = ring.verified_steps_of(numbers)
            ends = np.zeros(len(rows), bool)
            ends[ring.records(numbers)["length"].cumsum() - 1] = True
            for start in range(0, len(rows), size):
                part = rows[start : start + size]
                block = self._storage.read(part, history=history, with_episode=True)
                after, last = block["next"], torch.from_numpy(ends[start : start + size, None])
                after["truncated"] |= last & ~after["done"]
                after["done"] = last
                yield block

    def write(
        self,
        path: str | os.PathLike[str],
        rewards: RewardFunction | None = None,
        *,
        name: str | None = None,
    ) -> "EpisodicBuffer":
        """Write these episodes as a new buffer with the same origin, and return that for reading.

        Args:
            path: A new folder. It appears only once it is complete.
            rewards: Gets each episode, of shape [time], and returns its new rewards, [time].
            name: What the new buffer's origin calls that function. If None, it is the function's
                name with a digest of its code.
        """
        from tdrl.buffers.transfer import write_episodes  # which builds on this module

        return write_episodes(self, path, rewards, name)

    def _select(self, places: np.ndarray) -> Self:
        is_mask = places.dtype == bool
        if places.ndim > 1 or (is_mask and len(places) != len(self)):
            raise IndexError(
                f"A mask needs one value for each of the {len(self)} episodes, and this has the "
                f"shape {list(places.shape)}."
            )
        chosen = copy.copy(self)
        for name in ("_numbers", "ids", "lengths", "returns", "finished"):
            setattr(chosen, name, getattr(self, name)[places if places.size else slice(0)])
        return chosen

    def _require_held(self, number: int) -> None:
        ring = self._storage.ring
        if number < ring.manifest.first_episode:
            raise StorageError(
                f"Episode {ring.episode_id(number)} was evicted after episodes() was called."
            )
        ring.record_open_episodes()
