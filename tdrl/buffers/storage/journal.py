"""The one writer of a buffer's files: appending, evicting and committing."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock, Timeout

from tdrl.buffers.storage.manifest import Field, Key, Manifest
from tdrl.buffers.storage.open_episodes import OpenEpisodes
from tdrl.buffers.storage.ring import Ending, Ring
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
        self.planned_rows: int | None = None  # if the disk need not hold a full ring
        self._lock = held
        self._start_from(ring.manifest)

    @property
    def headroom(self) -> int:
        """The rows that can be appended before the next commit; at least `margin` after one."""
        return self.ring.manifest.ring - (self.ring.manifest.head - self._committed_tail)

    def declare(self, fields: list[Field]) -> None:
        """Fix the schema, if the disk can hold the rows to come."""
        before = self.ring.manifest
        self.ring.adopt(replace(before, fields=fields))
        try:
            self.check_space()
        except StorageError:
            self.ring.adopt(before)
            raise
        self._changed = True

    def check_space(self) -> None:
        """Raise `StorageError` unless the disk can hold the rows to come, and the format a ring."""
        capacity, rows = self.ring.manifest.capacity, self.ring.manifest.ring
        rows = min(rows, self.planned_rows or rows)
        needed = sum(column.unreserved_bytes(rows) for column in self.ring.row_columns)
        free = shutil.disk_usage(self.ring.folder).free
        if needed > free:
            raise StorageError(
                f"A buffer of {min(capacity, rows):,} steps needs {needed:,} more bytes in "
                f"{self.ring.folder}, and {free:,} are free. Free some space, or give a new "
                "buffer a lower capacity."
            )
        if self.ring.manifest.ring > _MAX_NUMBER:
            raise StorageError(
                f"A capacity of {capacity:,} is past the limit of 1.9 billion steps. Give a "
                "lower capacity."
            )

    def append(
        self,
        slots: np.ndarray,
        values: dict[Key, np.ndarray],
        ending: Ending,
        start: dict[Key, np.ndarray] | None = None,
    ) -> np.ndarray:
        """Add steps to open episodes. At most `margin` rows fit in one call.

        Args:
            slots: The envs whose episodes go on, shape [envs].
            values: Each field's values, shape [envs, time, ...]. An observation's are those after
                each step.
            ending: How the episodes stand after the last step.
            start: The first observation of a new episode, if `slots` is one env that begins one.

        Returns:
            The rows of the steps, shape [envs, time].
        """
        steps = len(slots) * values[REWARD].shape[1]
        self._require_consistent()
        self._make_room(steps, steps + (start is not None))
        with self._all_or_nothing(slots):
            if start is not None:
                self._begin(slots, self.ring.manifest.head, start)
                self.ring.manifest.head += 1
            rows = self._continue(slots, values)
            if ending != Ending.OPEN:
                self._finish(slots, ending)
        return rows

    def append_pieces(
        self,
        slots: np.ndarray,
        values: dict[Key, np.ndarray],
        lengths: np.ndarray,
        begins: np.ndarray,
        starts: dict[Key, np.ndarray],
        endings: np.ndarray,
    ) -> np.ndarray:
        """Add one piece of an episode for each of many envs. The limit of `append` holds.

        Args:
            slots: The envs, shape [pieces].
            values: Each field's values, shape [steps, ...], as for `append`.
            lengths: Shape [pieces].
            begins: Whether a piece begins an episode, shape [pieces].
            starts: The first observations of those that do.
            endings: Shape [pieces].

        Returns:
            The rows of the steps, shape [steps].
        """
        manifest, steps, new = self.ring.manifest, int(lengths.sum()), int(begins.sum())
        self.truncate(slots[begins])
        self._require_consistent()
        self._make_room(steps, steps + new, new)
        last = manifest.head + (lengths + begins).cumsum() - 1
        first_steps = lengths.cumsum() - lengths
        after = (manifest.head + np.arange(steps) + begins.cumsum().repeat(lengths)) % manifest.ring
        with self._all_or_nothing(slots):
            self._begin(slots[begins], (last - lengths)[begins], starts)
            before = np.roll(after, 1)
            before[first_steps] = self._open.table["last"][slots] % manifest.ring
            self._write(before, after, self._open.table["number"][slots].repeat(lengths), values)
            self.ring.link.array[last % manifest.ring] = Ending.OPEN.value
            self.ring.link.array[before] = after
            rewards = values[REWARD].reshape(steps, -1).sum(1, np.float64)
            self._advance(slots, last, lengths, np.add.reduceat(rewards, first_steps))
            manifest.head += steps + new
            manifest.steps += steps
            self._finish(slots[endings != Ending.OPEN], endings[endings != Ending.OPEN])
        return before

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
        with self._all_or_nothing(self._open.slots([])):
            ring.owner.array[rows[first]] = numbers
            self._write(before, after, numbers.repeat(lengths), values)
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

    def truncate(self, slots: np.ndarray) -> bool:
        """Close as truncated the episodes in these slots, and tell whether there were any."""
        slots = slots[self._open.table["number"][slots] >= 0]
        if len(slots):
            self._require_consistent()
            with self._all_or_nothing(slots):
                self._finish(slots, Ending.TRUNCATED)
        return bool(len(slots))

    def end_older_than(self, rows: int) -> bool:
        """Truncate the open episodes that began more than `rows` ago, and tell whether any did."""
        ages = self.ring.manifest.head - self._open.table["first"]
        return self.truncate(np.flatnonzero(ages > rows))

    def end_abandoned(self) -> None:
        """Truncate what an earlier writer left open. By itself this is no reason to commit."""
        self.truncate(np.arange(len(self._open.table)))
        self._changed = False

    def clear(self) -> None:
        """Evict every episode, those in progress too."""
        manifest = self.ring.manifest
        manifest.open_episodes, manifest.steps = OpenEpisodes(), 0
        manifest.first_episode, manifest.tail = manifest.next_episode, manifest.head
        self._changed = True

    def commit(self, for_checkpoint: bool = False) -> None:
        """Make all steps durable and visible. With `for_checkpoint`, `roll_back` can undo it."""
        self._require_consistent()
        ring, manifest = self.ring, self.ring.manifest
        unsealed = np.sort(np.array(self._unsealed, np.int64))
        if len(held := unsealed[unsealed >= manifest.first_episode]):
            ring.seal(held)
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

    @property
    def _open(self) -> OpenEpisodes:
        return self.ring.manifest.open_episodes

    def _start_from(self, committed: Manifest) -> None:
        self._committed_tail = committed.tail
        self._unsealed: list[int] = []
        self._changed = False
        self._consistent = True

    def _require_consistent(self) -> None:
        if not self._consistent:
            raise StorageError("A write was cut short. Reopen the buffer at its last commit.")

    @contextmanager
    def _all_or_nothing(self, slots: np.ndarray) -> Iterator[None]:
        """Undo a write that Ctrl-C cuts short, so that what came before can still be committed."""
        manifest, unsealed = self.ring.manifest, len(self._unsealed)
        counters = manifest.head, manifest.steps, manifest.next_episode
        before = self._open.table[slots]
        try:
            self._changed, self._consistent = True, False
            yield
        except BaseException:
            manifest.head, manifest.steps, manifest.next_episode = counters
            del self._unsealed[unsealed:]
            self._open.table[slots] = before
            self.ring.reopen_episodes()
            self._consistent = True
            raise
        self._consistent = True

    def _continue(self, slots: np.ndarray, values: dict[Key, np.ndarray]) -> np.ndarray:
        ring, manifest, table = self.ring, self.ring.manifest, self._open.table
        length, newest = values[REWARD].shape[1], table["last"][slots]
        steps = len(slots) * length
        first = manifest.head % manifest.ring
        before: slice | np.ndarray
        after: slice | np.ndarray
        follows = len(slots) == 1 and newest[0] == manifest.head - 1
        if follows and 0 < first <= manifest.ring - length:  # slices are cheaper than indices
            rows = np.arange(first - 1, first + length)[None]
            before, after = slice(first - 1, first + length - 1), slice(first, first + length)
        else:
            rows = np.empty((len(slots), length + 1), np.int64)
            rows[:, 0] = newest
            rows[:, 1:] = np.arange(manifest.head, manifest.head + steps).reshape(-1, length)
            rows %= manifest.ring
            before, after = rows[:, :-1], rows[:, 1:]
        self._write(before, after, table["number"][slots, None], values)
        ring.link.array[rows[:, -1]] = Ending.OPEN.value
        ring.link.array[before] = rows[:, 1:]
        last = np.arange(manifest.head + length - 1, manifest.head + steps, length)
        self._advance(
            slots, last, length, values[REWARD].reshape(len(slots), -1).sum(1, np.float64)
        )
        manifest.head += steps
        manifest.steps += steps
        return rows[:, :-1]

    def _write(self, before: Any, after: Any, owners: Any, values: dict[Key, np.ndarray]) -> None:
        self.ring.owner.array[after] = owners  # first, for readers
        for field in self.ring.manifest.fields:
            own = before if field.kind == "step" else after
            self.ring.fields[field.key].array[own] = values[field.key]

    def _advance(self, slots: np.ndarray, last: np.ndarray, steps: Any, rewards: Any) -> None:
        table = self._open.table
        table["last"][slots] = last
        table["length"][slots] += steps
        table["total_reward"][slots] += rewards

    def _finish(self, slots: np.ndarray, endings: Any) -> None:
        entries = self._open.table[slots]
        self._open.table["number"][slots] = -1
        self.ring.link.array[entries["last"] % self.ring.manifest.ring] = endings
        self.ring.record_entries(entries)
        self._unsealed += entries["number"].tolist()

    def _begin(self, slots: np.ndarray, positions: Any, starts: dict[Key, np.ndarray]) -> None:
        ring, manifest = self.ring, self.ring.manifest
        entries = np.zeros(len(slots), self._open.table.dtype)
        entries["number"] = manifest.next_episode + np.arange(len(slots))
        entries["first"] = entries["last"] = positions
        ring.owner.array[entries["first"] % manifest.ring] = entries["number"]
        for key, value in starts.items():
            ring.fields[key].array[positions % manifest.ring] = value
        ring.record_entries(entries)
        self._open.table[slots] = entries
        manifest.next_episode += len(slots)

    def _make_room(self, steps: int, rows: int, episodes: int = 1) -> None:
        """Evict the oldest episodes, whole. If that or the disk fails, nothing has changed."""
        ring, manifest = self.ring, self.ring.manifest
        oldest, tail, held = manifest.first_episode, manifest.tail, manifest.steps
        head = manifest.head + rows
        most_held, least_tail = manifest.capacity - steps, head - manifest.ring + self.margin
        while held > most_held or tail < least_tail:
            numbers = np.arange(oldest, min(oldest + rows, manifest.oldest_open))
            if not len(numbers):
                raise too_long(manifest.capacity)
            helds = held - ring.records(numbers)["length"].cumsum()
            tails = np.append(ring.records(numbers[1:])["first"], self._first_of(numbers[-1] + 1))
            last = min(int(((helds > most_held) | (tails < least_tail)).sum()), len(numbers) - 1)
            oldest, tail, held = oldest + last + 1, int(tails[last]), int(helds[last])
        if manifest.next_episode + episodes > _MAX_NUMBER:
            raise StorageError("The buffer has seen 2 billion episodes. Merge it into a new one.")
        for column in ring.row_columns:
            if head > len(column.array):
                column.reserve(head)
        ring.index.reserve(manifest.next_episode + episodes)
        manifest.first_episode, manifest.tail, manifest.steps = oldest, tail, held
        if rows > self.headroom:
            self.commit()

    def _first_of(self, number: int) -> int:
        is_next = number == self.ring.manifest.next_episode
        return self.ring.manifest.head if is_next else int(self.ring.records(number)["first"])


def too_long(capacity: int) -> StorageError:
    """Return the error for episodes in progress that do not fit in `capacity` steps."""
    return StorageError(
        f"The episodes in progress do not fit in a capacity of {capacity:,} steps, and only whole, "
        "finished episodes are evicted. The capacity must be at least the number of envs times "
        "the longest episode."
    )
