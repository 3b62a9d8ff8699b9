"""The one writer of a buffer's files: appending, evicting and committing."""

import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock, Timeout

from tdrl.buffers.storage.manifest import Field, Key, Manifest
from tdrl.buffers.storage.open_episodes import OpenEpisodes
from tdrl.buffers.storage.ring import OPEN, Ending, Ring
from tdrl.buffers.storage.uncommitted import Uncommitted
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
        self._open_since = 0  # no episode in progress is older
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
        self._uncommitted.exists = True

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
        slot: int,
        values: dict[Key, np.ndarray],
        ending: int,
        start: dict[Key, np.ndarray] | None = None,
    ) -> np.ndarray:
        """Add steps to one env's episode. At most `margin` rows fit in one call.

        Args:
            slot: The env's place among the open episodes.
            values: Each field's values, shape [time, ...]. An observation's are those after each
                step.
            ending: The `Ending` of the episode after the last step.
            start: The first observation, if the steps begin an episode.

        Returns:
            The indices of the steps, shape [time].
        """
        ring, manifest, table = self.ring, self.ring.manifest, self._open.table
        steps, size = len(values[REWARD]), manifest.ring
        self._make_room(steps, steps + (start is not None))
        with self._uncommitted.all_or_nothing():
            if start is not None:
                self._begin(slot, manifest.next_episode, manifest.head, start)
                manifest.head, manifest.next_episode = manifest.head + 1, manifest.next_episode + 1
            number, first, last, length, total = table.item(slot)
            head, row = manifest.head, manifest.head % size
            index = np.arange(head - 1 + size, head + steps + size)
            index[0] = last + size
            rows = index % size
            before: slice | np.ndarray
            after: slice | np.ndarray
            if last == head - 1 and 0 < row <= size - steps:  # slices are cheaper than indices
                before, after = slice(row - 1, row + steps - 1), slice(row, row + steps)
            else:
                before, after = rows[:-1], rows[1:]
            self._write(before, after, number, values)
            last, length = head + steps - 1, length + steps
            ring.link.array[last % size] = ending
            ring.link.array[before] = rows[1:]
            total += np.add.reduce(values[REWARD], None, np.float64)
            table[slot] = number if ending == OPEN else -1, first, last, length, total
            if ending != OPEN:
                ring.record(number, first, last, total, length, 0)
                self._uncommitted.unsealed.append(number)
            manifest.head, manifest.steps = head + steps, manifest.steps + steps
        return index[:-1]

    def append_to_all(self, slots: np.ndarray, values: dict[Key, np.ndarray]) -> np.ndarray:
        """Add steps, [envs, time], to episodes that all go on. The rest is as for `append`."""
        ring, manifest, table = self.ring, self.ring.manifest, self._open.table
        envs, length = values[REWARD].shape[:2]
        steps = envs * length
        self._make_room(steps, steps)
        with self._uncommitted.all_or_nothing():
            positions = np.empty((envs, length + 1), np.int64)
            positions[:, 0] = table["last"][slots]
            positions[:, 1:] = np.arange(manifest.head, manifest.head + steps).reshape(-1, length)
            rows = positions % manifest.ring
            before, after = rows[:, :-1], rows[:, 1:]
            self._write(before, after, table["number"][slots, None], values)
            ring.link.array[rows[:, -1]] = OPEN
            ring.link.array[before] = after
            rewards = np.add.reduce(values[REWARD].reshape(envs, -1), 1, np.float64)
            self._advance(slots, positions[:, -1], length, rewards)
            manifest.head, manifest.steps = manifest.head + steps, manifest.steps + steps
        return positions[:, :-1] + manifest.ring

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
        self._make_room(steps, steps + new, new)
        last = manifest.head + (lengths + begins).cumsum() - 1
        first_steps = lengths.cumsum() - lengths
        after = (manifest.head + np.arange(steps) + begins.cumsum().repeat(lengths)) % manifest.ring
        with self._uncommitted.all_or_nothing():
            numbers = manifest.next_episode + np.arange(new)
            self._begin(slots[begins], numbers, (last - lengths)[begins], starts)
            manifest.next_episode += new
            before = np.roll(after, 1)
            before[first_steps] = self._open.table["last"][slots] % manifest.ring
            self._write(before, after, self._open.table["number"][slots].repeat(lengths), values)
            self.ring.link.array[last % manifest.ring] = OPEN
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
        self._make_room(steps, steps + count, count)
        numbers = manifest.next_episode + np.arange(count)
        rows = np.arange(manifest.head, manifest.head + steps + count) % manifest.ring
        last = (lengths + 1).cumsum() - 1
        first = last - lengths
        before, after = np.delete(rows, last), np.delete(rows, first)
        with self._uncommitted.all_or_nothing():
            ring.owner.array[rows[first]] = numbers
            self._write(before, after, numbers.repeat(lengths), values)
            for key, value in starts.items():
                ring.fields[key].array[rows[first]] = value
            ring.link.array[before], ring.link.array[rows[last]] = after, endings
            rewards = values[REWARD].reshape(steps, -1).sum(1, np.float64)
            returns = np.add.reduceat(rewards, lengths.cumsum() - lengths)
            spans = manifest.head + first, manifest.head + last
            ring.record(numbers, *spans, returns, lengths, ring.checksums(rows, lengths))
            manifest.head += steps + count
            manifest.steps += steps
            manifest.next_episode += count
        return before

    def truncate(self, slots: np.ndarray) -> bool:
        """Close as truncated the episodes in these slots, and tell whether there were any."""
        slots = slots[self._open.table["number"][slots] >= 0]
        if len(slots):
            with self._uncommitted.all_or_nothing():
                self._finish(slots, Ending.TRUNCATED)
        return bool(len(slots))

    def end_older_than(self, rows: int) -> bool:
        """Truncate the open episodes that began more than `rows` ago, and tell whether any did."""
        head = self.ring.manifest.head
        if head - self._open_since <= rows:
            return False
        any_did = self.truncate(np.flatnonzero(head - self._open.table["first"] > rows))
        self._open_since = int(self._open.entries["first"].min(initial=head))
        return any_did

    def end_abandoned(self) -> None:
        """Truncate what an earlier writer left open. By itself this is no reason to commit."""
        self.truncate(np.arange(len(self._open.table)))
        self._uncommitted.exists = False

    def clear(self) -> None:
        """Evict every episode, those in progress too."""
        manifest = self.ring.manifest
        manifest.open_episodes, manifest.steps = OpenEpisodes(), 0
        manifest.first_episode, manifest.tail = manifest.next_episode, manifest.head
        self._uncommitted.exists = True

    def commit(self, for_checkpoint: bool = False) -> None:
        """Make all steps durable and visible. With `for_checkpoint`, `roll_back` can undo it."""
        self._uncommitted.require_whole()
        ring, manifest = self.ring, self.ring.manifest
        unsealed = np.sort(np.array(self._uncommitted.unsealed, np.int64))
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
            if commit and self._uncommitted.exists and self.ring.folder.is_dir():
                self.commit()
        finally:
            self._uncommitted.exists = False
            self._lock.release()

    @property
    def _open(self) -> OpenEpisodes:
        return self.ring.manifest.open_episodes

    def _start_from(self, committed: Manifest) -> None:
        self._committed_tail = committed.tail
        self._open_since = committed.tail
        self._uncommitted = Uncommitted(self.ring)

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
        self._uncommitted.unsealed += entries["number"].tolist()

    def _begin(
        self, slots: Any, numbers: Any, positions: Any, starts: dict[Key, np.ndarray]
    ) -> None:
        """Write the first observation of one episode, or with arrays those of several."""
        ring, table = self.ring, self._open.table
        rows = positions % ring.manifest.ring
        ring.owner.array[rows] = numbers
        for key, value in starts.items():
            ring.fields[key].array[rows] = value
        ring.record(numbers, positions, positions, 0.0, 0, 0)
        table["number"][slots] = numbers
        table["first"][slots] = table["last"][slots] = positions
        table["length"][slots] = table["total_reward"][slots] = 0

    def _make_room(self, steps: int, rows: int, episodes: int = 1) -> None:
        """Evict the oldest episodes, whole. If that or the disk fails, nothing has changed."""
        self._uncommitted.require_whole()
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
        if min(head, manifest.ring) > ring.reserved:
            ring.reserve(head)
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
