"""Rows of the ring, read as transitions."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torchrl.data import LazyMemmapStorage

from tdrl.buffers.manifest import Key
from tdrl.buffers.mirror import Mirror
from tdrl.buffers.ring import Ending, Ring
from tdrl.errors import StorageError

_SUMMED = (("next", "reward"), ("next", "cost"))
_OPEN, _TRUNCATED, _TERMINATED = Ending.OPEN.value, Ending.TRUNCATED.value, Ending.TERMINATED.value


class EpisodeStorage(LazyMemmapStorage):
    """A `LazyMemmapStorage` whose files outlive it. It is indexed episode by episode."""

    def __init__(self, ring: Ring) -> None:
        # `compilable` keeps TorchRL's counters as plain numbers instead of shared memory.
        super().__init__(
            ring.manifest.capacity, scratch_dir=ring.folder, auto_cleanup=False, compilable=True
        )
        self.ring = ring
        self.initialized = True
        self._order: tuple[object, np.ndarray] = None, np.zeros(0, np.int64)
        self._previous: np.ndarray | None = None
        self._mirror: Mirror | None = None

    def __len__(self) -> int:
        return self.ring.manifest.steps

    def get(self, index: Any) -> TensorDictBase:
        manifest = self.ring.manifest
        state = manifest.commit, manifest.tail, manifest.head
        if self._order[0] != state:
            rows = self.step_rows()
            self._order = state, rows[self.ring.owner.array.take(rows).argsort(kind="stable")]
        index = index.cpu().numpy() if isinstance(index, torch.Tensor) else index
        return self.read(np.asarray(self._order[1][index]), with_episode=True)

    def set(self, *_: Any, **__: Any) -> None:
        raise StorageError("Stored steps cannot be changed: use add, extend or add_episode.")

    def cleanup(self) -> bool:
        return False  # the parent's would delete the folder

    def _empty(self) -> None:
        self.forget()

    def step_rows(self) -> np.ndarray:
        """The rows of all steps, in the order in which they were written."""
        manifest = self.ring.manifest
        rows = np.arange(manifest.tail, manifest.head) % manifest.ring
        steps: np.ndarray = rows[self.ring.is_step(rows)]
        return steps

    def read(
        self,
        rows: np.ndarray,
        *,
        n_step: int = 1,
        discount: float = 1.0,
        frame_stack: int = 1,
        with_episode: bool = False,
        device: torch.device | str | None = None,
    ) -> TensorDictBase:
        """With a `device`, the fields come from a copy of the buffer there."""
        if device is not None and self._mirror is None:
            self._mirror = Mirror(self.ring, device)
        take = self._take if device is None or self._mirror is None else self._mirror.take
        ring, shape, rows = self.ring, rows.shape, rows.reshape(-1)
        link = ring.link.array
        arrays: dict[Key, Any] = {}
        last = self._look_ahead(rows, n_step, discount, arrays) if n_step > 1 else rows
        following = link.take(last).astype(np.intp)
        has_images = ("pixels",) in ring.fields
        for field in ring.manifest.fields:
            key = field.key
            if field.kind == "observation":
                count = frame_stack if key[0].startswith("pixels") or not has_images else 1
                arrays[key] = self._frames(take, key, rows, count)
                arrays["next", *key] = self._frames(take, key, following, count)
            elif key not in arrays:
                arrays[key] = take(key, last if key[0] == "next" else rows)
        ending = link.take(following)[:, None]
        arrays["next", "done"] = done = ending < _OPEN
        arrays["next", "terminated"] = ending < _TRUNCATED
        arrays["next", "truncated"] = done & (ending != _TERMINATED)
        if with_episode:
            arrays["episode",] = ring.episode_id(ring.owner.array.take(rows).astype(np.int64))
        ring.check_not_overwritten()

        tree: dict[str, Any] = {}
        for key, array in arrays.items():
            branch, array = tree, array.reshape(shape + array.shape[1:])
            for name in key[:-1]:
                branch = branch.setdefault(name, {})
            branch[key[-1]] = torch.from_numpy(array) if isinstance(array, np.ndarray) else array
        return TensorDict._new_unsafe(tree, torch.Size(shape))  # the shapes are known

    def step_back(self, rows: np.ndarray) -> np.ndarray:
        """The row before each in its episode, or the row itself where that begins."""
        link, owner = self.ring.link.array, self.ring.owner.array
        if self._previous is None:
            self._previous = np.zeros(self.ring.manifest.ring, np.int32)
            self.written(self.step_rows())
        before = self._previous.take(rows)
        linked = (link.take(before) == rows) & (owner.take(before) == owner.take(rows))
        return np.where(linked & self.ring.in_window(before), before, rows)

    def written(self, rows: np.ndarray) -> None:
        if self._previous is not None:
            self._previous[self.ring.link.array.take(rows)] = rows
        if self._mirror is not None:  # a step's next observation is in the row that it links to
            self._mirror.copy(np.union1d(rows, self.ring.link.array.take(rows).clip(0)))

    def forget(self) -> None:
        """Drop what was worked out from the rows."""
        self._order, self._previous = (None, np.zeros(0, np.int64)), None
        self._mirror = None

    def _look_ahead(
        self, rows: np.ndarray, n_step: int, discount: float, arrays: dict[Key, np.ndarray]
    ) -> np.ndarray:
        """Sum rewards over up to n steps within each episode; returns the last step's row."""
        link = self.ring.link.array
        columns = {key: self.ring.fields[key].array for key in _SUMMED if key in self.ring.fields}
        for key, column in columns.items():
            arrays[key] = column.take(rows, axis=0).astype(np.result_type(column, np.float32))
        last, steps = rows, np.ones(len(rows), np.int64)
        for ahead in range(1, n_step):
            following = link.take(last)
            goes_on = link.take(following) >= 0
            last = np.where(goes_on, following, last)
            steps += goes_on
            for key, column in columns.items():
                arrays[key].T[...] += column.take(last, axis=0).T * (goes_on * discount**ahead)
        arrays["steps_to_next_obs",] = steps[:, None]
        return last

    def _take(self, key: Key, rows: np.ndarray) -> Any:
        return self.ring.fields[key].array.take(rows, axis=0)

    def _frames(
        self, take: Callable[[Key, np.ndarray], Any], key: Key, rows: np.ndarray, count: int
    ) -> Any:
        """The last `count` observations, oldest first, padded with the episode's first one."""
        if count == 1:
            return take(key, rows)
        history = [rows]
        for _ in range(count - 1):
            history.insert(0, self.step_back(history[0]))
        frames = take(key, np.stack(history, axis=1))
        return frames.reshape(len(rows), -1, *frames.shape[3:])
