"""The replay buffer that outlives its process."""

import os
import weakref
from pathlib import Path
from typing import Any, NoReturn, Self

import numpy as np
import torch
from tensordict import TensorDictBase
from torchrl.data import TensorDictReplayBuffer

from tdrl.buffers.episodes import Episodes
from tdrl.buffers.journal import LOCK_FILE, Journal, lock, ring_size
from tdrl.buffers.manifest import MANIFEST_FILE, Field, Manifest
from tdrl.buffers.prioritized import PrioritizedSampler
from tdrl.buffers.ring import OverwrittenError, Ring
from tdrl.buffers.samplers import EpisodeSampler, UniformSampler
from tdrl.buffers.schema import Steps, source_of
from tdrl.buffers.storage import EpisodeStorage
from tdrl.buffers.writer import EpisodeWriter
from tdrl.errors import StorageError

_WHOLE_EPISODE = "(whole episode)"


class EpisodicBuffer(TensorDictReplayBuffer):
    """Creates a buffer of up to `capacity` steps in a new or empty folder; `open` reopens one.

    It stores raw single steps. Everything in `sampling` is applied when reading, and is not stored.

    Args:
        env, action_repeat: recorded, so that another env's run can refuse the data.
        sampling: `batch_size`; `sampler` (uniform if None); `n_step` and its `discount`;
            `frame_stack`, with `stacked_input` if the images that are added are such stacks
            already; `device`, to sample there from a copy; and TorchRL's `transform` and
            `priority_key`.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        capacity: int = 1_000_000,
        *,
        env: str | None = None,
        action_repeat: int = 1,
        **sampling: Any,
    ) -> None:
        if capacity < 1 or capacity != int(capacity):
            raise ValueError(f"capacity must be a whole number of at least 1, not {capacity}.")
        folder = Path(path).absolute()
        _require_vacant(folder)
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise StorageError(f"Cannot create {folder}: {error.strerror}.") from error
        manifest = Manifest(env, action_repeat, int(capacity), ring_size(int(capacity)))
        journal = Journal(Ring(folder, manifest, writable=True), lock(folder))
        _require_vacant(folder)  # again, now that nobody else can be creating it
        self._assemble(journal.ring, journal, **sampling)
        manifest.write(folder)

    @classmethod
    def open(cls, path: str | os.PathLike[str], *, write: bool = False, **sampling: Any) -> Self:
        """Open a buffer, or a run's buffer, as of its last commit.

        Any number of readers may be open beside the one writer. A writer closes as truncated the
        episodes that were left unfinished.
        """
        folder = buffer_folder(path)
        ring, journal = Ring(folder, Manifest.read(folder), writable=False), None
        if write:
            held = lock(folder)
            journal = Journal(Ring(folder, Manifest.read(folder), writable=True), held)
            journal.end_abandoned()
            ring = journal.ring
        buffer = cls.__new__(cls)
        buffer._assemble(ring, journal, **sampling)
        return buffer

    def _assemble(
        self,
        ring: Ring,
        journal: Journal | None,
        *,
        batch_size: int | None = None,
        sampler: EpisodeSampler | None = None,
        n_step: int = 1,
        discount: float = 0.99,
        frame_stack: int = 1,
        stacked_input: bool = False,
        device: torch.device | str | None = None,
        transform: Any = None,
        priority_key: str = "td_error",
    ) -> None:
        if n_step < 1 or frame_stack < 1 or not 0 <= discount <= 1:
            raise ValueError("n_step and frame_stack must be at least 1, and discount from 0 to 1.")
        if not isinstance(sampler, EpisodeSampler | None):
            raise TypeError(
                "Use UniformSampler, SliceSampler or PrioritizedSampler of tdrl.buffers."
            )
        super().__init__(
            storage=EpisodeStorage(ring),
            writer=EpisodeWriter(journal),
            sampler=sampler or UniformSampler(),
            batch_size=batch_size,
            transform=transform,
            priority_key=priority_key,
        )
        self._ring = ring
        self._frames_added = frame_stack if stacked_input else 1
        self._reading: dict[str, Any] = {
            "n_step": n_step,
            "discount": discount,
            "frame_stack": frame_stack,
        }
        self._device = device
        # A script that just ends keeps its data.
        self._finalizer = weakref.finalize(self, journal.close) if journal else None

    @property
    def path(self) -> Path:
        return self._ring.folder

    @property
    def capacity(self) -> int:
        return self._ring.manifest.capacity

    @property
    def env(self) -> str | None:
        return self._ring.manifest.env

    @property
    def action_repeat(self) -> int:
        return self._ring.manifest.action_repeat

    @property
    def fields(self) -> list[Field]:
        return list(self._ring.manifest.fields)

    def episodes(self, finished_only: bool = False) -> Episodes:
        return Episodes(self._storage, finished_only)

    def declare(self, example: TensorDictBase) -> None:
        """Take the schema from `env.fake_tensordict()`, and check the disk before any step."""
        steps = Steps.from_tensordict(self._newest_frames(example), envs=example.numel())
        if self.fields:
            steps.check(self.fields)
            self._writer.journal.check_space()
        else:
            self._writer.journal.declare(steps.infer_fields())

    def add(self, data: TensorDictBase, *, source: str = "") -> torch.Tensor:
        """Add one step, of a single env or of each env in a batch. Returns its `row`s."""
        return self._written(self._writer.add(self._inverted(data), source))

    def extend(
        self, tensordicts: TensorDictBase, *, source: str = "", update_priority: bool | None = None
    ) -> torch.Tensor:
        """Add consecutive steps, [time] or [envs, time]. Each collector needs its own `source`."""
        if worker := source_of(tensordicts):
            # A worker may vanish, and its unfinished episodes would then block eviction.
            self._writer.journal.end_older_than(self.capacity * 3 // 4 - tensordicts.numel())
            source += worker
        rows = self._written(self._writer.extend(self._inverted(tensordicts), source))
        if update_priority is not False and self.priority_key in tensordicts:
            self.update_tensordict_priority(
                tensordicts.copy().set("row", rows.view(tensordicts.shape))
            )
        return rows

    def add_episode(self, episode: TensorDictBase) -> torch.Tensor:
        """Add a whole episode, [time]. If its last step is not done, it counts as truncated."""
        if episode.ndim != 1 or not len(episode):
            raise StorageError(f"An episode has shape [time], not {list(episode.shape)}.")
        steps = Steps.from_tensordict(self._inverted(episode), envs=1)
        if (steps.terminated | steps.truncated)[0, :-1].any():
            raise StorageError("The episode ends before its last step; use extend for several.")
        steps.truncated[0, -1] |= ~steps.terminated[0, -1]
        try:
            return self._written(self._writer.write(steps, _WHOLE_EPISODE))
        finally:
            self.end_episodes(source=_WHOLE_EPISODE)  # still open only if the write failed

    def end_episodes(self, envs: list[int] | None = None, *, source: str = "") -> None:
        """Close as truncated the episodes in progress of a source, or of some of its envs."""
        for stream in list(self._ring.manifest.open_episodes):
            origin, _, env = stream.rpartition("/")
            if origin == source and (envs is None or int(env) in envs):
                self._writer.journal.end(stream)

    def sample(
        self, batch_size: int | tuple[int, ...] | None = None, return_info: bool = False
    ) -> Any:
        """A batch of the given size or shape. Its `row` is what priorities are set by."""
        size = self._batch_size if batch_size is None else batch_size
        if size is None:
            raise ValueError("Give a batch_size, here or to the buffer.")
        shape = tuple(size) if isinstance(size, tuple | list) else (size,)
        with self._replay_lock:
            try:
                batch, info = self._draw(shape)
            except OverwrittenError:
                self.refresh()
                batch, info = self._draw(shape)
        if len(self._transform):
            batch = self._transform(batch)
        return (batch, info) if return_info else batch

    def update_tensordict_priority(self, data: TensorDictBase) -> None:
        """Take a sampled batch's `td_error` as its priorities, if the sampler has any."""
        if isinstance(self._sampler, PrioritizedSampler):
            if self.priority_key not in data:
                raise KeyError(f"The batch has no {self.priority_key!r}; the loss should write it.")
            priority = data.get(self.priority_key).reshape(*data.shape, -1).abs().amax(-1)
            self._sampler.update_priority(
                data.get("row").cpu(), priority.cpu(), storage=self._storage
            )

    def commit(self) -> None:
        """Make all that was added durable and visible to new readers. It costs what has changed."""
        self._writer.journal.commit()

    @property
    def steps_between_commits(self) -> int:
        """`can_take` is true of this many steps after any commit."""
        return int(self._writer.journal.margin // 2)

    def can_take(self, steps: int) -> bool:
        """Whether that many steps can be added without the buffer committing by itself."""
        return bool(2 * steps <= self._writer.journal.headroom)  # a step may begin an episode

    def refresh(self) -> None:
        """Move a reader on to the newest commit. Its priorities start afresh."""
        if not self._ring.writable:
            self._ring.adopt(Manifest.read(self.path))
            self._storage.forget()
            self._sampler._empty()

    def verify(self) -> None:
        """Check every episode's links and checksum."""
        self._ring.record_open_episodes()
        for number in range(self._ring.manifest.first_episode, self._ring.manifest.next_episode):
            self._ring.verified_rows_of(number)

    def close(self, commit: bool = True) -> None:
        """Commit, and let another writer in."""
        if self._finalizer is not None and self._finalizer.detach():
            journal = self._writer.journal
            self._writer.detach()
            try:
                journal.close(commit)
            finally:
                self._ring.writable = False
                if self.path.is_dir():
                    self.refresh()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def state_dict(self) -> dict[str, Any]:
        """Commit, and return a bookmark of that commit with the sampler's state; not the data."""
        if self._ring.writable:
            self._writer.journal.commit(for_checkpoint=True)
        return {"manifest": self._ring.manifest.to_json(), "sampler": self._sampler.state_dict()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Return to the latest bookmark, with its unfinished episodes open again."""
        if self._ring.writable:
            self._writer.journal.roll_back(Manifest.from_json(state_dict["manifest"]))
        self._storage.forget()
        self._sampler.load_state_dict(state_dict["sampler"])

    def dumps(self, *_: Any, **__: Any) -> NoReturn:
        raise StorageError(
            f"The buffer already lives in {self.path}: commit() it, and use EpisodicBuffer.open, "
            "in this process or another. tdrl.buffers.merge_buffers makes a copy."
        )

    loads = __getstate__ = dumps

    def __repr__(self) -> str:
        return f"EpisodicBuffer({str(self.path)!r}, {len(self)} of {self.capacity} steps)"

    def _draw(self, shape: tuple[int, ...]) -> tuple[TensorDictBase, dict[str, torch.Tensor]]:
        if not len(self._storage):
            raise StorageError(f"Cannot sample from {self.path}: it is empty.")
        try:
            rows, extras = self._sampler.sample(self._storage, shape)
            batch = self._storage.read(
                rows, with_episode=rows.shape != shape, device=self._device, **self._reading
            )
        except IndexError as error:
            raise self._ring.damage("its links") from error
        info = {"row": rows, **extras}
        tensors = {key: torch.from_numpy(np.ascontiguousarray(v)) for key, v in info.items()}
        for key, tensor in tensors.items():
            batch.set(key, tensor)
        return batch if self._device is None else batch.to(self._device), tensors

    def _inverted(self, data: TensorDictBase) -> TensorDictBase:
        return self._newest_frames(self._transform.inv(data) if len(self._transform) else data)

    def _newest_frames(self, data: TensorDictBase) -> TensorDictBase:
        if self._frames_added > 1:
            data = data.copy()
            for entries in (data, data["next"]):
                for key in [key for key, _ in entries.items() if key.startswith("pixels")]:
                    entries.set(key, entries[key].chunk(self._frames_added, dim=-3)[-1])
        return data

    def _written(self, rows: torch.Tensor) -> torch.Tensor:
        self._storage.written(rows.numpy())
        self._sampler.mark_update(rows, storage=self._storage)
        return rows


def buffer_folder(path: str | os.PathLike[str]) -> Path:
    """`path`, or the buffer inside it if it is a run."""
    folder = Path(path).expanduser().absolute()
    is_run = not (folder / MANIFEST_FILE).exists() and (folder / "buffer" / MANIFEST_FILE).exists()
    return folder / "buffer" if is_run else folder


def _require_vacant(folder: Path) -> None:
    if (folder / MANIFEST_FILE).exists():
        raise StorageError(
            f"{folder} already holds a buffer. Use EpisodicBuffer.open to go on with it."
        )
    leftovers = {LOCK_FILE, f".{MANIFEST_FILE}.partial"}
    if folder.exists() and (not folder.is_dir() or {p.name for p in folder.iterdir()} - leftovers):
        raise StorageError(f"{folder} is not an empty folder, so no buffer was created there.")
