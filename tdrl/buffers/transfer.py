"""Moving whole episodes between buffers."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from tensordict import TensorDictBase

from tdrl import system
from tdrl.buffers.episodes import Episodes
from tdrl.buffers.episodic import EpisodicBuffer
from tdrl.buffers.overview import ranges, widest
from tdrl.buffers.rewards import RewardFunction, name_of_function, with_rewards
from tdrl.buffers.scratch import scratch_beside
from tdrl.buffers.storage.folders import buffer_folders, run_of_rank
from tdrl.buffers.storage.manifest import Field, Key
from tdrl.buffers.storage.origin import DataOrigin, require_same_origin
from tdrl.buffers.storage.ring import Ring
from tdrl.errors import StorageError

_COPY = "(copy)"
_FEWEST_COPIED = 10  # steps, since fewer can be the same by chance


def open_all(*paths: str | os.PathLike[str]) -> list[EpisodicBuffer]:
    """Open buffers to read. A run stands for the buffer of each of its ranks."""
    folders = [folder for path in paths for folder in buffer_folders(path)]
    return without_repeats([EpisodicBuffer.open(folder) for folder in folders])


def without_repeats(buffers: list[EpisodicBuffer]) -> list[EpisodicBuffer]:
    """Have the readers of a run's ranks show only once the earlier data that each has copied."""
    kept: list[EpisodicBuffer] = []
    for buffer in buffers:
        ring, run = buffer.storage.ring, run_of_rank(buffer.path)
        peers = [each.storage.ring for each in kept if run_of_rank(each.path) == run]
        ring.skip_to(max((_end_of_copies(ring, peer) for peer in peers), default=0))
        if len(buffer) or not peers:
            kept.append(buffer)
    return kept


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
            raise StorageError(
                f"The newest episode of {source.path} has {episodes.lengths[-1]:,} steps, and only "
                f"whole ones are copied. Raise --capacity from {target.capacity} to at least that."
            )
        return 0
    manifest = target.storage.ring.manifest
    if not manifest.next_episode:
        manifest.id_offset = int(episodes.ids[skipped])
    if source.origin.mixed:
        manifest.set_origin(target.origin.accepting(source.origin.mixed))
    keys, wanted = target.writer.keys, target.fields or source.fields
    if not manifest.head:
        wanted += [field for field in source.fields if keys.is_requested(field.key)]
    unwanted = surplus(source.fields, wanted)
    keys.include(field for field in source.fields if field.key not in unwanted)
    newest = episodes[np.arange(skipped, len(episodes))]
    try:
        for block in newest.blocks():
            target.extend(conform(block.exclude(*unwanted), target.fields), source=_COPY)
    finally:
        target.end_episodes(source=_COPY)  # still open only if the copy failed
    return int(newest.lengths.sum())


def write_episodes(
    episodes: Episodes,
    destination: str | os.PathLike[str],
    rewards: RewardFunction | None,
    name: str | None,
) -> EpisodicBuffer:
    """Write episodes as a new buffer. The arguments are those of `Episodes.write`."""
    if not len(episodes):
        raise StorageError("No episode is selected, so no buffer was written.")
    origin = episodes.origin
    if rewards is not None:
        origin = replace(origin, rewards=(*origin.rewards, name or name_of_function(rewards)))
    capacity = int(episodes.lengths.sum()) + len(episodes)
    with new_buffer(destination, capacity, origin=origin) as new:
        new.writer.keys.include(episodes.fields)
        if rewards is None:
            for block in episodes.blocks():
                new.extend(block)
        else:
            for episode in episodes:
                new.add_episode(with_rewards(episode, rewards))
    return EpisodicBuffer.open(destination)


def merge_buffers(
    sources: Sequence[str | os.PathLike[str]],
    destination: str | os.PathLike[str],
    capacity: int | None = None,
    accept: Iterable[str] = (),
) -> EpisodicBuffer:
    """Copy buffers, in order, into a new one, and return that for reading.

    Args:
        sources: The folders of buffers or runs.
        destination: A new folder.
        capacity: The new buffer's; enough for all if None.
        accept: What their origins may differ in, such as `env-kwargs`. The first one's is kept.
    """
    buffers = open_all(*sources)
    if not buffers:
        raise ValueError("Give at least one buffer to merge.")
    origins = [buffer.origin for buffer in buffers]
    origin = max(origins, key=lambda each: (bool(each.env), each.env_kwargs is not None))
    spaces = [each.spaces for each in origins if each.spaces]
    if not (origin.env and origin.spaces):  # each log may have bounds of its own
        origin = replace(origin, spaces=widest(spaces) if len(spaces) == len(origins) else None)
    keys = {frozenset(field.key for field in buffer.fields) for buffer in buffers if buffer.fields}
    if len(keys) > 1:
        different = sorted(frozenset.union(*keys) - frozenset.intersection(*keys))
        raise StorageError(f"Only some of the buffers have {different}, so they cannot be merged.")
    if capacity is None:
        capacity = max(sum(room_for(buffer) for buffer in buffers), 1)
    with new_buffer(destination, capacity, origin=origin.accepting(accept)) as merged:
        for buffer in buffers:
            copy_episodes(buffer, merged)
    return EpisodicBuffer.open(destination)


def room_for(buffer: EpisodicBuffer) -> int:
    """Return a capacity that is sure to hold all of `buffer`, however short its episodes."""
    return len(buffer) + buffer.episode_count


@contextmanager
def new_buffer(
    destination: str | os.PathLike[str], capacity: int, origin: DataOrigin
) -> Iterator[EpisodicBuffer]:
    """Yield a buffer to fill, which appears at `destination` only once it is complete."""
    folder = Path(destination).expanduser().absolute()
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise StorageError(f"{folder} already exists. Name a new folder.")
    with scratch_beside(folder) as scratch:
        with EpisodicBuffer(scratch / "new", capacity, origin=origin) as new:
            yield new
        folder.parent.mkdir(parents=True, exist_ok=True)
        if folder.exists():
            folder.rmdir()
        system.move_folder(scratch / "new", folder)


def check_compatible(source: EpisodicBuffer, target: EpisodicBuffer) -> None:
    """Raise `StorageError` unless `source` has the origin and the fields of `target`.

    A difference that the origin of `target` accepts is only warned of. Numbers may be of another
    precision, such as float64 for float32.
    """
    require_same_origin(source.origin, target.origin, source.path)
    offered = {field.key: field for field in source.fields}
    for field in target.fields if offered else ():  # an unused buffer has none yet
        found = offered.get(field.key)
        if found is None or not _can_become(found, field):
            advice = "" if source.env else " If it is a log of this env, import it with --env."
            raise StorageError(
                f"{source.path} holds another env's data: its {'.'.join(field.key)} is "
                f"{found.describe() if found else 'missing'}, where {field.describe()} is needed."
                + advice
            )
    _check_actions(source, target.origin)


def surplus(fields: Sequence[Field], wanted: Sequence[Field]) -> list[Key]:
    """Return the keys that a step has for those of `fields` that are not `wanted`."""
    keys = {field.key for field in fields} - {field.key for field in wanted}
    return [*keys, *(("next", *key) for key in keys)]


def conform(steps: TensorDictBase, fields: Sequence[Field]) -> TensorDictBase:
    """Give steps of a compatible buffer the dtypes and shapes of `fields`, in place."""
    for field in fields:
        dtype = torch.from_numpy(np.empty(0, field.dtype)).dtype
        for key in (field.key, ("next", *field.key)):
            if (value := steps.get(key, None)) is not None:
                is_scalar = value.ndim == steps.ndim or not field.shape
                value = value.reshape(steps.shape + field.shape) if is_scalar else value
                steps.set(key, value.to(dtype))
    return steps


def _end_of_copies(ring: Ring, peer: Ring) -> int:
    """The number of the episode after those that both begin with, by their checksums; or 0."""
    first = max(ring.manifest.first_episode, peer.manifest.first_episode)
    numbers = np.arange(first, min(ring.manifest.next_episode, peer.manifest.next_episode))
    own = ring.records(numbers)
    copied = np.logical_and.accumulate((own == peer.records(numbers)) & (own["crc32"] != 0))
    return first + int(copied.sum()) if own["length"][copied].sum() >= _FEWEST_COPIED else 0


def _check_actions(source: EpisodicBuffer, target: DataOrigin) -> None:
    """Data that names no env can have the right shapes, and yet actions that the env lacks."""
    own = source.origin.spaces
    if source.env or own is None or target.spaces is None or own.action == target.spaces.action:
        return
    space, found = target.spaces.action, ranges(source.episodes()).get("action")
    if space.leaves:  # its columns and offsets are not those of a plain log
        raise StorageError(
            f"The actions in {source.path} are not laid out as those of "
            f"{target.env or 'the other data'}. Import it with --env."
        )
    if (own.action.start, own.action.starts) != (space.start, space.starts):
        raise StorageError(
            f"The choices in {source.path} count from {own.action.starts or own.action.start}, "
            f"and the others from {space.starts or space.start}. Import it with --env, or with "
            "--action-low and --action-high."
        )
    low, high = (limit.astype(np.float32) for limit in space.limits)
    if found is None or found[0].shape != low.shape:
        return
    if ((found[0] < low) | (found[1] > high)).any():
        raise StorageError(
            f"{source.path} holds actions from {found[0]} to {found[1]}, and those of "
            f"{target.env or 'the other data'} are from {low} to {high}. Import it in those units."
        )


def _can_become(found: Field, needed: Field) -> bool:
    have, need = np.dtype(found.dtype), np.dtype(needed.dtype)
    same_shape = found.shape == needed.shape or {found.shape, needed.shape} == {(), (1,)}
    return same_shape and have.kind == need.kind and (have.kind == "f" or np.can_cast(have, need))
