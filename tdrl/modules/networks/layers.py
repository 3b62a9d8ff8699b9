"""Multi-layer perceptrons, single or as a batched ensemble, and the modes of layers."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn.functional import linear
from torchrl import modules as stock

from tdrl.internals.layers import all_layers, is_plain_call, weight_and_bias

EXPLORING_LAYERS = stock.NoisyLinear, stock.ConsistentDropout
"""Layers whose noise is meant for collection, so that they stay in training mode there."""
_PLAIN_LAYERS = {
    *(nn.Linear, nn.Conv2d, nn.LayerNorm, nn.ReLU, nn.Tanh, nn.Flatten, nn.Identity),
    *(nn.GRUCell, nn.LSTMCell, nn.Sequential, nn.ModuleList, nn.ModuleDict),
}


class EnsembleLinear(nn.Module):
    """Independent linear layers, computed in one batched product.

    The number of members is read off the weights at each call, so that a slice of the weights
    evaluates a subset of the members.
    """

    def __init__(self, members: int, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(members, inputs, outputs))
        self.bias = nn.Parameter(torch.empty(members, 1, outputs))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draw new weights, as `nn.Linear` would for each member."""
        bound = self.weight.shape[1] ** -0.5
        nn.init.uniform_(self.weight, -bound, bound)
        nn.init.uniform_(self.bias, -bound, bound)

    def forward(self, x: Tensor) -> Tensor:
        """Map [batch, inputs] or [members, batch, inputs] to [members, batch, outputs]."""
        members, _, outputs = self.weight.shape
        if outputs == 1:  # fuses with the activation before it, which a thin product would not
            return (x * self.weight.mT).sum(-1, keepdim=True) + self.bias
        return torch.bmm(x.expand(members, -1, -1), self.weight) + self.bias


class EnsembleLayerNorm(nn.Module):
    """Layer normalisation (Ba et al. 2016) with a scale and a shift for each member."""

    def __init__(self, members: int, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(members, 1, width))
        self.bias = nn.Parameter(torch.zeros(members, 1, width))

    def reset_parameters(self) -> None:
        nn.init.ones_(self.weight)
        nn.init.zeros_(self.bias)

    def forward(self, x: Tensor) -> Tensor:
        """Normalise the last dimension of [members, batch, width]."""
        # Two plain passes compile to faster code than layer_norm's one-pass variance.
        centered = x - x.mean(-1, keepdim=True)
        scale = (centered.square().mean(-1, keepdim=True) + 1e-5).rsqrt()
        return centered * scale * self.weight + self.bias


class _OrthogonalLinear(nn.Linear):
    gain: float | None = None

    def reset_parameters(self) -> None:
        if self.gain is None:
            return super().reset_parameters()
        nn.init.orthogonal_(self.weight, self.gain)
        nn.init.zeros_(self.bias)


class _Perceptron(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        # For one observation, calling each layer as a module costs more than its arithmetic.
        for layer in self:
            kind = type(layer) if is_plain_call(layer) else None
            if kind is nn.Linear or kind is _OrthogonalLinear:
                x = linear(x, *weight_and_bias(layer))
            elif kind is nn.ReLU:
                x = x.relu()
            else:
                x = x.tanh() if kind is nn.Tanh else layer(x)
        return x


def mlp(
    inputs: int,
    hidden: Sequence[int],
    outputs: int,
    activation: str = "relu",
    last_gain: float | None = None,
) -> nn.Sequential:
    """Build a perceptron that maps [..., inputs] to [..., outputs].

    Args:
        activation: Either "relu" or "tanh".
        last_gain: If given, weights are orthogonal, with this gain in the last layer. A small one
            starts a policy out the same in all states (Andrychowicz et al. 2021).
    """
    kind = {"relu": nn.ReLU, "tanh": nn.Tanh}[activation]
    make = nn.Linear if last_gain is None else _OrthogonalLinear
    *first, last = [make(*pair) for pair in pairwise([inputs, *hidden, outputs])]
    for layer in (*first, last):
        if isinstance(layer, _OrthogonalLinear):
            layer.gain = last_gain if layer is last else 2**0.5
            layer.reset_parameters()
    return _Perceptron(*(part for layer in first for part in (layer, kind())), last)


def ensemble_mlp(
    members: int,
    inputs: int,
    hidden: Sequence[int],
    outputs: int,
    layer_norm: bool = False,
    activation: type[nn.Module] = nn.ReLU,
) -> nn.Sequential:
    """Build `members` perceptrons that map [batch, inputs] to [members, batch, outputs].

    With `layer_norm`, each hidden layer is normalised before its activation.
    """
    sizes = [inputs, *hidden]
    layers: list[nn.Module] = []
    for before, width in pairwise(sizes):
        layers.append(EnsembleLinear(members, before, width))
        if layer_norm:
            layers.append(EnsembleLayerNorm(members, width))
        layers.append(activation())
    return nn.Sequential(*layers, EnsembleLinear(members, sizes[-1], outputs))


class Residual(nn.Sequential):
    """Layers whose input is added to their output."""

    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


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


def reset_all(*networks: nn.Module) -> None:
    """Call `reset_parameters` on every layer that has it, inner layers first."""
    for layer in reversed(list(nn.ModuleList(networks).modules())):
        if callable(reset := getattr(layer, "reset_parameters", None)):
            reset()


def layers_with_modes(network: nn.Module) -> list[nn.Module]:
    """Return the layers that should rest while collecting. Our own networks have none."""
    return [layer for layer in all_layers(network) if _may_have_modes(layer.__class__)]


@cache
def _may_have_modes(kind: type) -> bool:
    plain = kind in _PLAIN_LAYERS or kind.__module__.startswith("tdrl.")
    return issubclass(kind, nn.Module) and not plain and not issubclass(kind, EXPLORING_LAYERS)


def at_rest(*networks: object) -> AbstractContextManager[None]:
    """Put networks in evaluation mode, where dropout and batch norm rest, and then back."""
    modules = (network for network in networks if isinstance(network, nn.Module))
    return resting(layer for module in modules for layer in all_layers(module) if layer is not None)


@contextmanager
def resting(layers: Iterable[nn.Module]) -> Iterator[None]:
    """Put these layers, but not those inside them, in evaluation mode, and then back."""
    training = [layer for layer in layers if layer.training]
    try:
        for module in training:
            vars(module)["training"] = False  # a module's own __setattr__ is slow
        yield
    finally:
        for module in training:
            vars(module)["training"] = True


@contextmanager
def evaluating(network: nn.Module) -> Iterator[None]:
    """Run a network without gradients and in evaluation mode, and then restore each layer's."""
    modes = {module: module.training for module in network.modules()}
    try:
        with torch.no_grad():
            network.eval()
            yield
    finally:
        for module, mode in modes.items():
            module.training = mode
