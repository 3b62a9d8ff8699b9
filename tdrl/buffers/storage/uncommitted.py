"""What a journal has written since its last commit."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from tdrl.buffers.storage.ring import Ring
from tdrl.errors import StorageError


class Uncommitted:
    """Keeps the writes since a commit whole, so that they can always be committed.

    Attributes:
        exists: Whether there is anything to commit.
        unsealed: The episodes that have ended, and have no checksum yet.
    """

    def __init__(self, ring: Ring) -> None:
        self.exists = False
        self.unsealed: list[int] = []
        self._ring, self._is_whole = ring, True

    def require_whole(self) -> None:
        """Raise `StorageError` if a write was cut short, and undoing it was too."""
        if not self._is_whole:
            raise StorageError("A write was cut short. Reopen the buffer at its last commit.")

    @contextmanager
    def all_or_nothing(self) -> Iterator[None]:
        """Undo a write that Ctrl-C cuts short, so that what came before can still be committed."""
        self.require_whole()
        manifest, unsealed = self._ring.manifest, len(self.unsealed)
        counters = manifest.head, manifest.steps, manifest.next_episode
        table = manifest.open_episodes.table
        before = table.tobytes()  # far quicker than `copy`
        try:
            self.exists, self._is_whole = True, False
            yield
        except BaseException:
            manifest.head, manifest.steps, manifest.next_episode = counters
            del self.unsealed[unsealed:]
            table[:] = np.frombuffer(before, table.dtype)
            self._ring.reopen_episodes()
            self._is_whole = True
            raise
        self._is_whole = True
