"""The one writer of a buffer's files: appending, evicting and committing."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
from filelock import FileLock, Timeout

from tdrl.buffers.manifest import Field, Key, Manifest, OpenEpisode
from tdrl.buffers.ring import Ending, Ring
from tdrl.errors import StorageError

LOCK_FILE = "writer.lock"
REWARD = ("next", "reward")
_MAX_NUMBER = 2**31 - 1  # rows and episode numbers are stored as int32


def ring_size(capacity: int) -> int:
    """Return the number of rows in the files of a buffer of `capacity` steps.

    It has two margins more. One is for final observations. The other is for uncommitted rows, and
    lets them be written without touching any committed one.
    """
    return capacity + 2 * max(capacity // 20, 256)


def lock(folder: Path) -> FileLock:
    """Take the folder's writer lock, which the operating system releases if the process dies."""
    held = FileLock(folder / LOCK_FILE, timeout=0, thread_local=False)
    try:
        held.acquire()
    except Timeout:
        raise StorageError(
            f"{folder} already has a writer. Close or stop that one, or open the buffer to read."
        ) from None
    except OSError as error:
        raise StorageError(f"Cannot write to {folder}: {error.strerror}.") from error
    return held


class Journal:
    """Appends to a ring's episodes, evicts the oldest, and commits.

    Args:
        ring: The files, mapped for writing.
        held: Their writer lock, which `close` releases.
    """

    def __init__(self, ring: Ring, held: FileLock) -> None:
        self.ring = ring
        self.margin = (ring.manifest.ring - ring.manifest.capacity) // 2
        self._lock = held
        self._start_from(ring.manifest)

    @property
    def headroom(self) -> int:
        """The rows that can be appended before the next commit; at least `margin` after one."""
        return self.ring.manifest.ring - (self.ring.manifest.head - self._committed_tail)

    def declare(self, fields: list[Field]) -> None:
        """Fix the schema, if the disk can hold a full ring of it."""
        before = self.ring.manifest
        self.ring.adopt(replace(before, fields=fields))
        try:
            self.check_space()
        except StorageError:
            self.ring.adopt(before)
            raise
        self._changed = True

    def check_space(self) -> None:
        """Raise `StorageError` unless the disk, and the format, can hold a full ring."""
        needed = sum(column.unreserved_bytes for column in self.ring.row_columns)
        free = shutil.disk_usage(self.ring.folder).free
        capacity = self.ring.manifest.capacity
        if needed > free:
            raise StorageError(
                f"A buffer of {capacity:,} steps needs {needed:,} more bytes in "
                f"{self.ring.folder}, and {free:,} are free. Free some space, or give a new "
                "buffer a lower capacity."
            )
        if self.ring.manifest.ring > _MAX_NUMBER:
            raise StorageError(
                f"A capacity of {capacity:,} is past the limit of 1.9 billion steps."
            )

    def append(
        self,
        streams: list[str],
        values: dict[Key, np.ndarray],
        ending: Ending,
        start: dict[Key, np.ndarray] | None = None,
    ) -> np.ndarray:
        """Add steps to open episodes. At most `margin` rows fit in one call.

        Args:
            streams: The names of the envs whose episodes go on.
            values: Each field's values, shape [envs, time, ...]. An observation's are those after
                each step.
            ending: How the episodes stand after the last step.
            start: The first observation of a new episode, if `streams` is one env that begins one.

        Returns:
            The rows of the steps, shape [envs, time].
        """
        steps = len(streams) * values[REWARD].shape[1]
        self._require_consistent()
        self._make_room(steps, steps + (start is not None))
        with self._all_or_nothing(streams):
            if start is not None:
                self._begin(streams[0], start)
            rows = self._continue(streams, values)
            if ending != Ending.OPEN:
                for stream in streams:
                    self._finish(stream, ending)
        return rows

    def append_episodes(
        self,
        values: dict[Key, np.ndarray],
        starts: dict[Key, np.ndarray],
        lengths: np.ndarray,
        endings: np.ndarray,
    ) -> np.ndarray:
        """Add whole episodes at once, as `append` would one by one. The same limit holds.

        Args:
            values: Each field's values, shape [steps, ...], as for `append`.
            starts: The first observations, shape [episodes, ...].
            lengths: Shape [episodes].
            endings: Shape [episodes]. Each is an `Ending` other than `OPEN`.

        Returns:
            The rows of the steps, shape [steps].
        """
        ring, manifest = self.ring, self.ring.manifest
        count, steps = len(lengths), int(lengths.sum())
        self._require_consistent()
        self._make_room(steps, steps + count, count)
        numbers = manifest.next_episode + np.arange(count)
        rows = np.arange(manifest.head, manifest.head + steps + count) % manifest.ring
        last = (lengths + 1).cumsum() - 1
        first = last - lengths
        before, after = np.delete(rows, last), np.delete(rows, first)
        with self._all_or_nothing([]):
            ring.owner.array[rows] = numbers.repeat(lengths + 1)  # first, for readers
            for field in manifest.fields:
                own = before if field.kind == "step" else after
                ring.fields[field.key].array[own] = values[field.key]
            for key, value in starts.items():
                ring.fields[key].array[rows[first]] = value
            ring.link.array[before], ring.link.array[rows[last]] = after, endings
            rewards = values[REWARD].reshape(steps, -1).sum(1, np.float64)
            returns = np.add.reduceat(rewards, lengths.cumsum() - lengths)
            spans = manifest.head + first, manifest.head + last
            ring.record_many(numbers, *spans, returns, lengths, ring.checksums(rows, lengths))
            manifest.head += steps + count
            manifest.steps += steps
            manifest.next_episode += count
        return before

    def end(self, stream: str) -> None:
        """Close the stream's episode as truncated, if it has one."""
        if stream in self.ring.manifest.open_episodes:
            self._require_consistent()
            with self._all_or_nothing([stream]):
                self._finish(stream, Ending.TRUNCATED)

    def end_older_than(self, rows: int) -> bool:
        """Truncate the open episodes that began more than `rows` ago, and tell whether any did."""
        manifest = self.ring.manifest
        if manifest.head - manifest.tail <= rows:
            return False
        old = [s for s, each in manifest.open_episodes.items() if manifest.head - each.first > rows]
        for stream in old:
            self.end(stream)
        return bool(old)

    def end_abandoned(self) -> None:
        """Truncate what an earlier writer left open. By itself this is no reason to commit."""
        for stream in list(self.ring.manifest.open_episodes):
            self.end(stream)
        self._changed = False

    def clear(self) -> None:
        """Evict every episode, those in progress too."""
        manifest = self.ring.manifest
        manifest.open_episodes, manifest.steps = {}, 0
        manifest.first_episode, manifest.tail = manifest.next_episode, manifest.head
        self._changed = True

    def commit(self, for_checkpoint: bool = False) -> None:
        """Make all steps durable and visible. With `for_checkpoint`, `roll_back` can undo it."""
        self._require_consistent()
        ring, manifest = self.ring, self.ring.manifest
        for number in self._unsealed:
            if number >= manifest.first_episode:
                ring.records(number)["crc32"] = ring.checksum(ring.rows_of(number))
        ring.record_open_episodes()
        for column in (*ring.row_columns, ring.index):
            column.flush()
        replace(manifest, commit=manifest.commit + 1, for_checkpoint=for_checkpoint).write(
            ring.folder
        )
        manifest.commit, manifest.for_checkpoint = manifest.commit + 1, for_checkpoint
        self._start_from(manifest)

    def roll_back(self, snapshot: Manifest) -> None:
        """Return to the commit that a checkpoint recorded."""
        latest = Manifest.read(self.ring.folder)
        # It commits just before its checkpoint is written, so a crash can leave it one ahead.
        one_ahead = latest.commit == snapshot.commit + 1 and latest.for_checkpoint
        if latest != snapshot and not (one_ahead and latest.head - snapshot.tail <= latest.ring):
            raise StorageError(
                f"{self.ring.folder} has changed since the checkpoint, so the run cannot resume "
                "exactly. Start a new run from its data with --buffer."
            )
        self.ring.adopt(snapshot)
        if one_ahead:
            snapshot.write(self.ring.folder)
        self._start_from(snapshot)

    def close(self, commit: bool = True) -> None:
        """Release the lock, after committing any changes unless `commit` is False."""
        try:
            if commit and self._changed and self.ring.folder.is_dir():
                self.commit()
        finally:
            self._changed = False
            self._lock.release()

    def _start_from(self, committed: Manifest) -> None:
        self._committed_tail = committed.tail
        self._unsealed: list[int] = []
        self._changed = False
        self._consistent = True

    def _require_consistent(self) -> None:
        if not self._consistent:
            raise StorageError("A write was cut short. Reopen the buffer at its last commit.")

    @contextmanager
    def _all_or_nothing(self, streams: list[str]) -> Iterator[None]:
        """Undo a write that Ctrl-C cuts short, so that what came before can still be committed."""
        manifest, unsealed = self.ring.manifest, len(self._unsealed)
        counters = manifest.head, manifest.steps, manifest.next_episode
        episodes = manifest.open_episodes
        before = {stream: vars(episodes[stream]).copy() for stream in streams if stream in episodes}
        try:
            self._changed, self._consistent = True, False
            yield
        except BaseException:
            manifest.head, manifest.steps, manifest.next_episode = counters
            del self._unsealed[unsealed:]
            for stream in streams:
                episodes.pop(stream, None)
            for stream, fields in before.items():
                episodes[stream] = OpenEpisode(**fields)
            self.ring.reopen_episodes()
            self._consistent = True
            raise
        self._consistent = True

    def _continue(self, streams: list[str], values: dict[Key, np.ndarray]) -> np.ndarray:
        ring, manifest = self.ring, self.ring.manifest
        episodes = [manifest.open_episodes[stream] for stream in streams]
        length = values[REWARD].shape[1]
        steps = len(streams) * length
        first = manifest.head % manifest.ring
        before: slice | np.ndarray
        after: slice | np.ndarray
        follows = len(streams) == 1 and episodes[0].last == manifest.head - 1
        if follows and 0 < first <= manifest.ring - length:  # slices are cheaper than indices
            rows = np.arange(first - 1, first + length)[None]
            before, after = slice(first - 1, first + length - 1), slice(first, first + length)
        else:
            rows = np.empty((len(streams), length + 1), np.int64)
            rows[:, 0] = [episode.last for episode in episodes]
            rows[:, 1:] = np.arange(manifest.head, manifest.head + steps).reshape(-1, length)
            rows %= manifest.ring
            before, after = rows[:, :-1], rows[:, 1:]
        owners = np.array([[episode.number] for episode in episodes])
        ring.owner.array[after] = owners  # first, for readers
        for field in manifest.fields:
            own = before if field.kind == "step" else after
            ring.fields[field.key].array[own] = values[field.key]
        ring.link.array[rows[:, -1]] = Ending.OPEN.value
        ring.link.array[before] = rows[:, 1:]
        rewards = values[REWARD].reshape(len(streams), -1).sum(1, np.float64).tolist()
        for episode, reward in zip(episodes, rewards, strict=True):
            manifest.head += length
            episode.last = manifest.head - 1
            episode.length += length
            episode.total_reward += reward
        manifest.steps += steps
        return rows[:, :-1]

    def _finish(self, stream: str, ending: Ending) -> None:
        episode = self.ring.manifest.open_episodes.pop(stream)
        self.ring.link.array[episode.last % self.ring.manifest.ring] = ending
        self.ring.record(episode)
        self._unsealed.append(episode.number)

    def _begin(self, stream: str, observation: dict[Key, np.ndarray]) -> None:
        manifest = self.ring.manifest
        episode = OpenEpisode(manifest.next_episode, first=manifest.head, last=manifest.head)
        row = manifest.head % manifest.ring
        self.ring.owner.array[row] = episode.number
        for key, value in observation.items():
            self.ring.fields[key].array[row] = value
        self.ring.record(episode)
        manifest.open_episodes[stream] = episode
        manifest.next_episode += 1
        manifest.head += 1

    def _make_room(self, steps: int, rows: int, episodes: int = 1) -> None:
        """Evict the oldest episodes, whole. If that or the disk fails, nothing has changed."""
        ring, manifest = self.ring, self.ring.manifest
        oldest, tail, held = manifest.first_episode, manifest.tail, manifest.steps
        head = manifest.head + rows
        while held + steps > manifest.capacity or head - tail > manifest.ring - self.margin:
            if any(episode.number == oldest for episode in manifest.open_episodes.values()):
                raise too_long(manifest.capacity)
            held -= int(ring.records(oldest)["length"])
            oldest += 1
            last = oldest == manifest.next_episode
            tail = manifest.head if last else int(ring.records(oldest)["first"])
        if manifest.next_episode + episodes > _MAX_NUMBER:
            raise StorageError("The buffer has seen 2 billion episodes. Merge it into a new one.")
        for column in ring.row_columns:
            if head > len(column.array):
                column.reserve(head)
        ring.index.reserve(manifest.next_episode + episodes)
        manifest.first_episode, manifest.tail, manifest.steps = oldest, tail, held
        if rows > self.headroom:
            self.commit()


def too_long(capacity: int) -> StorageError:
    """Return the error for episodes in progress that do not fit in `capacity` steps."""
    return StorageError(
        f"The episodes in progress do not fit in a capacity of {capacity:,} steps, and only whole, "
        "finished episodes are evicted. The capacity must be at least the number of envs times "
        "the longest episode."
    )
