"""Temporary folders for transfers, which go away however the transfer ends."""

import signal
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tdrl.errors import StorageError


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


@contextmanager
def unwinding_on_sigterm() -> Iterator[None]:
    """Make SIGTERM raise `SystemExit`, where it would end the process without cleaning up."""
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGTERM) is not signal.SIG_DFL:
        yield
        return
    signal.signal(signal.SIGTERM, _exit)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _exit(number: int, _: object) -> None:
    signal.signal(number, signal.SIG_IGN)  # launchers such as `timeout` deliver it twice
    raise SystemExit(128 + number)
