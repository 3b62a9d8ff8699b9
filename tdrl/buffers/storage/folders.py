"""Which folders hold a run's buffers, and which may take a new one."""

import os
from pathlib import Path

import numpy as np

from tdrl.buffers.storage.journal import LOCK_FILE
from tdrl.buffers.storage.manifest import MANIFEST_FILE, Manifest
from tdrl.buffers.storage.ring import Ring
from tdrl.errors import StorageError


def buffer_folders(path: str | os.PathLike[str]) -> list[Path]:
    """Return `path` as an absolute path, or if it is a run the buffers of its ranks, in order."""
    folder = Path(path).expanduser().absolute()
    if (folder / MANIFEST_FILE).exists() or not (folder / "buffer" / MANIFEST_FILE).exists():
        return [folder]
    ranks = sorted(int(rank.name) for rank in folder.glob("ranks/*") if rank.name.isdecimal())
    first, others = folder / "buffer", [folder / "ranks" / str(rank) / "buffer" for rank in ranks]
    # The ranks of an offline run all have the same data.
    return [first, *(each for each in others if not np.array_equal(_index(each), _index(first)))]


def run_of_rank(folder: Path) -> Path:
    """Return the run of which `folder` is a rank's buffer, or else `folder` itself."""
    if folder.name != "buffer":
        return folder
    return folder.parents[2] if folder.parent.parent.name == "ranks" else folder.parent


def require_vacant(folder: Path) -> None:
    """Refuse a folder that has anything in it."""
    if (folder / MANIFEST_FILE).exists():
        raise StorageError(
            f"{folder} already holds a buffer. Use EpisodicBuffer.open to go on with it."
        )
    leftovers = {LOCK_FILE, f".{MANIFEST_FILE}.partial"}
    if folder.exists() and (not folder.is_dir() or {p.name for p in folder.iterdir()} - leftovers):
        raise StorageError(f"{folder} is not an empty folder, so no buffer was created there.")


def _index(folder: Path) -> np.ndarray:
    return Ring(folder, Manifest.read(folder), writable=False).all_records()
