"""TorchRL's own samplers, drawing from an episodic buffer."""

from typing import Any

import numpy as np
import torch
from tensordict import NestedKey, TensorDictBase, unravel_key
from torchrl.data import replay_buffers as stock

from tdrl.buffers.samplers.base import Draw, EpisodeSampler, Shape
from tdrl.buffers.storage import EpisodeStorage
from tdrl.errors import StorageError
from tdrl.internals import samplers as internals

# What these keep about each slot is moved, or made anew, when the steps change their places.
_UNDERSTOOD = (
    stock.Sampler,
    stock.SliceSampler,
    stock.PrioritizedSampler,
    stock.PrioritizedSliceSampler,
)


class StockSampler(EpisodeSampler):
    """Lets a TorchRL sampler draw from the steps as `buffer[:]` lists them, episode by episode.

    The sampler sees a storage without gaps, in which no episodes interleave. Steps change their
    places there as episodes grow and are evicted, so their priorities are moved with them, and
    a pass without replacement starts again. Without a `generator`, it uses the global one.

    Raises:
        StorageError: If the sampler keeps records by place that cannot be moved, or is too small.
    """

    def __init__(
        self, sampler: stock.Sampler, storage: EpisodeStorage, generator: torch.Generator | None
    ) -> None:
        super().__init__(seed=0)
        _check(sampler, storage)
        self.sampler = sampler
        self._storage, self._view = storage, _OrderedView(storage)
        internals.use_generator(generator, sampler, self._view)
        if isinstance(sampler, stock.SliceSampler):
            sampler.fragmented = False  # the view has joined the fragments already
        self._empty()

    @property
    def ran_out(self) -> bool:
        """Whether the latest draw ended a pass without replacement."""
        return bool(self.sampler.ran_out)

    def sample(self, storage: EpisodeStorage, batch_size: Shape) -> Draw:
        """Draw once for each leading entry of `batch_size`, whose last is the sampler's size.

        Returns:
            The rows, and the entries that the sampler adds to a batch.
        """
        *leading, size = batch_size
        self._follow_steps(size)
        draws = [self._draw(size, fill=bool(leading)) for _ in range(int(np.prod(leading)))]
        if len({draw["index"].shape for draw in draws}) > 1:
            raise StorageError(
                f"{type(self.sampler).__name__} gives batches of different sizes, which cannot "
                "be stacked. Make them equal with its drop_last, strict_length or pad_output."
            )
        entries = {}
        for key, first in draws[0].items():
            entries[key] = np.stack([draw[key] for draw in draws]).reshape(*leading, *first.shape)
        return self._indices[entries.pop("index")] % storage.ring.manifest.ring, entries

    def can_sample(self, storage: EpisodeStorage, batch_size: int) -> bool:
        """Tell whether the sampler can draw a batch of this size now."""
        self._follow_steps(batch_size)
        return bool(self.sampler.can_sample(self._view, batch_size))

    def update_priority(self, index: Any, priority: Any, *, storage: EpisodeStorage) -> None:
        """Set the priorities, shape [steps], of the steps in the rows `index`, shape [steps]."""
        if not (priority.isfinite() & (priority >= 0)).all():
            raise ValueError("Priorities must be finite and not negative.")
        self._follow_steps()
        places = torch.from_numpy(self._place_of_row[index])
        dtype = getattr(self.sampler, "dtype", torch.float32)
        self.sampler.update_priority(places, priority.to(dtype), storage=self._view)

    def state_dict(self) -> dict[str, Any]:
        """Return the sampler's own state, with its priorities as a tensor."""
        self._follow_steps()
        return internals.sampler_state(self.sampler, len(self._indices))

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a state that was saved while the buffer held the steps that it holds now."""
        self._follow_steps()
        internals.load_sampler_state(self.sampler, state_dict)

    def detach(self) -> None:
        """Leave the sampler fit for another buffer."""
        if isinstance(self.sampler, stock.SliceSampler):
            internals.forget_boundaries(self.sampler)

    def _empty(self) -> None:
        self._indices = np.zeros(0, np.int64)
        self._place_of_row = np.zeros(self._storage.ring.manifest.ring, np.int64)
        self._version = object()
        if isinstance(self.sampler, stock.PrioritizedSampler | stock.SamplerWithoutReplacement):
            internals.clear(self.sampler)

    def _draw(self, size: int, fill: bool) -> dict[NestedKey, np.ndarray]:
        places, info = self.sampler.sample(self._view, size)
        entries = {"index": places[0] if isinstance(places, tuple) else places, **info}
        draw = {key: torch.as_tensor(value).numpy(force=True) for key, value in entries.items()}
        missing = size - draw["index"].size
        if fill and missing > 0 and not isinstance(self.sampler, stock.SliceSampler):
            rest = self._draw(missing, fill)  # a pass has ended, and the next one fills the batch
            draw = {key: np.concatenate([value, rest[key]]) for key, value in draw.items()}
        return draw

    def _follow_steps(self, size: int | None = None) -> None:
        before, after = self._indices, self._storage.order.indices()
        if after is not before:
            if isinstance(self.sampler, stock.PrioritizedSampler):
                self._move_priorities(before, after)
            if isinstance(self.sampler, stock.SamplerWithoutReplacement):
                internals.clear(self.sampler)
            self._indices, self._version = after, object()
        if size is not None and isinstance(self.sampler, stock.SliceSampler):
            label = self._version, size  # what it works out from them depends on the size too
            if internals.label_of_boundaries(self.sampler) != label:
                internals.set_boundaries(self.sampler, self._last_places(), label)

    def _move_priorities(self, before: np.ndarray, after: np.ndarray) -> None:
        shared = min(len(before), len(after))
        moved = np.flatnonzero(before[:shared] != after[:shared])
        changed = np.concatenate([moved, np.arange(shared, len(after))])
        rows = after[changed] % self._storage.ring.manifest.ring
        origins = self._place_of_row[rows]
        self._place_of_row[rows] = changed
        known = origins < len(before)
        known[known] = before[origins[known]] == after[changed[known]]
        masses = internals.masses_of(self.sampler, origins[known])
        vacated = np.concatenate([changed[~known], np.arange(len(after), len(before))])
        slots = np.concatenate([changed[known], vacated])
        internals.set_masses(self.sampler, slots, np.pad(masses, (0, len(vacated))))
        if not known.all():
            self.sampler.mark_update(torch.from_numpy(changed[~known]), storage=self._view)

    def _last_places(self) -> np.ndarray:
        """Trajectories end with each episode, and where the sampler's own keys say so."""
        sampler, ring = self.sampler, self._storage.ring
        stops = ring.all_records()["length"].cumsum(dtype=np.int64) - 1
        keys = [sampler.traj_key] if sampler.traj_key else sampler.end_keys or [sampler.end_key]
        for key in keys:
            path = (key,) if isinstance(key, str) else unravel_key(key)
            after = path[0] == "next" and path[1:] in ring.fields
            if after or path in ring.fields:
                rows = self._indices % ring.manifest.ring
                column = ring.fields[path[1:] if after else path].array
                values = column[ring.link.array[rows] if after else rows].reshape(len(rows), -1)
                ends = values[1:] != values[:-1] if sampler.traj_key else values
                stops = np.union1d(stops, np.flatnonzero(ends.any(-1)))
        return stops


class _OrderedView(stock.Storage):
    """The steps by their places, as a plain storage that is never full and so never wraps."""

    def __init__(self, storage: EpisodeStorage) -> None:
        super().__init__(storage.max_size + 1, compilable=True)
        self._steps = storage

    def __len__(self) -> int:
        return len(self._steps)

    @property
    def shape(self) -> torch.Size:
        return torch.Size([len(self)])

    @property
    def _len_along_dim0(self) -> int:
        return len(self)

    def get(self, index: Any) -> TensorDictBase:
        return self._steps.get(index)

    def set(self, *_: Any, **__: Any) -> Any:
        raise StorageError("A sampler can only read the buffer.")

    state_dict = load_state_dict = contains = _empty = set


def _check(sampler: stock.Sampler, storage: EpisodeStorage) -> None:
    name, kind = type(sampler).__name__, type(sampler)
    hooks, has_priorities = (
        ["add", "extend", "mark_update"],
        isinstance(sampler, stock.PrioritizedSampler),
    )
    if not has_priorities:
        hooks.append("update_priority")
    for hook in hooks:
        if getattr(kind, hook) not in [getattr(known, hook) for known in _UNDERSTOOD]:
            raise StorageError(
                f"{name}.{hook} follows steps by their places in a storage, which change here as "
                "episodes grow and are evicted. Subclass tdrl.buffers.EpisodeSampler instead."
            )
    if isinstance(sampler, stock.SamplerEnsemble):
        raise StorageError(f"{name} needs several storages. Use tdrl.buffers.MixedReplay.")
    if isinstance(sampler, stock.SliceSampler) and internals.has_fixed_boundaries(sampler):
        raise StorageError(
            f"This {name} has fixed `ends` or `trajectories`. Leave them out: the buffer knows "
            "its episodes."
        )
    needed = storage.max_size if storage.ring.writable else len(storage)
    if has_priorities and sampler.max_size < needed:
        raise StorageError(
            f"This {name} has room for {sampler.max_size:,} priorities. Give it "
            f"max_capacity={needed}, as the buffer has."
        )
