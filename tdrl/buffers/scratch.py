"""Temporary folders for transfers, which go away however the transfer ends."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tdrl.errors import StorageError
from tdrl.global_state import unwinding_on_sigterm


@contextmanager
def scratch_beside(path: Path) -> Iterator[Path]:
    """Yield a temporary folder on the disk of `path`, since the system's may be in memory."""
    try:
        parent = next(folder for folder in path.absolute().parents if folder.exists())
        with (
            unwinding_on_sigterm(),
            tempfile.TemporaryDirectory(
                prefix=f".{path.name}.", dir=parent, ignore_cleanup_errors=True
            ) as folder,
        ):
            yield Path(folder)
    except OSError as error:
        raise StorageError(f"Cannot write {path}: {error.strerror or error}.") from error
