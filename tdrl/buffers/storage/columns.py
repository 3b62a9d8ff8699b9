"""Memory-mapped arrays that grow on disk as they are filled."""

import math
import mmap
import os
from pathlib import Path

import numpy as np
import numpy.typing as npt

from tdrl import system
from tdrl.errors import StorageError

_MIN_GROWTH_BYTES = 1 << 16


class Column:
    """A memory-mapped file of raw rows, whose `array` has shape [rows so far, *shape].

    Args:
        limit: The most rows that it can grow to.
        used: The rows that must exist already.
        writable: Whether changes go to the file.
        private: Whether a read-only column can be changed in memory.
    """

    def __init__(
        self,
        path: Path,
        dtype: npt.DTypeLike,
        shape: tuple[int, ...],
        *,
        limit: int,
        used: int,
        writable: bool,
        private: bool = False,
    ) -> None:
        self.path = path
        self.row_bytes = np.dtype(dtype).itemsize * math.prod(shape)
        self.array: np.ndarray = np.empty((0, *shape), dtype)
        self._limit = limit
        self._mapping: mmap.mmap | None = None
        read_only = mmap.ACCESS_COPY if private else mmap.ACCESS_READ
        self._access = mmap.ACCESS_WRITE if writable else read_only
        needed = min(used, limit) * self.row_bytes
        if needed:
            size = path.stat().st_size if path.is_file() else None
            if size is None or size < needed:
                found = "is missing" if size is None else f"is truncated to {size:,} bytes"
                raise StorageError(f"The buffer is damaged: {path} {found}; it needs {needed:,}.")
            # Only the part in use is known to be reserved: a crash may have cut a growth short.
            self._map(min(used, limit))

    def unreserved_bytes(self, rows: int) -> int:
        """Return the disk space that the column still needs to hold `rows`."""
        on_disk = self.path.stat().st_size if self.path.exists() else 0
        return max(rows * self.row_bytes - on_disk, 0)

    def reserve(self, rows: int) -> None:
        """Grow to at least `rows` now, since a full disk under a mapped page kills the process."""
        if min(rows, self._limit) <= len(self.array):
            return
        rows = min(rows + max(rows // 16, _MIN_GROWTH_BYTES // self.row_bytes), self._limit)
        descriptor = os.open(self.path, os.O_RDWR | os.O_CREAT | getattr(os, "O_BINARY", 0), 0o666)
        before = os.fstat(descriptor).st_size
        try:
            _allocate(descriptor, self.array.nbytes, rows * self.row_bytes)
        except OSError as error:
            os.ftruncate(descriptor, before)
            raise StorageError(
                f"Cannot grow {self.path} by {rows * self.row_bytes - before:,} bytes: "
                f"{error.strerror}. What the buffer holds is intact; free some disk space."
            ) from error
        finally:
            os.close(descriptor)
        self._map(rows)

    def flush(self) -> None:
        """Write the changed pages to disk."""
        if self._mapping is None:
            return
        try:
            system.flush_mapping(self._mapping, self.path)
        except OSError as error:
            raise StorageError(
                f"Cannot write {self.path}: {error.strerror}. The last commit is unchanged."
            ) from error

    def _map(self, rows: int) -> None:
        try:
            with self.path.open("r+b" if self._access == mmap.ACCESS_WRITE else "rb") as file:
                self._mapping = mmap.mmap(file.fileno(), rows * self.row_bytes, access=self._access)
        except OSError as error:
            raise StorageError(f"Cannot open {self.path}: {error.strerror}.") from error
        flat = np.frombuffer(self._mapping, self.array.dtype)
        self.array = flat.reshape(rows, *self.array.shape[1:])


def _allocate(descriptor: int, start: int, end: int) -> None:
    if hasattr(os, "posix_fallocate"):
        os.posix_fallocate(descriptor, start, end - start)
        return
    position = os.lseek(descriptor, 0, os.SEEK_END)
    while position < end:
        position += os.write(descriptor, bytes(min(end - position, 1 << 20)))
