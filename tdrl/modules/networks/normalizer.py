"""Running standardisation of observations."""

from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from tdrl.arrays import Array, beside, column_sums, copy_as, join, on_host
from tdrl.functional.outliers import GAP, largest_ordinary

# Keeps a feature that has hardly varied so far from swamping the others when it first moves.
_CLIP = 10.0
# A feature that once had a spike must not vanish.
_LEAST_DAMPED_SCALE = 0.05
_KEPT = 32  # of the highest and of the lowest values
_WINDOW = 256  # steps, within which wild values must recur to become ordinary
_NONE = torch.finfo(torch.float32).min
_ON_THE_CPU = "moments", "extremes", "steps"


class ObservationNormalizer(nn.Module):
    """Standardises vectors of `size` by the mean and deviation of all that `update` has seen.

    Wild values are left out: those that are 16 times as far out as all others, and do not recur.
    A feature that has never varied gives 0 whatever its value, since no weight has learned it.

    Args:
        damp_spikes: Whether a feature whose kurtosis k is above a Gaussian's 3 is also multiplied
            by 3 / k, though by at least 0.05. A contact force is mostly 0, so standardising alone
            makes it the loudest input whenever it is not.
        stride: That of a `History`. Its earlier steps are replaced by the changes from each to the
            next, which in a slow signal would be too small to notice beside its level.
    """

    _buffers: dict[str, Any]
    moments: Tensor
    extremes: Tensor
    steps: Tensor
    mean: Tensor
    scale: Tensor

    def __init__(self, size: int, damp_spikes: bool = False, stride: int = 0) -> None:
        super().__init__()
        self.stride = stride if stride < size else 0
        # Count, mean and summed powers of deviations from 2 on, in float64 so that offsets cancel.
        rows = 5 if damp_spikes else 3
        self.register_buffer("moments", torch.zeros(rows, size, dtype=torch.float64))
        self.register_buffer("mean", torch.zeros(size))
        self.register_buffer("scale", torch.ones(size))
        # The highest values of the features and of their negatives, one at most for each step.
        self.register_buffer("extremes", torch.full((_KEPT, 2, size), _NONE))
        self.register_buffer("steps", torch.tensor(0))

    def forward(self, observation: Tensor) -> Tensor:
        """Return [..., size] standardised, and clipped to 10 deviations."""
        return ((self._changes(observation) - self.mean) * self.scale).clamp(-_CLIP, _CLIP)

    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        kept = {name: self._buffers.pop(name) for name in _ON_THE_CPU}  # NumPy works on them
        super()._apply(fn, recurse)
        self._buffers.update(kept)
        return self

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        if f"{prefix}moments" in state and f"{prefix}extremes" not in state:  # before version 3
            count, mean, squares = state[f"{prefix}moments"][:3]
            reach = 3 * (squares / count.clamp(min=1)).sqrt()
            extremes = torch.stack([mean + reach, reach - mean]).where(count > 0, _NONE)
            state[f"{prefix}extremes"] = extremes.expand(_KEPT, -1, -1)
            state[f"{prefix}steps"] = count.max().long()
        super()._load_from_state_dict(state, prefix, *rest)

    def update(self, observations: Tensor, time_dim: int = 0) -> None:
        """Merge a batch into the statistics. A fault may strike all rows of one time step.

        A batch on a GPU is summed there, and only the sums and each step's extremes are read.
        """
        stays = not (observations.is_cpu or observations.is_mps)  # which has no float64
        steps = self._changes(observations.detach() if stays else observations.numpy(force=True))
        size = steps.shape[-1]
        steps = steps.swapaxes(0, time_dim) if steps.ndim > 1 else steps[None]
        steps = steps.reshape(len(steps), -1, size)
        for start in range(0, len(steps), _WINDOW):
            part = steps[start : start + _WINDOW]
            counted = self._screen(part.float() if stays else part.astype(np.float32, copy=False))
            self._merge(copy_as(part, np.float64).reshape(-1, size), counted)

    def _changes(self, vectors: Array) -> Any:
        if not (stride := self.stride):
            return vectors
        return join([vectors[..., :stride], vectors[..., :-stride] - vectors[..., stride:]], -1)

    def _screen(self, steps: Array) -> Array | None:
        """Mark the entries of [time, rows, size] that count, as [all rows, size]; None is all."""
        extremes, counter = self._buffers["extremes"].numpy(), self._buffers["steps"].numpy()
        before = int(counter)
        counter[...] = after = before + len(steps)
        new = _highest(steps).reshape(len(steps), 2, -1)
        window_ends = after // _WINDOW > before // _WINDOW
        if not window_ends and 0 not in (new <= extremes[-1]).tobytes():
            return None
        latest = np.sort(np.concatenate([extremes, new]), axis=0)[: -_KEPT - 1 : -1]
        edges = _edges(latest, after)
        if before and (edges < extremes[0]).any():
            # A wild value passes while there is nothing to compare it with. Then start again.
            self.moments.numpy()[:, (edges < _edges(extremes, before)).any(0)] = 0
        extremes[:] = latest
        if window_ends:
            np.minimum(extremes, edges, out=extremes)
        if (new <= edges).all():
            return None
        edges = beside(edges, steps)
        return ((steps <= edges[0]) & (-steps <= edges[1])).reshape(-1, len(self.mean))

    def _merge(self, rows: Array, counted: Array | None) -> None:
        """Chan et al.'s pairwise update."""
        moments = self._buffers["moments"].numpy()
        count, mean, before, *higher = moments
        added = len(rows) if counted is None else column_sums(counted)
        total = np.maximum(count + added, 1)
        new = rows - beside(mean, rows)
        offset = -column_sums(new if counted is None else new * counted) / total
        mean = mean - offset
        new = rows - beside(mean, rows)
        new = new if counted is None else new * counted
        squares = before + count * offset**2 + column_sums(squared := new * new)
        variance = squares / total
        has_varied = variance > 1e-16 + 1e-14 * mean**2  # by more than float32's rounding
        variance += 1e-8
        scale = variance**-0.5 * has_varied
        if higher:
            cubes, fourths = higher
            fourths = fourths + offset * (4 * cubes + offset * (6 * before + count * offset**2))
            cubes = cubes + offset * (3 * before + count * offset**2)
            higher = [cubes + column_sums(squared * new), fourths + column_sums(squared * squared)]
            kurtosis = higher[1] / total / variance**2
            scale = scale * np.maximum(3 / np.maximum(kurtosis, 3), _LEAST_DAMPED_SCALE)
        moments[:] = count + added, mean, squares, *higher
        _write(self._buffers["mean"], mean)
        _write(self._buffers["scale"], scale)


def _highest(steps: Array) -> Any:
    """Each step's highest value of the features, and then of their negatives: [time, 2 x size]."""
    if type(steps) is not np.ndarray:
        return on_host(torch.cat([steps.amax(1), -steps.amin(1)], 1))
    # With many rows of few features, NumPy reduces the last axis several times faster.
    by_feature = np.ascontiguousarray(steps.swapaxes(1, 2))
    return np.concatenate([by_feature, -by_feature], 1).max(2)


def _write(buffer: Any, values: np.ndarray) -> None:
    if buffer.is_cpu and buffer.dtype == torch.float32:
        buffer.numpy()[:] = values
    else:
        buffer.copy_(torch.from_numpy(values).float())


def _edges(extremes: np.ndarray, steps: int) -> np.ndarray:
    """The highest ordinary value of each feature and of its negative, [2, size]."""
    extremes = extremes[:steps]
    # Distances count from well inside the other end, so that an offset does not matter.
    sizes = extremes.astype(np.float64) + extremes[min(steps // 4, _KEPT - 1), ::-1]
    if (sizes[0] <= GAP * sizes[len(sizes) // 2]).all():  # as is usual, there is no room for a gap
        return np.array(extremes[0])
    is_ordinary = sizes <= largest_ordinary(sizes, support=3)
    edges: np.ndarray = np.where(is_ordinary, extremes, _NONE).max(0)
    return edges


def normalize_batch(
    normalizer: nn.Module, batch: TensorDictBase, name: str = "observation"
) -> TensorDictBase:
    """Return a shallow copy of transitions, with an entry and its next value normalised."""
    batch = batch.copy()
    for key in (name, ("next", name)) if name in batch else ():
        batch.set(key, normalizer(batch.get(key).float()))
    return batch
