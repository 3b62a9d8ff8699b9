"""A buffer's files, read as one manifest describes them. See docs/buffer-format.md."""

import zlib
from enum import IntEnum
from pathlib import Path
from typing import Any

import numpy as np

from tdrl.buffers.storage.columns import Column
from tdrl.buffers.storage.manifest import Key, Manifest
from tdrl.buffers.storage.origin import DataOrigin, with_run_settings
from tdrl.errors import StorageError

EPISODE_RECORD = np.dtype(
    [("first", "<i8"), ("last", "<i8"), ("return", "<f8"), ("length", "<i4"), ("crc32", "<u4")]
)
_PIECE_BYTES = 16 << 20
_ROWS_SEALED_AT_ONCE = 1 << 19  # which bounds the memory that a commit takes


class Ending(IntEnum):
    """What an episode's newest row holds in `link.bin`, in place of the row that follows it."""

    OPEN = -1
    TRUNCATED = -2
    TERMINATED = -3
    BOTH = -4


# As plain numbers, which NumPy takes far more quickly.
OPEN, TRUNCATED, TERMINATED, BOTH = map(int, Ending)


class OverwrittenError(StorageError):
    """The writer has overwritten rows of the commit that a reader is on."""


class Ring:
    """A buffer's files as arrays of rows, which are reused from the oldest on.

    Each row is one observation, and the step taken from it unless it is an episode's newest. The
    rows of concurrent episodes interleave, and each links to the next row of its own.

    Attributes:
        reserved: All of `row_columns` have at least so many rows on disk.
    """

    def __init__(self, folder: Path, manifest: Manifest, writable: bool) -> None:
        self.folder = folder
        self.writable = writable
        self.adopt(manifest)

    def adopt(self, manifest: Manifest) -> None:
        """Map the files, and undo whatever was written to open episodes after `manifest`."""
        rows: dict[str, Any] = {"limit": manifest.ring, "used": manifest.head}
        rows["writable"] = self.writable
        fields = {
            f.key: Column(self.folder / f.file, f.dtype, f.shape, **rows) for f in manifest.fields
        }
        link = Column(self.folder / "link.bin", "<i4", (), private=True, **rows)
        owner = Column(self.folder / "episode.bin", "<i4", (), **rows)
        # An episode takes at least two rows.
        self._index_size = manifest.ring // 2
        entries = {**rows, "limit": self._index_size, "used": manifest.next_episode}
        index = Column(self.folder / "index.bin", EPISODE_RECORD, (), private=True, **entries)

        self.manifest = manifest
        self.fields: dict[Key, Column] = fields
        self.link, self.owner, self.index = link, owner, index
        self.reserved = 0
        self.reopen_episodes()

    def reopen_episodes(self) -> None:
        """Mark the manifest's open episodes as ending where it says, whatever was written since."""
        newest = self.manifest.open_episodes.entries["last"]
        if len(newest):
            self.link.array[newest % self.manifest.ring] = Ending.OPEN
        self.record_open_episodes()

    @property
    def origin(self) -> DataOrigin:
        """The task that the data is from."""
        return with_run_settings(self.manifest.read_origin(), self.folder)

    @property
    def row_columns(self) -> list[Column]:
        """The columns that have an entry for each row."""
        return [*self.fields.values(), self.link, self.owner]

    def reserve(self, rows: int) -> None:
        """Grow the `row_columns` to at least so many rows, or to the whole ring."""
        for column in self.row_columns:
            column.reserve(rows)
        self.reserved = min(len(column.array) for column in self.row_columns)

    def record(self, numbers: Any, *columns: Any) -> None:
        """Write the index entry of an episode; or of several, given as a column for each part."""
        places = numbers % self._index_size
        for name, column in zip(EPISODE_RECORD.names or (), columns, strict=True):
            self.index.array[name][places] = column

    def records(self, numbers: Any) -> Any:
        """Return the index entries of the episodes with these numbers; a single one is a view."""
        return self.index.array[numbers % self._index_size]

    def all_records(self) -> np.ndarray:
        """Return a copy of the index entries of the episodes held, oldest first."""
        self.record_open_episodes()
        entries: np.ndarray = self.records(
            np.arange(self.manifest.first_episode, self.manifest.next_episode)
        )
        return entries

    def skip_to(self, number: int) -> None:
        """Have a reader take the finished episodes before this one as evicted."""
        manifest = self.manifest
        if len(skipped := self.records(np.arange(manifest.first_episode, number))):
            rest = self.all_records()[len(skipped) :]
            manifest.tail = int(rest["first"].min(initial=manifest.head))
            manifest.steps -= int(skipped["length"].sum())
            manifest.first_episode = number

    def record_open_episodes(self) -> None:
        """Update the index entries of the open episodes, which appending does not do."""
        self.record_entries(self.manifest.open_episodes.entries)

    def record_entries(self, entries: np.ndarray) -> None:
        """Write entries of `OpenEpisodes.table` in the index, without checksums."""
        if len(entries):
            columns = (entries[name] for name in ("first", "last", "total_reward", "length"))
            self.record(entries["number"], *columns, 0)

    def is_step(self, rows: np.ndarray) -> np.ndarray:
        """Tell for each row between tail and head whether it holds a step that is not evicted."""
        steps: np.ndarray = self.link.array.take(rows) >= 0
        if self.manifest.first_episode:
            steps &= self.owner.array.take(rows) >= self.manifest.first_episode
        return steps

    def steps_among(self, rows: np.ndarray) -> np.ndarray:
        """Return the rows for which `is_step` is true."""
        return rows.compress(self.is_step(rows))

    def in_window(self, rows: np.ndarray) -> np.ndarray:
        """Tell for each row whether it lies between tail and head."""
        manifest = self.manifest
        inside: np.ndarray = (rows - manifest.tail) % manifest.ring < manifest.head - manifest.tail
        return inside

    def index_of(self, rows: np.ndarray) -> np.ndarray:
        """Return the lasting indices of steps that are held: their positions plus one ring."""
        manifest = self.manifest
        turns, first = divmod(manifest.tail, manifest.ring)
        index: np.ndarray = np.add(rows, (turns + 1) * manifest.ring, dtype=np.int64, order="C")
        if first + manifest.head - manifest.tail > manifest.ring:
            index += (rows < first) * manifest.ring
        return index

    def rows_of(self, number: int) -> np.ndarray:
        """Return an episode's rows in order, shape [length + 1], with its newest observation."""
        entry = self.records(number)
        first, last = int(entry["first"]), int(entry["last"])
        if not self.manifest.tail <= first < last < self.manifest.head:
            raise self.damage(f"the index entry of episode {self.episode_id(number)}")
        rows = np.arange(first, last + 1) % self.manifest.ring
        own: np.ndarray = rows[self.owner.array.take(rows) == number]
        return own

    def verified_rows_of(self, number: int) -> np.ndarray:
        """Return `rows_of(number)`, after checking the episode's links and checksum."""
        rows, entry = self.rows_of(number), self.records(number)
        linked = np.array_equal(self.link.array.take(rows[:-1]), rows[1:])
        sealed = not entry["crc32"] or entry["crc32"] == self.checksum(rows)
        if not (linked and sealed and len(rows) == entry["length"] + 1):
            raise self.damage(f"episode {self.episode_id(number)}")
        return rows

    def checksum(self, rows: np.ndarray) -> int:
        """Return the CRC-32 of the episode in these rows."""
        crc = 0
        for column, has_last in self._checked_columns():
            own, size = rows if has_last else rows[:-1], _PIECE_BYTES // column.row_bytes + 1
            for start in range(0, len(own), size):
                crc = zlib.crc32(column.array.take(own[start : start + size], axis=0).data, crc)
        return crc

    def checksums(self, rows: np.ndarray, lengths: np.ndarray) -> list[int]:
        """Return the `checksum` of each of several episodes, whose `rows` follow each other."""
        stops = (lengths + 1).cumsum()
        starts = stops - lengths - 1
        if len(rows) * max(column.row_bytes for column in self.row_columns) > _PIECE_BYTES:
            return [self.checksum(rows[a:b]) for a, b in zip(starts, stops, strict=True)]
        sums = [0] * len(lengths)
        for column, has_last in self._checked_columns():
            data, size = column.array.take(rows, axis=0).tobytes(), column.row_bytes
            spans = (starts * size).tolist(), ((stops - 1 + has_last) * size).tolist()
            sums = [zlib.crc32(data[a:b], crc) for a, b, crc in zip(*spans, sums, strict=True)]
        return sums

    def verified_steps_of(self, numbers: np.ndarray) -> np.ndarray:
        """Return the rows of the steps of episodes, in order, checked as by `verified_rows_of`.

        Args:
            numbers: Rising, and near each other, since all rows between them are scanned.
        """
        entries, manifest = self.records(numbers), self.manifest
        first, last, lengths = entries["first"].min(), entries["last"].max(), entries["length"]
        if len(numbers) > 1 and manifest.tail <= first < last < manifest.head:
            rows = self._rows_of_all(numbers, first, last)
            links, sealed = self.link.array.take(rows), entries["crc32"] != 0
            steps = np.flatnonzero(links[:-1] == rows[1:])
            if (
                np.array_equal(np.delete(np.arange(len(rows)), steps), (lengths + 1).cumsum() - 1)
                and (self.checksums(rows, lengths) == entries["crc32"])[sealed].all()
            ):
                return rows[steps]
        # One by one, which is quicker for a single episode, and names the one that is damaged.
        return np.concatenate([self.verified_rows_of(number)[:-1] for number in numbers.tolist()])

    def seal(self, numbers: np.ndarray) -> None:
        """Write the checksums of finished episodes, whose numbers rise."""
        parts = self.records(numbers)["first"] // _ROWS_SEALED_AT_ONCE  # all between are scanned
        for some in np.split(numbers, np.flatnonzero(np.diff(parts)) + 1):
            entries = self.records(some)
            rows = self._rows_of_all(some, entries["first"].min(), entries["last"].max())
            sums = self.checksums(rows, entries["length"])
            self.index.array["crc32"][some % self._index_size] = sums

    def _rows_of_all(self, numbers: np.ndarray, first: int, last: int) -> np.ndarray:
        rows = np.arange(first, last + 1) % self.manifest.ring
        rows = rows[np.isin(self.owner.array.take(rows), numbers)]
        ordered: np.ndarray = rows[self.owner.array.take(rows).argsort(kind="stable")]
        return ordered

    def _checked_columns(self) -> list[tuple[Column, bool]]:
        """What a checksum covers, and whether that includes an episode's last row."""
        fields = self.manifest.fields
        return [(self.link, True), *((self.fields[f.key], f.kind == "observation") for f in fields)]

    def episode_id(self, number: Any) -> Any:
        """Return the public ids of the episodes with these numbers."""
        return number + self.manifest.id_offset

    def check_not_overwritten(self) -> None:
        """Raise `OverwrittenError` if the writer has reached this reader's rows.

        Call it after reading. The writer reaches the tail first, and changes its owner first.
        """
        manifest = self.manifest
        if self.writable or not manifest.steps:
            return
        if self.owner.array[manifest.tail % manifest.ring] != manifest.first_episode:
            if Manifest.read(self.folder).commit == manifest.commit:
                raise StorageError(f"The buffer in {self.folder} is damaged, in its oldest row.")
            raise OverwrittenError(
                f"The writer of {self.folder} has overwritten rows since it was opened here. "
                "Call refresh(), or try again when the writer has stopped."
            )

    def damage(self, where: str) -> StorageError:
        """Return the error for damage in `where`, unless a writer's overwriting explains it."""
        self.check_not_overwritten()
        return StorageError(f"The buffer in {self.folder} is damaged, in {where}.")
