"""How privileged entries and action masks travel beside the features that an actor sees.

A loss has one `observation`: the features, then the privileged entries, then the mask as 0 and 1.
Each network takes its own part of that. While a policy acts, the privileged part is absent.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn


def joined(features: Tensor, entries: Mapping[str, Tensor], keys: Sequence[str]) -> Tensor:
    """Return `features`, [..., size], followed by the entries under `keys`."""
    if not keys:
        return features
    return torch.cat([features, *(entries[key].to(features) for key in keys)], dim=-1)


def join_extras(batch: TensorDictBase, keys: Sequence[str]) -> TensorDictBase:
    """Return transitions whose entries under `keys` have moved into both observations."""
    if not keys:
        return batch
    result = batch.exclude(*keys, *(("next", key) for key in keys)).copy()
    result["observation"] = joined(batch["observation"], batch, keys)
    result["next", "observation"] = joined(batch["next", "observation"], batch["next"], keys)
    return result


class Leading(nn.Module):
    """Gives `network` the first `size` features, and so not the mask that follows them."""

    def __init__(self, network: nn.Module, size: int) -> None:
        super().__init__()
        self.network, self.size = network, size

    def forward(self, x: Tensor) -> Any:
        return self.network(x[..., : self.size])
