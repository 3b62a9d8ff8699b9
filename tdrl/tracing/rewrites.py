"""Composite operations in terms of simple ones, which can then share loops with their neighbours.

A rewrite that returns NotImplemented leaves its operation as it is.
"""

from typing import Any

import torch
from torch import Tensor
from torch._decomp import get_decompositions

from tdrl.tracing.tape import Rewrites, aten


def _cat(tensors: list[Tensor], dim: int = 0) -> Any:
    first = tensors[0]
    if any(not tensor.numel() or tensor.dtype != first.dtype for tensor in tensors):
        return NotImplemented
    shape, sizes = list(first.shape), [tensor.shape[dim] for tensor in tensors]
    shape[dim] = sum(sizes)
    whole = first.new_empty(shape)
    for part, tensor in zip(whole.split(sizes, dim), tensors, strict=True):
        part.copy_(tensor)
    return whole


def _stack(tensors: list[Tensor], dim: int = 0) -> Any:
    return _cat([tensor.unsqueeze(dim) for tensor in tensors], dim)


def _gradient_of(part: Any) -> Any:
    def scatter(gradient: Tensor, shape: list[int], *where: int) -> Tensor:
        whole = gradient.new_zeros(shape)
        part(whole, *where).copy_(gradient)
        return whole

    return scatter


def _addmm(bias: Tensor, left: Tensor, right: Tensor, **factors: float) -> Any:
    return NotImplemented if factors else torch.mm(left, right) + bias


def _mean(tensor: Tensor, *dims: Any, **options: Any) -> Any:
    if not tensor.numel():
        return NotImplemented
    total = tensor.sum(*dims, **options)
    return total * (total.numel() / tensor.numel())


def _any(tensor: Tensor, *dims: Any, **options: Any) -> Any:
    return (
        tensor.float().sum(*dims, **options) > 0 if tensor.dtype == torch.bool else NotImplemented
    )


_FROM_TORCH = (
    *("_softmax", "_softmax_backward_data", "_log_softmax", "_log_softmax_backward_data"),
    *("mse_loss", "mse_loss_backward", "smooth_l1_loss", "smooth_l1_loss_backward"),
    *("huber_loss", "huber_loss_backward", "silu_backward"),
)
REWRITES: Rewrites = {
    **get_decompositions([getattr(aten, name).default for name in _FROM_TORCH]),
    aten.cat.default: _cat,
    aten.stack.default: _stack,
    aten.slice_backward.default: _gradient_of(aten.slice.Tensor),
    aten.select_backward.default: _gradient_of(aten.select.int),
    aten.addmm.default: _addmm,
    aten.any.dim: _any,
    aten.mean.default: _mean,
    aten.mean.dim: _mean,
}
