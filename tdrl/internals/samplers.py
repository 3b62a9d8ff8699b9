"""What a buffer needs from the insides of TorchRL's samplers, and of `TensorDict`."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict
from torchrl.data import ReplayBuffer
from torchrl.data.replay_buffers import PrioritizedSampler, Sampler, SliceSampler, Storage

_BOUNDARIES = "static-stop-and-length"


def unchecked_tensordict(entries: dict[str, Any], shape: tuple[int, ...]) -> TensorDict:
    """Wrap nested dicts of tensors that are known to start with `shape`, without checking it."""
    return TensorDict._new_unsafe(entries, torch.Size(shape))


def generator_of(buffer: ReplayBuffer) -> torch.Generator | None:
    """Return the `generator` that a stock buffer was given."""
    generator: torch.Generator | None = buffer._rng
    return generator


def prefetches(buffer: ReplayBuffer) -> bool:
    """Tell whether a stock buffer samples ahead in threads."""
    return bool(buffer._prefetch)


def waiting_steps(transform: Any) -> TensorDict | None:
    """Return the latest steps, which a `MultiStepTransform` holds until their successors come."""
    return transform._buffer


def set_waiting_steps(transform: Any, steps: TensorDict | None) -> None:
    """Give a `MultiStepTransform` what `waiting_steps` returned."""
    transform._buffer = steps


def use_generator(generator: torch.Generator | None, *parts: Sampler | Storage) -> None:
    """Make samplers and storages draw from `generator`, or from the global one if it is None."""
    for part in parts:
        part._rng = generator


def clear(sampler: Sampler) -> None:
    """Make a sampler forget all that it knows about the data."""
    sampler._empty()


def name_dimensions(sampler: Sampler, batch: Any) -> Any:
    """Return the batch with the names that the sampler gives its dimensions, such as "time"."""
    return sampler._set_sample_names(batch)


def has_fixed_boundaries(sampler: SliceSampler) -> bool:
    """Tell whether the sampler was given its trajectories' ends."""
    return _BOUNDARIES in sampler._cache and "label" not in sampler._cache


def set_boundaries(sampler: SliceSampler, stops: np.ndarray, label: object) -> None:
    """Give the sampler the last index of each trajectory, so that it does not search for them."""
    lengths = torch.from_numpy(np.diff(stops, prepend=-1))
    last = torch.from_numpy(stops)[:, None]
    sampler.cache_values = True
    sampler._cache = {_BOUNDARIES: (last - lengths[:, None] + 1, last, lengths), "label": label}


def label_of_boundaries(sampler: SliceSampler) -> object:
    """Return the `label` of the boundaries that the sampler holds, or None."""
    return sampler._cache.get("label")


def forget_boundaries(sampler: SliceSampler) -> None:
    """Undo `set_boundaries`."""
    sampler._cache = {}


def masses_of(sampler: PrioritizedSampler, slots: np.ndarray) -> np.ndarray:
    """Return (priority + eps) ** alpha of each slot."""
    return np.asarray(sampler._sum_tree[slots])


def set_masses(sampler: PrioritizedSampler, slots: np.ndarray, masses: np.ndarray) -> None:
    """Set what `masses_of` returns. A mass of 0 empties its slot."""
    values = {"_sum_tree": masses, "_min_tree": np.where(masses > 0, masses, np.inf)}
    for name, leaves in values.items():
        tree = getattr(sampler, name)
        if len(slots) * 32 < sampler.max_size:
            tree[slots] = leaves
        else:  # building a tree from all its leaves is cheaper than setting that many
            (every,) = tree.__getstate__()
            every[slots] = leaves
            rebuilt = tree.__new__(type(tree))
            rebuilt.__setstate__((every,))
            setattr(sampler, name, rebuilt)
    if sampler._max_priority_within_buffer:
        sampler._recompute_max_priority_from_tree()


def sampler_state(sampler: Sampler, size: int) -> dict[str, Any]:
    """Return the sampler's `state_dict`, with the first `size` masses in place of any trees."""
    state = dict(sampler.state_dict())
    if isinstance(sampler, PrioritizedSampler):
        del state["_sum_tree"], state["_min_tree"]
        state["masses"] = torch.from_numpy(masses_of(sampler, np.arange(size)))
    return state


def load_sampler_state(sampler: Sampler, state: Mapping[str, Any]) -> None:
    """Load what `sampler_state` returned into a sampler of the same kind."""
    state = dict(state)
    if isinstance(sampler, PrioritizedSampler):
        masses = state.pop("masses").numpy()
        set_masses(sampler, np.arange(len(masses)), masses)
        state |= {"_sum_tree": sampler._sum_tree, "_min_tree": sampler._min_tree}
        state["_max_priority"] = tuple(state["_max_priority"])
    sampler.load_state_dict(state)
