"""Ensembles of residual, normalised perceptrons."""

from collections.abc import Sequence
from itertools import pairwise

from torch import Tensor, nn

from tdrl.modules.networks.layers import EnsembleLayerNorm, EnsembleLinear


class Residual(nn.Sequential):
    """Layers whose input is added to their output."""

    def forward(self, x: Tensor) -> Tensor:
        """Return `x` plus what the layers make of it."""
        change: Tensor = super().forward(x)
        return x + change


def residual_mlp(
    members: int, inputs: int, hidden: Sequence[int], outputs: int, layer_norm: bool = True
) -> nn.Sequential:
    """Build an ensemble that maps [batch, inputs] to [members, batch, outputs].

    Each hidden layer is Linear, LayerNorm and ReLU. One that is as wide as the hidden layer before
    it is residual, as in BRO (Nauman et al. 2024), but with one linear map to a block and not two.
    """
    sizes = [inputs, *hidden]
    blocks: list[nn.Module] = []
    for before, width in pairwise(sizes):
        block = Residual if blocks and before == width else nn.Sequential
        norm = [EnsembleLayerNorm(members, width)] if layer_norm else []
        blocks.append(block(EnsembleLinear(members, before, width), *norm, nn.ReLU()))
    return nn.Sequential(*blocks, EnsembleLinear(members, sizes[-1], outputs))
