"""Multi-layer perceptrons, single or as a batched ensemble."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from tdrl.internals.layers import is_plain_call, weight_and_bias


class EnsembleLinear(nn.Module):
    """Independent linear layers in one batched product: [B, I] or [N, B, I] -> [N, B, O].

    N is read off the weights at each call, so a slice of them evaluates a subset of members.
    """

    def __init__(self, members: int, inputs: int, outputs: int) -> None:
        super().__init__()
        bound = inputs**-0.5  # as nn.Linear
        self.weight = nn.Parameter(torch.empty(members, inputs, outputs).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.empty(members, 1, outputs).uniform_(-bound, bound))

    def forward(self, x: Tensor) -> Tensor:
        members, _, outputs = self.weight.shape
        if outputs == 1:  # fuses with the activation before it, which a thin product would not
            return (x * self.weight.mT).sum(-1, keepdim=True) + self.bias
        return torch.bmm(x.expand(members, -1, -1), self.weight) + self.bias


class EnsembleLayerNorm(nn.Module):
    def __init__(self, members: int, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(members, 1, width))
        self.bias = nn.Parameter(torch.zeros(members, 1, width))

    def forward(self, x: Tensor) -> Tensor:
        # Two plain passes compile to faster code than layer_norm's one-pass variance.
        centered = x - x.mean(-1, keepdim=True)
        scale = (centered.square().mean(-1, keepdim=True) + 1e-5).rsqrt()
        return centered * scale * self.weight + self.bias


class _Perceptron(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        # For one observation, calling each layer as a module costs more than its arithmetic.
        for layer in self:
            kind = type(layer) if is_plain_call(layer) else None
            if kind is nn.Linear:
                x = linear(x, *weight_and_bias(layer))
            else:
                x = x.relu() if kind is nn.ReLU else x.tanh() if kind is nn.Tanh else layer(x)
        return x


def mlp(
    inputs: int, hidden: Sequence[int], outputs: int, activation: str = "relu"
) -> nn.Sequential:
    sizes, kind = [inputs, *hidden], {"relu": nn.ReLU, "tanh": nn.Tanh}[activation]
    layers = [layer for pair in pairwise(sizes) for layer in (nn.Linear(*pair), kind())]
    return _Perceptron(*layers, nn.Linear(sizes[-1], outputs))


def ensemble_mlp(
    members: int,
    inputs: int,
    hidden: Sequence[int],
    outputs: int,
    layer_norm: bool = False,
    activation: type[nn.Module] = nn.ReLU,
) -> nn.Sequential:
    sizes = [inputs, *hidden]
    layers: list[nn.Module] = []
    for before, width in pairwise(sizes):
        layers.append(EnsembleLinear(members, before, width))
        if layer_norm:
            layers.append(EnsembleLayerNorm(members, width))
        layers.append(activation())
    return nn.Sequential(*layers, EnsembleLinear(members, sizes[-1], outputs))


@contextmanager
def at_rest(network: nn.Module) -> Iterator[None]:
    """Put a network in evaluation mode, where dropout and batch norm rest, and then back."""
    training = [module for module in network.modules() if module.training]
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
