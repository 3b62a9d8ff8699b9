"""The replay buffer that outlives its process."""

import os
import weakref
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NoReturn, Self

import torch
from tensordict import NestedKey, TensorDictBase

from tdrl.buffers.episodes import Episodes
from tdrl.buffers.sampling import SampledBuffer
from tdrl.buffers.storage import EpisodeStorage
from tdrl.buffers.storage.folders import buffer_folders, require_vacant
from tdrl.buffers.storage.journal import Journal, lock, ring_size
from tdrl.buffers.storage.keys import KeyFilter
from tdrl.buffers.storage.manifest import Field, Manifest
from tdrl.buffers.storage.origin import DataOrigin
from tdrl.buffers.storage.ring import OPEN, Ring
from tdrl.buffers.storage.schema import Layout, Steps, source_of
from tdrl.buffers.storage.writer import EpisodeWriter
from tdrl.errors import StorageError, log

_WHOLE_EPISODE = "(whole episode)"


class EpisodicBuffer(SampledBuffer):
    """A `TensorDictReplayBuffer` of episodes, in a folder that outlives the process.

    The constructor creates a buffer, and `open` reopens one. It stores single steps as they came.
    The keyword arguments belong to this object, and can differ each time that it is opened.

    Args:
        path: A new or empty folder.
        capacity: The most steps that it holds. The oldest episodes are evicted, whole.
        env: The env's name, recorded so that another env's run can refuse the data.
        action_repeat: The frames in a step, recorded likewise.
        origin: All that is known of the task, in place of `env` and `action_repeat`.

    Keyword Args:
        batch_size (int): The size of a sample, for iterating and where `sample` is given none.
        sampler (Sampler): One of `tdrl.buffers` or of `torchrl.data`. Uniform if not given.
        generator (torch.Generator): The random numbers of a TorchRL sampler.
        n_step (int): Over how many steps, at most, a sampled transition reaches.
        discount (float): The factor by which those steps' rewards and costs are summed.
        frame_stack (int): How many of the latest observations a sample joins.
        stacked_input (bool): Whether the images that are added are such stacks already.
        history (History): What a sample's `observation` holds, as an env's `spaces.history` says.
            Of such vectors that are added, only the newest observation is stored.
        device (torch.device): Where to keep a copy of the data, and to sample from it.
        hindsight (Hindsight): Relabels the goals of sampled steps.
        reward (Callable): Maps single steps to the rewards that samples have in place of the
            stored ones, before n-step sums and transforms. It is also the attribute `reward`.
        prefetch (int): How many batches a thread reads ahead.
        transform (Transform): Applied to what is read, and inverted on what is added.
        priority_key (str): The entry that priorities are taken from, `td_error` unless given.
        keep (list): Entries to store that are otherwise left out with a warning, such as
            `action_log_prob`, `recurrent_state` and `is_init`.
        drop (list): Entries to leave out without a warning.
    """

    split_after: int | None = None
    """If it is set, an episode in progress is closed as truncated before so many rows have been
    added since its start, and goes on as a new one. Otherwise one that does not fit is refused."""

    def __init__(
        self,
        path: str | os.PathLike[str],
        capacity: int = 1_000_000,
        *,
        env: str | None = None,
        action_repeat: int = 1,
        origin: DataOrigin | None = None,
        **sampling: Any,
    ) -> None:
        if capacity < 1 or capacity != int(capacity):
            raise ValueError(f"capacity must be a whole number of at least 1, not {capacity}.")
        folder = Path(path).absolute()
        require_vacant(folder)
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise StorageError(f"Cannot create {folder}: {error.strerror}.") from error
        manifest = Manifest(env, action_repeat, int(capacity), ring_size(int(capacity)))
        if origin is not None:
            manifest.set_origin(origin)
        journal = Journal(Ring(folder, manifest, writable=True), lock(folder))
        require_vacant(folder)  # again, now that nobody else can be creating it
        self._assemble(journal.ring, journal, **sampling)
        manifest.write(folder)

    @classmethod
    def open(cls, path: str | os.PathLike[str], *, write: bool = False, **sampling: Any) -> Self:
        """Open a buffer, or a run's buffer, as of its last commit.

        Args:
            path: The buffer's folder, or its run's.
            write: Whether to be its one writer, which closes as truncated the episodes that were
                left unfinished. Any number of readers may be open beside that one.
            sampling: The keyword arguments of the constructor.
        """
        folder, *others = buffer_folders(path)
        if others:
            raise StorageError(
                f"{path} has a buffer for each of its ranks. Open one, such as {folder}, or join "
                f"them: tdrl buffer merge {path} --out DIR"
            )
        ring, journal = Ring(folder, Manifest.read(folder), writable=False), None
        if write:  # only now, so that a folder that is no buffer gets no lock file
            held = lock(folder)
            ring = Ring(folder, Manifest.read(folder), writable=True)
            journal = Journal(ring, held)
            journal.end_abandoned()
        buffer = cls.__new__(cls)
        buffer._assemble(ring, journal, **sampling)
        return buffer

    def _assemble(
        self,
        ring: Ring,
        journal: Journal | None,
        *,
        frame_stack: int = 1,
        stacked_input: bool = False,
        keep: Iterable[NestedKey] = (),
        drop: Iterable[NestedKey] = (),
        **options: Any,
    ) -> None:
        self._ring, self._has_split = ring, False
        try:
            self._episodes = EpisodeWriter(journal, KeyFilter(keep, drop))
            frames_added = frame_stack if stacked_input else 1
            storage = EpisodeStorage(ring, frames_added, options.get("history"))
            super().__init__(storage, self._episodes, frame_stack=frame_stack, **options)
        except BaseException:
            if journal is not None:  # so that the corrected call finds the folder free
                journal.close(commit=False)
            raise
        # A script that just ends keeps its data.
        self._finalizer = weakref.finalize(self, journal.close) if journal else None

    @property
    def path(self) -> Path:
        """The buffer's folder."""
        return self._ring.folder

    @property
    def capacity(self) -> int:
        """The most steps that the buffer holds."""
        return self._ring.manifest.capacity

    @property
    def env(self) -> str | None:
        """The name of the env that the data is from, if it was given."""
        return self._ring.manifest.env

    @property
    def action_repeat(self) -> int:
        """The number of the simulator's frames in each step."""
        return self._ring.manifest.action_repeat

    @property
    def origin(self) -> DataOrigin:
        """The task that the data is from: the env, its arguments, and changes to the rewards."""
        return self._ring.origin

    @property
    def fields(self) -> list[Field]:
        """The key, dtype and shape of each stored entry."""
        return list(self._ring.manifest.fields)

    @property
    def episode_count(self) -> int:
        """The number of episodes that the buffer holds, those in progress included."""
        return self._ring.manifest.next_episode - self._ring.manifest.first_episode

    def episodes(self, finished_only: bool = False) -> Episodes:
        """Return the episodes, oldest first; with `finished_only`, not those in progress."""
        return Episodes(self._steps, finished_only)

    def declare(self, example: TensorDictBase, total_steps: int | None = None) -> None:
        """Check before any step that such steps fit the buffer, and the buffer fits the disk.

        Args:
            example: A step as `env.fake_tensordict()` gives it. The first batch may have more keys.
            total_steps: About how many it will ever have been given. If None, enough to fill it.
        """
        journal, keys = self._episodes.journal, self._episodes.keys
        journal.planned_rows = total_steps and ring_size(total_steps)
        steps = Steps.from_tensordict(self._newest_frames(example), example.numel(), keys)
        if not self.fields:
            journal.declare(steps.infer_fields())
            return
        if not self._transform_list:
            Layout([field for field in self.fields if field.key in steps.arrays]).check(steps)
        journal.check_space()

    def add(self, data: TensorDictBase, *, source: str = "") -> torch.Tensor:
        """Add one step, of shape [] or [envs], as `extend` would. Its indices are [envs] or [1]."""
        return self._store(data, self._episodes.add, source, prioritize=True)

    def extend(
        self, tensordicts: TensorDictBase, *, source: str = "", update_priority: bool | None = None
    ) -> torch.Tensor:
        """Add consecutive steps, which continue each env's episode in progress.

        Args:
            tensordicts: Transitions of shape [time] or [envs, time], as a collector yields them.
            source: A name for the collector, if several fill this buffer.
            update_priority: If False, a `td_error` among the steps does not set their priorities.

        Returns:
            The steps' indices, shape [envs * time]. Each names its step until that is evicted, for
            `buffer[index]` and `update_priority`.
        """
        return self._store(tensordicts, self._episodes.extend, source, update_priority is not False)

    def add_episode(self, episode: TensorDictBase) -> torch.Tensor:
        """Add a whole episode, [time], and return its indices. Unless done, it ends truncated."""
        if episode.ndim != 1 or not len(episode):
            raise StorageError(f"An episode has shape [time], not {list(episode.shape)}.")
        with self._lock:
            steps = Steps.from_tensordict(self._prepare(episode), 1, self._episodes.keys)
            steps.flags["done"] = done = steps.endings() != OPEN
            if done[0, :-1].any():
                raise StorageError("The episode ends before its last step; use extend for several.")
            done[0, -1] = True
            try:
                return self._written(self._episodes.write(steps, _WHOLE_EPISODE))
            finally:
                self.end_episodes(source=_WHOLE_EPISODE)  # still open only if the write failed

    def end_episodes(self, envs: list[int] | None = None, *, source: str = "") -> None:
        """Close as truncated the episodes in progress of a `source`, or of some of its `envs`."""
        with self._lock:
            self._reader.finish_reading()
            episodes = self._ring.manifest.open_episodes
            for stream in episodes.to_json():
                origin, _, env = stream.rpartition("/")
                if origin == source and (envs is None or int(env) in envs):
                    self._episodes.journal.truncate(episodes.slots([stream]))

    def commit(self) -> None:
        """Make all that was added durable and visible to new readers. It costs what has changed."""
        with self._lock:
            self._episodes.journal.commit()

    @property
    def steps_between_commits(self) -> int:
        """The number of steps of which `can_take` is true after any commit."""
        return int(self._episodes.journal.margin // 2)

    def can_take(self, steps: int) -> bool:
        """Tell whether that many steps can be added without the buffer committing by itself."""
        return bool(2 * steps <= self._episodes.journal.headroom)  # a step may begin an episode

    def verify(self) -> None:
        """Check every episode's links and checksum, and raise `StorageError` at a damaged one."""
        for _ in self.episodes().blocks():
            pass

    def close(self, commit: bool = True) -> None:
        """Let another writer in, after a commit unless `commit` is False. Reading goes on."""
        if self._finalizer is not None and self._finalizer.detach():
            with self._lock:
                journal = self._episodes.journal
                self._episodes.detach()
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
        """Commit, and return a bookmark of that commit, without the data.

        It has the state of the sampler and the transforms too, as tensors and JSON values.
        """
        with self._lock:
            sampling = self._sampling_state()
            if self._ring.writable:
                self._episodes.journal.commit(for_checkpoint=True)
            return {"manifest": self._ring.manifest.to_json(), **sampling}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Return to the latest bookmark, with its unfinished episodes open again."""
        with self._lock:
            self._reader.discard()
            if self._ring.writable:
                self._episodes.journal.roll_back(Manifest.from_json(state_dict["manifest"]))
            self._load_sampling_state(state_dict)

    def dumps(self, *_: Any, **__: Any) -> NoReturn:
        """Refuse, since the buffer is on disk already. `loads` and pickling refuse likewise."""
        raise StorageError(
            f"The buffer already lives in {self.path}: commit() it, and use EpisodicBuffer.open, "
            "in this process or another. tdrl.buffers.merge_buffers makes a copy."
        )

    loads = __getstate__ = dumps

    def share(self, shared: bool = True) -> Self:
        """Refuse to be shared between processes, since a buffer has one writer."""
        if shared:
            raise StorageError(
                "A buffer has one writing process. Leave out the collector's replay_buffer, and "
                "extend the buffer with the batches that it yields."
            )
        super().share(False)
        return self

    def __repr__(self) -> str:
        return f"EpisodicBuffer({str(self.path)!r}, {len(self)} of {self.capacity} steps)"

    def _store(
        self,
        data: TensorDictBase,
        write: Callable[[TensorDictBase, str], torch.Tensor],
        source: str,
        prioritize: bool,
    ) -> torch.Tensor:
        with self._lock:
            worker, steps = source_of(data), self._prepare(data)
            if steps is None:  # a transform holds them back
                return torch.zeros(0, dtype=torch.long)
            if worker:  # it may vanish, and its unfinished episodes would then block eviction
                self._episodes.journal.end_older_than(self.capacity * 3 // 4 - steps.numel())
            elif self.split_after is not None:
                self._split_episodes(self.split_after - steps.numel())
            index = self._written(write(steps, source + worker))
            if prioritize and self._needs_priorities and self.priority_key in steps and len(index):
                errors = steps.select(self.priority_key).set("index", index.view(steps.shape))
                self.update_tensordict_priority(errors)
            return index

    def _split_episodes(self, rows: int) -> None:
        if self._episodes.journal.end_older_than(rows) and not self._has_split:
            self._has_split = True
            log.warning(
                f"The episodes in progress outgrow the capacity of {self.capacity:,} steps, so the "
                "buffer stores them in parts, each of which ends as truncated."
            )

    def _prepare(self, data: TensorDictBase) -> TensorDictBase | None:
        """Get ready to write, and return the data as it is stored."""
        self._reader.finish_reading()
        if self._transform_list:
            data = self._transforms.inv(data)
            if self.fields and not self._ring.manifest.head:  # they were declared untransformed
                self._episodes.journal.declare([])
        return None if data is None else self._newest_frames(data)

    def _newest_frames(self, data: TensorDictBase) -> TensorDictBase:
        if (frames := self._steps.frames_added) > 1:
            data = data.copy()
            for entries in (data, data["next"]):
                for key in [key for key, _ in entries.items() if key.startswith("pixels")]:
                    stored = self._ring.fields.get((key,))  # another buffer's are single frames
                    if stored is None or stored.array.shape[-3] != entries[key].shape[-3]:
                        entries.set(key, entries[key].chunk(frames, dim=-3)[-1])
        if (history := self.history) and data.get("observation").shape[-1] == history.size:
            data = data.copy()
            for entries in (data, data["next"]):
                entries["observation"] = entries["observation"][..., : history.observation_size]
        return data

    def _written(self, index: torch.Tensor) -> torch.Tensor:
        if self._sampler_follows or self._steps.follows_writes:
            rows = index.numpy() % self._ring.manifest.ring
            self._steps.written(rows)
            self._reader.sampler.mark_update(torch.from_numpy(rows), storage=self._steps)
        return index
