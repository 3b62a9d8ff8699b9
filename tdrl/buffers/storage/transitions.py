"""Rows of the ring, read as transitions."""

from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
import torch
from tensordict import TensorDictBase
from torchrl.data import LazyMemmapStorage

from tdrl.buffers.storage.device_copy import DeviceCopy
from tdrl.buffers.storage.manifest import Key
from tdrl.buffers.storage.order import StepOrder, are_indices
from tdrl.buffers.storage.ring import OPEN, TERMINATED, TRUNCATED, Ring
from tdrl.errors import StorageError
from tdrl.internals.samplers import unchecked_tensordict
from tdrl.spaces import History

_SUMMED = (("next", "reward"), ("next", "cost"))
_VECTOR, _ACTION = ("observation",), ("action",)
_NEVER_STACKED = ("is_init", "recurrent_state")


class EpisodeStorage(LazyMemmapStorage):
    """A `LazyMemmapStorage` whose files outlive it.

    Args:
        frames_added: How many frames each image had when it was added; only the newest is stored.
        history: What each vector held when it was added.
    """

    def __init__(self, ring: Ring, frames_added: int = 1, history: History | None = None) -> None:
        # `compilable` keeps TorchRL's counters as plain numbers instead of shared memory.
        super().__init__(
            ring.manifest.capacity, scratch_dir=ring.folder, auto_cleanup=False, compilable=True
        )
        self.ring = ring
        self.frames_added, self.history = frames_added, history
        self.initialized = True
        self.order = StepOrder(ring)
        self._previous: np.ndarray | None = None
        self._copy: DeviceCopy | None = None

    def __len__(self) -> int:
        return self.ring.manifest.steps

    def get(self, index: Any) -> TensorDictBase:
        """Read single steps, by their places among the episodes or by their lasting indices.

        Steps that are named by their indices come back as they were added, with their stacks.

        Raises:
            IndexError: If there is no such step, or it was evicted.
        """
        rows, held = self.order.locate(index)
        if not held.all():
            self.ring.check_not_overwritten()
            raise IndexError(f"{int((~held).sum())} of these steps are not in the buffer any more.")
        if not are_indices(index, self.ring):
            return self.read(rows, with_episode=True)
        frames = self.frames_added if ("pixels",) in self.ring.fields else 1
        return self.read(rows, frame_stack=frames, history=self.history, with_episode=True)

    def set(self, *_: Any, **__: Any) -> NoReturn:
        """Refuse, since stored steps have checksums and may have readers."""
        raise StorageError("Stored steps cannot be changed: use add, extend or add_episode.")

    def cleanup(self) -> bool:
        """Do nothing, where the parent class would delete the folder."""
        return False

    def _empty(self) -> None:
        self.forget()

    def step_rows(self) -> np.ndarray:
        """Return the rows of all steps, shape [steps], in the order in which they were written."""
        manifest = self.ring.manifest
        return self.ring.steps_among(np.arange(manifest.tail, manifest.head) % manifest.ring)

    def read(
        self,
        rows: np.ndarray,
        *,
        n_step: int = 1,
        discount: float = 1.0,
        frame_stack: int = 1,
        history: History | None = None,
        with_episode: bool = False,
        device: torch.device | str | None = None,
        index: np.ndarray | None = None,
        reach: np.ndarray | None = None,
    ) -> TensorDictBase:
        """Read steps as a batch of transitions that has the shape of `rows`.

        Args:
            rows: The steps' rows in the files, or their lasting indices.
            n_step: Over how many steps of its episode, at most, each transition reaches.
            discount: The factor by which the rewards and costs of later steps are summed.
            frame_stack: How many of the latest observations are joined.
            history: What `observation` holds of earlier steps.
            with_episode: Whether to add each step's episode id, as `episode`.
            device: Where the fields come from a copy of the buffer; the host if None.
            index: The rows' lasting indices, to be added as `index` and `row`.
            reach: For each row, a limit of its own on `n_step`.
        """
        shape, rows = rows.shape, rows if rows.ndim else rows[None]
        if device is not None and self._copy is None:
            self._copy = DeviceCopy(self.ring, device)
        take = self._take if device is None or self._copy is None else self._copy.take
        ring, link = self.ring, self.ring.link.array
        arrays: dict[Key, Any] = {}
        if index is None:
            rows = rows % ring.manifest.ring
        last = self._look_ahead(rows, n_step, discount, arrays, reach) if n_step > 1 else rows
        following = link.take(last).astype(np.intp)
        for field in ring.manifest.fields:
            key = field.key
            if history is not None and key == _VECTOR:
                arrays[key] = now = self._history(take, rows, history)
                arrays["next", *key] = (
                    history.push(now, take(_ACTION, rows), take(key, following))
                    if n_step == 1
                    else self._history(take, following, history)
                )
            elif field.kind == "observation":
                count = frame_stack if frame_stack > 1 and self._is_stacked(key) else 1
                arrays[key] = self._frames(take, key, rows, count)
                arrays["next", *key] = self._frames(take, key, following, count)
            elif key not in arrays:
                arrays[key] = take(key, last if key[0] == "next" else rows)
        ending = link.take(following)[..., None]
        arrays["next", "done"] = done = ending < OPEN
        arrays["next", "terminated"] = ending < TRUNCATED
        arrays["next", "truncated"] = done & (ending != TERMINATED)
        if with_episode:
            arrays["episode",] = ring.episode_id(ring.owner.array.take(rows).astype(np.int64))
        ring.check_not_overwritten()

        tree: dict[str, Any] = {}
        for key, array in arrays.items():
            branch = tree
            for name in key[:-1]:
                branch = branch.setdefault(name, {})
            branch[key[-1]] = torch.from_numpy(array) if isinstance(array, np.ndarray) else array
        if index is not None:
            tree["row"] = tree["index"] = torch.from_numpy(index)
        batch = unchecked_tensordict(tree, rows.shape)
        return batch if shape else batch[0]

    def step_back(self, rows: np.ndarray) -> np.ndarray:
        """Return the row before each in its episode, or the row itself where that begins."""
        link, owner = self.ring.link.array, self.ring.owner.array
        if self._previous is None:
            self._previous = np.zeros(self.ring.manifest.ring, np.int32)
            self.written(self.step_rows())
        before = self._previous.take(rows)
        linked = (link.take(before) == rows) & (owner.take(before) == owner.take(rows))
        return np.where(linked & self.ring.in_window(before), before, rows)

    @property
    def follows_writes(self) -> bool:
        """Whether `written` has anything to do."""
        return self._previous is not None or self._copy is not None

    def written(self, rows: np.ndarray) -> None:
        """Bring what was worked out from the files up to date with the new steps in `rows`."""
        if self._previous is not None:
            self._previous[self.ring.link.array.take(rows)] = rows
        if self._copy is not None:  # a step's next observation is in the row that it links to
            self._copy.copy(np.union1d(rows, self.ring.link.array.take(rows).clip(0)))

    def forget(self) -> None:
        """Drop all that was worked out from the files, after they changed in another way."""
        self.order, self._previous, self._copy = StepOrder(self.ring), None, None

    def _is_stacked(self, key: Key) -> bool:
        if ("pixels",) in self.ring.fields:
            return key[0].startswith("pixels")
        return not key[0].startswith(_NEVER_STACKED)

    def _look_ahead(
        self,
        rows: np.ndarray,
        n_step: int,
        discount: float,
        arrays: dict[Key, np.ndarray],
        reach: np.ndarray | None,
    ) -> np.ndarray:
        """Sum rewards over up to n steps within each episode; returns the last step's row."""
        link = self.ring.link.array
        columns = {key: self.ring.fields[key].array for key in _SUMMED if key in self.ring.fields}
        for key, column in columns.items():
            arrays[key] = column.take(rows, axis=0).astype(np.result_type(column, np.float32))
        last, steps = rows, np.ones(rows.shape, np.int64)
        for ahead in range(1, n_step):
            following = link.take(last)
            goes_on = link.take(following) >= 0
            if reach is not None:
                goes_on &= ahead < reach
            last = np.where(goes_on, following, last)
            steps += goes_on
            for key, column in columns.items():
                weights = goes_on * arrays[key].dtype.type(discount**ahead)  # mixed types are slow
                weights = weights.reshape(rows.shape + (1,) * (column.ndim - 1))
                arrays[key] += column.take(last, axis=0) * weights
        arrays["steps_to_next_obs",] = steps[..., None]
        return last

    def _take(self, key: Key, rows: np.ndarray) -> Any:
        return self.ring.fields[key].array.take(rows, axis=0)

    def _frames(
        self, take: Callable[[Key, np.ndarray], Any], key: Key, rows: np.ndarray, count: int
    ) -> Any:
        """The last `count` observations, oldest first, padded with the episode's first one."""
        if count == 1:
            return take(key, rows)
        frames = take(key, self._walk_back(rows, count)[..., ::-1].copy())
        return frames.reshape(*rows.shape, -1, *frames.shape[rows.ndim + 2 :])

    def _history(
        self, take: Callable[[Key, np.ndarray], Any], rows: np.ndarray, history: History
    ) -> Any:
        walked = self._walk_back(rows, history.length + 1)
        steps, before = walked[..., :-1], walked[..., 1:]
        return history.gather(take(_VECTOR, steps), take(_ACTION, before), before != steps)

    def _walk_back(self, rows: np.ndarray, count: int) -> np.ndarray:
        """Each row and those before it, [..., count]. An episode's first is repeated."""
        walked = [rows]
        for _ in range(count - 1):
            walked.append(self.step_back(walked[-1]))
        return np.stack(walked, axis=-1)
