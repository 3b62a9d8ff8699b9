"""Running standardisation of observations."""

from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

# Keeps a feature that has hardly varied so far from swamping the others when it first moves.
_CLIP = 10.0
# A feature that once had an outlier must not vanish.
_LEAST_DAMPED_SCALE = 0.05


class ObservationNormalizer(nn.Module):
    """Standardises vectors of `size` by the mean and deviation of all that `update` has seen.

    Args:
        size: The length of the vectors.
        damp_spikes: Whether a feature whose kurtosis k is above a Gaussian's 3 is also multiplied
            by 3 / k, though by at least 0.05. A contact force is mostly 0, so standardising alone
            makes it the loudest input whenever it is not.
    """

    moments: Tensor
    mean: Tensor
    scale: Tensor

    def __init__(self, size: int, damp_spikes: bool = False) -> None:
        super().__init__()
        # Count, mean and summed powers of deviations from 2 on, in float64 so that offsets cancel.
        rows = 5 if damp_spikes else 3
        self.register_buffer("moments", torch.zeros(rows, size, dtype=torch.float64))
        self.register_buffer("mean", torch.zeros(size))
        self.register_buffer("scale", torch.ones(size))

    def forward(self, observation: Tensor) -> Tensor:
        """Return [..., size] standardised, and clipped to 10 deviations."""
        return ((observation - self.mean) * self.scale).clamp(-_CLIP, _CLIP)

    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        moments = self._buffers.pop("moments")  # not every device has float64
        super()._apply(fn, recurse)
        self._buffers["moments"] = moments
        return self

    def update(self, observations: Tensor) -> None:
        """Merge a batch into the statistics (Chan et al.'s pairwise update)."""
        rows = observations.cpu().numpy().reshape(-1, len(self.mean)).astype(np.float64)
        count, mean, before, *higher = self.moments.numpy()
        total, shift = count + len(rows), rows.mean(0) - mean
        mean = mean + shift * len(rows) / total
        squares = before + len(rows) * (rows.var(0) + shift**2 * count / total)
        variance = squares / total + 1e-8
        scale = variance**-0.5
        if higher:
            offset, new = -shift * len(rows) / total, rows - mean
            cubes, fourths = higher
            fourths = fourths + offset * (4 * cubes + offset * (6 * before + count * offset**2))
            cubes = cubes + offset * (3 * before + count * offset**2)
            higher = [cubes + (new * new * new).sum(0), fourths + np.square(new * new).sum(0)]
            kurtosis = higher[1] / total / variance**2
            scale = scale * np.maximum(3 / np.maximum(kurtosis, 3), _LEAST_DAMPED_SCALE)
        self.moments.copy_(torch.from_numpy(np.stack([total, mean, squares, *higher])))
        self.mean.copy_(torch.from_numpy(mean).float())
        self.scale.copy_(torch.from_numpy(scale).float())


def normalize_batch(
    normalizer: nn.Module, batch: TensorDictBase, name: str = "observation"
) -> TensorDictBase:
    """Return a shallow copy of transitions, with an entry and its next value normalised."""
    batch = batch.copy()
    for key in (name, ("next", name)) if name in batch else ():
        batch.set(key, normalizer(batch.get(key).float()))
    return batch
