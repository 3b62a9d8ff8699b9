"""Running standardisation of observations."""

from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

# Keeps a feature that has hardly varied so far from swamping the others when it first moves.
_CLIP = 10.0


class ObservationNormalizer(nn.Module):
    """Standardises vectors of `size` by the mean and deviation of all that `update` has seen."""

    moments: Tensor
    mean: Tensor
    scale: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        # Count, mean and summed squared deviation, in float64 so that large offsets cancel.
        self.register_buffer("moments", torch.zeros(3, size, dtype=torch.float64))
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
        count, mean, squares = self.moments.numpy()
        total, shift = count + len(rows), rows.mean(0) - mean
        mean = mean + shift * len(rows) / total
        squares = squares + len(rows) * (rows.var(0) + shift**2 * count / total)
        self.moments.copy_(torch.from_numpy(np.stack([total, mean, squares])))
        self.mean.copy_(torch.from_numpy(mean).float())
        self.scale.copy_(torch.from_numpy((squares / total + 1e-8) ** -0.5).float())


def normalize_batch(
    normalizer: nn.Module, batch: TensorDictBase, name: str = "observation"
) -> TensorDictBase:
    """Return a shallow copy of transitions, with an entry and its next value normalised."""
    batch = batch.copy()
    for key in (name, ("next", name)) if name in batch else ():
        batch.set(key, normalizer(batch.get(key).float()))
    return batch
