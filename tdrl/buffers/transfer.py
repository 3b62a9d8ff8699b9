"""Moving whole episodes between buffers."""

import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from tdrl.buffers.episodic import EpisodicBuffer
from tdrl.buffers.journal import too_long
from tdrl.errors import StorageError


def copy_episodes(source: EpisodicBuffer, target: EpisodicBuffer) -> int:
    """Append the newest episodes of `source` that fit in `target`, and return their steps.

    Unfinished episodes arrive as truncated. In an unused target the episodes keep their ids.
    """
    check_compatible(source, target)
    episodes = source.episodes()
    newest_first = episodes.lengths[::-1].cumsum()
    skipped = len(episodes) - int(np.searchsorted(newest_first, target.capacity, side="right"))
    if skipped == len(episodes):
        if skipped:
            raise too_long(target.capacity)
        return 0
    manifest = target.storage.ring.manifest
    if not manifest.next_episode:
        manifest.id_offset = int(episodes.ids[skipped])
    keys, wanted = target.writer.keys, {field.key for field in target.fields or source.fields}
    if not manifest.head:
        wanted |= {field.key for field in source.fields if keys.is_requested(field.key)}
    keys.include(field for field in source.fields if field.key in wanted)
    unwanted = [field.key for field in source.fields if field.key not in wanted]
    unwanted += [("next", *key) for key in unwanted]
    for index in range(skipped, len(episodes)):
        target.add_episode(episodes[index].exclude(*unwanted))
    return int(episodes.lengths[skipped:].sum())


def merge_buffers(
    sources: Sequence[str | os.PathLike[str]],
    destination: str | os.PathLike[str],
    capacity: int | None = None,
) -> EpisodicBuffer:
    """Copy buffers, in order, into a new one, and return that for reading.

    Args:
        sources: The folders of buffers or runs.
        destination: A new folder.
        capacity: The new buffer's; enough for all if None.
    """
    buffers = [EpisodicBuffer.open(source) for source in sources]
    if not buffers:
        raise ValueError("Give at least one buffer to merge.")
    named = next((buffer for buffer in buffers if buffer.env), buffers[0])
    keys = {frozenset(field.key for field in buffer.fields) for buffer in buffers if buffer.fields}
    if len(keys) > 1:
        different = sorted(frozenset.union(*keys) - frozenset.intersection(*keys))
        raise StorageError(f"Only some of the buffers have {different}, so they cannot be merged.")
    if capacity is None:
        capacity = max(sum(room_for(buffer) for buffer in buffers), 1)
    with new_buffer(destination, capacity, named.env, named.action_repeat) as merged:
        for buffer in buffers:
            copy_episodes(buffer, merged)
    return EpisodicBuffer.open(destination)


def room_for(buffer: EpisodicBuffer) -> int:
    """Return a capacity that is sure to hold all of `buffer`, however short its episodes."""
    return len(buffer) + len(buffer.episodes())


@contextmanager
def new_buffer(
    destination: str | os.PathLike[str], capacity: int, env: str | None, action_repeat: int
) -> Iterator[EpisodicBuffer]:
    """Yield a buffer to fill, which appears at `destination` only once it is complete."""
    folder = Path(destination).absolute()
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise StorageError(f"{folder} already exists. Name a new folder.")
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        scratch = Path(tempfile.mkdtemp(prefix=f".{folder.name}.", dir=folder.parent))
    except OSError as error:
        raise StorageError(f"Cannot create {folder}: {error.strerror}.") from error
    try:
        with EpisodicBuffer(scratch / "new", capacity, env=env, action_repeat=action_repeat) as new:
            yield new
        if folder.exists():
            folder.rmdir()
        (scratch / "new").rename(folder)
    finally:
        shutil.rmtree(scratch)


def check_compatible(source: EpisodicBuffer, target: EpisodicBuffer) -> None:
    """Raise `StorageError` unless `source` has the env, action repeat and fields of `target`."""
    if source.env and target.env and source.env != target.env:
        raise StorageError(f"{source.path} holds data of {source.env}, not of {target.env}.")
    if source.action_repeat != target.action_repeat:
        raise StorageError(
            f"{source.path} was collected with action repeat {source.action_repeat}, not "
            f"{target.action_repeat}. A run can use it with --action-repeat {source.action_repeat}."
        )
    offered = {field.key: field.describe() for field in source.fields}
    for field in target.fields if offered else ():
        if offered.get(field.key) != field.describe():
            raise StorageError(
                f"{source.path} holds another env's data: its {'.'.join(field.key)} is "
                f"{offered.get(field.key, 'missing')}, where {field.describe()} is needed."
            )
