"""Cutting batches of steps into pieces of episodes."""

import warnings
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from tensordict import TensorDictBase
from torchrl.data import Writer

from tdrl.buffers.storage.journal import Journal, too_long
from tdrl.buffers.storage.keys import KeyFilter
from tdrl.buffers.storage.manifest import Field, Key
from tdrl.buffers.storage.ring import OPEN, Ending
from tdrl.buffers.storage.schema import Layout, Steps
from tdrl.errors import StorageError

_MANY_ENVS = 64
_FEW = 8  # so many episodes are written as quickly one by one


class _Block(NamedTuple):
    """Steps of shape [envs, time], in the terms of `Journal.append_pieces`."""

    slots: np.ndarray
    values: dict[Key, np.ndarray]
    starts: dict[Key, np.ndarray]
    continues: np.ndarray
    endings: np.ndarray
    skipped: np.ndarray | None


class EpisodeWriter(Writer):
    """Appends steps to episodes. Each env of each `source` continues its own open episode.

    Args:
        journal: What writes the files; None for a buffer that is only read.
        keys: What chooses the entries that are stored.
    """

    def __init__(self, journal: Journal | None, keys: KeyFilter) -> None:
        super().__init__()
        self.keys = keys
        self.keys.include(journal.ring.manifest.fields if journal else ())
        self._journal = journal
        self._layout = Layout([])
        self._write_count = 0

    @property
    def journal(self) -> Journal:
        """What writes the files. Asking for it raises `StorageError` in a reader."""
        if self._journal is None:
            raise StorageError("This buffer is closed or read-only. Open it with write=True.")
        return self._journal

    def detach(self) -> None:
        """Refuse all writing from now on."""
        self._journal = None

    def add(self, data: TensorDictBase, source: str = "") -> torch.Tensor:
        """Write one step, of shape [] or [envs], and return its indices, shape [envs]."""
        return self.write(Steps.from_tensordict(data, data.numel(), self.keys), source)

    def extend(self, data: TensorDictBase, source: str = "") -> torch.Tensor:
        """Write steps, of shape [time] or [envs, time], and return their indices, flattened."""
        if 0 in (shape := data.batch_size):
            return torch.zeros(0, dtype=torch.long)
        return self.write(Steps.from_tensordict(data, shape[:-1].numel(), self.keys), source)

    def write(self, steps: Steps, source: str) -> torch.Tensor:
        """Write the steps of one source, and return their indices, shape [envs * time]."""
        journal, (envs, length) = self.journal, steps.shape
        self._check(steps)
        slots = journal.ring.manifest.open_episodes.slots_of(source, envs)
        values = {key: steps.arrays[entry] for key, entry in self._layout.sources.items()}
        if envs * length > journal.margin or not self._all_continue(steps, slots, values):
            index = self._write_block(self._cut(steps, slots, values))
        elif envs == 1:
            index = journal.append(slots.item(), {k: v[0] for k, v in values.items()}, OPEN)
        else:
            index = journal.append_to_all(slots, values).reshape(-1)
        self._write_count += index.size
        return torch.from_numpy(index)

    def _check(self, steps: Steps) -> None:
        manifest = self.journal.ring.manifest
        fields = manifest.fields
        if not manifest.head:  # the first batch may add to what was declared
            found = steps.infer_fields()
            fields = found if _entries(fields) < _entries(found) else fields
        if fields is not self._layout.fields:
            self._layout = Layout(fields)
        self._layout.check(steps)
        if fields is not manifest.fields:
            self.journal.declare(fields)

    def _all_continue(self, steps: Steps, slots: np.ndarray, values: dict[Key, np.ndarray]) -> bool:
        """Tell quickly that no episode ends or begins, as in most small batches."""
        ring = self.journal.ring
        newest = ring.manifest.open_episodes.newest(slots)
        if newest is None or not steps.all_go_on:
            return False
        rows = newest % ring.manifest.ring
        for key in self._layout.observed:
            standing, starts = ring.fields[key].array.take(rows, axis=0), steps.arrays[key]
            if steps.shape[1] > 1:
                standing = np.concatenate([standing[:, None], values[key][:, :-1]], axis=1)
            if standing.tobytes() != starts.tobytes():
                return False
        return True

    def _cut(self, steps: Steps, slots: np.ndarray, values: dict[Key, np.ndarray]) -> _Block:
        """A step continues an episode only if it starts where that episode stands."""
        ring, endings = self.journal.ring, steps.endings()
        table = ring.manifest.open_episodes.table
        continues = np.empty(steps.shape, bool)
        continues[:, 0] = table["number"][slots] >= 0
        continues[:, 1:] = endings[:, :-1] == OPEN
        if steps.skipped is not None:
            continues &= ~steps.skipped
        newest = table["last"][slots] % ring.manifest.ring
        starts, jumped = {key: steps.arrays[key] for key in self._layout.observed}, False
        for key, start in starts.items():
            stored = ring.fields[key].array
            standing = stored.take(newest, axis=0) if len(stored) else values[key][:, 0]
            differs = np.concatenate([standing[:, None], values[key][:, :-1]], axis=1) != start
            if np.count_nonzero(differs[continues]):
                continues &= ~differs.reshape(*steps.shape, -1).any(-1)
                jumped = True
        if jumped:
            warnings.warn(
                "A step does not start where its episode stood, so that episode was closed as "
                "truncated. Pass batches as [envs, time], and give each collector its own source.",
                stacklevel=6,
            )
        return _Block(slots, values, starts, continues, endings, steps.skipped)

    def _write_block(self, block: _Block) -> np.ndarray:
        journal, (envs, length) = self.journal, block.continues.shape
        fits = length < min(journal.margin, journal.ring.manifest.capacity) // 2
        index = (
            self._write_rounds(block) if envs > _MANY_ENVS and fits else self._write_pieces(block)
        )
        if block.skipped is None:
            return index.reshape(-1)
        journal.truncate(block.slots[block.skipped[:, -1]])
        stored: np.ndarray = index[~block.skipped]
        return stored

    def _write_rounds(self, block: _Block) -> np.ndarray:
        """Write the first piece of every env at once, then the second, and so on."""
        slots, values, starts, continues, endings, skipped = block
        journal, index = self.journal, np.empty(continues.shape, np.int64)
        most_rows = min(journal.margin, journal.ring.manifest.capacity) // 2
        rounds = (~continues).cumsum(1) - ~continues[:, :1]
        count = rounds.max() + 1
        if skipped is not None:
            rounds[skipped] = -1
        for number in range(count):
            chosen = rounds == number
            lengths = chosen.sum(1)
            groups = np.where(lengths > 0, (lengths + 1).cumsum() // most_rows, -1)
            for group in np.unique(groups[groups >= 0]):
                envs = np.flatnonzero(groups == group)
                piece, time = chosen[envs].nonzero()
                first = chosen[envs].argmax(1)
                begins = ~continues[envs, first]
                rows = journal.append_pieces(
                    slots[envs],
                    {key: array[envs[piece], time] for key, array in values.items()},
                    lengths[envs],
                    begins,
                    {key: array[envs[begins], first[begins]] for key, array in starts.items()},
                    endings[envs, first + lengths[envs] - 1],
                )
                index[envs[piece], time] = journal.ring.index_of(rows)
        return index

    def _write_pieces(self, block: _Block) -> np.ndarray:
        """Write piece by piece, and a single env's runs of whole episodes at once."""
        slots, values, starts, continues, endings, skipped = block
        journal, length = self.journal, continues.shape[1]
        manifest = journal.ring.manifest
        index, pieces = np.empty(continues.shape, np.int64), []
        table, places = manifest.open_episodes.table, slots.tolist()
        begins: list[list[int]] = [[] for _ in places]
        for env, time in zip(*(each.tolist() for each in (~continues).nonzero()), strict=True):
            begins[env].append(time)
        for env, length_so_far in enumerate(table["length"][slots].tolist()):
            for first, stop in pairwise([0, *begins[env], length]):
                if length_so_far + stop - first > manifest.capacity:
                    raise too_long(manifest.capacity)
                length_so_far = 0
                for begin in range(first, stop, journal.margin - 1):
                    pieces.append((begin, env, min(begin + journal.margin - 1, stop)))

        joins = len(slots) == 1 and len(pieces) > _FEW and skipped is None
        if joins:
            pieces = _join_whole(pieces, continues[0], min(journal.margin, manifest.capacity))
        for begin, env, end in sorted(pieces):  # by time, so that eviction goes by age
            if joins and not continues[env, begin + 1 : end].all():
                journal.truncate(slots[env : env + 1])
                index[env, begin:end] = self._write_whole(block, slice(begin, end))
                continue
            if skipped is not None and skipped[env, begin]:  # an episode of its own
                continue
            start = None
            if not continues[env, begin]:
                if table["number"][places[env]] >= 0:
                    journal.truncate(slots[env : env + 1])
                start = {key: array[env, begin] for key, array in starts.items()}
            piece = {key: array[env, begin:end] for key, array in values.items()}
            ending = endings.item(env, end - 1)
            index[env, begin:end] = journal.append(places[env], piece, ending, start)
        return index

    def _write_whole(self, block: _Block, span: slice) -> np.ndarray:
        """Write the whole episodes in a span of one env's steps, and return their indices."""
        begins = span.start + np.flatnonzero(~block.continues[0, span])
        lengths = np.diff(begins, append=span.stop)
        endings = block.endings[0, begins + lengths - 1]
        rows = self.journal.append_episodes(
            {key: array[0, span] for key, array in block.values.items()},
            {key: array[0, begins] for key, array in block.starts.items()},
            lengths,
            np.where(endings == Ending.OPEN, Ending.TRUNCATED, endings),
        )
        return self.journal.ring.index_of(rows)

    def _empty(self, empty_write_count: bool = True) -> None:
        self.journal.clear()
        if empty_write_count:
            self._write_count = 0

    def state_dict(self) -> dict[str, Any]:
        """Return nothing: all that the writer knows is in the manifest."""
        return {}

    def load_state_dict(self, state_dict: Any) -> None:
        """Do nothing, as `dumps` and `loads` do."""

    dumps = loads = load_state_dict


def _join_whole(
    pieces: list[tuple[int, int, int]], continues: np.ndarray, most_rows: int
) -> list[tuple[int, int, int]]:
    """Join one env's neighbouring pieces that are whole episodes, up to `most_rows` in each."""
    goes_on, joined, rows = [*continues.tolist(), True], list[tuple[int, int, int]](), most_rows
    for begin, env, end in pieces:
        needed = most_rows if goes_on[begin] or goes_on[end] else end - begin + 1
        if rows + needed <= most_rows:
            joined[-1], rows = (joined[-1][0], env, end), rows + needed
        else:
            joined.append((begin, env, end))
            rows = needed
    return joined


def _entries(fields: list[Field]) -> set[tuple[Any, ...]]:
    return {(field.key, field.kind, field.dtype, field.shape) for field in fields}
