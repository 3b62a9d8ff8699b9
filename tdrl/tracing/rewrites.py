"""Composite operations in terms of simple ones, which can then share loops with their neighbours.

A rewrite has the arguments of its operation. One that returns NotImplemented leaves it as it is.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from tdrl.internals.compiler import get_decompositions
from tdrl.tracing.convolutions import convolve, convolve_backward
from tdrl.tracing.tape import aten

_FROM_TORCH = (
    *("_softmax", "_softmax_backward_data", "_log_softmax", "_log_softmax_backward_data"),
    *("mse_loss", "mse_loss_backward", "smooth_l1_loss", "smooth_l1_loss_backward"),
    *("huber_loss", "huber_loss_backward", "silu_backward"),
    *("nll_loss_forward", "nll_loss_backward"),
)
REWRITES: dict[Any, Callable[..., Any]] = dict(
    get_decompositions([getattr(aten, name).default for name in _FROM_TORCH])
)
_Rewrite = TypeVar("_Rewrite", bound=Callable[..., Any])
_Indices = Sequence[Tensor | None]


def _rewrites(*ops: Any, floats_only: bool = False) -> Callable[[_Rewrite], _Rewrite]:
    def register(rewrite: _Rewrite) -> _Rewrite:
        def if_it_applies(first: Any, *args: Any, **kwargs: Any) -> Any:
            is_odd = isinstance(first, Tensor) and (
                not first.numel() or (floats_only and first.dtype != torch.float32)
            )
            return NotImplemented if is_odd else rewrite(first, *args, **kwargs)

        REWRITES.update(dict.fromkeys(ops, if_it_applies))
        return rewrite

    return register


# Shapes


@_rewrites(aten.cat.default)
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


@_rewrites(aten.stack.default)
def _stack(tensors: list[Tensor], dim: int = 0) -> Any:
    return _cat([tensor.unsqueeze(dim) for tensor in tensors], dim)


@_rewrites(aten.repeat.default)
def _repeat(x: Tensor, repeats: list[int]) -> Tensor:
    pairs = list(zip(repeats, [1] * (len(repeats) - x.ndim) + list(x.shape), strict=True))
    whole = x.new_empty([count * size for count, size in pairs])
    spaced = x.reshape([n for _, size in pairs for n in (1, size)])
    whole.view([n for pair in pairs for n in pair]).copy_(spaced)
    return whole


def _gradient_of_part(part: Any, gradient: Tensor, shape: list[int], *where: int) -> Tensor:
    whole = gradient.new_zeros(shape)
    part(whole, *where).copy_(gradient)
    return whole


REWRITES[aten.slice_backward.default] = partial(_gradient_of_part, aten.slice.Tensor)
REWRITES[aten.select_backward.default] = partial(_gradient_of_part, aten.select.int)


# Arithmetic


@_rewrites(aten.addmm.default, aten.baddbmm.default)
def _addmm(bias: Tensor, left: Tensor, right: Tensor, **factors: float) -> Any:
    multiply = torch.mm if left.ndim == 2 else torch.bmm
    return NotImplemented if factors else multiply(left, right) + bias


@_rewrites(aten.mm.default, aten.bmm.default, floats_only=True)
def _thin_product(left: Tensor, right: Tensor) -> Any:
    """A product with a side of 1 is faster as a loop, which also fuses with its neighbours."""
    (rows, inner), columns = left.shape[-2:], right.shape[-1]
    if inner == 1:
        return (left * right).contiguous()
    if columns == 1:
        return (left * right.mT).sum(-1, keepdim=True)
    if rows == 1:
        return (left.mT * right).sum(-2, keepdim=True)
    if columns > 4 or min(rows, inner) < 32:
        return NotImplemented
    # So few columns would leave most of each vector idle. The loops run along a long side instead.
    if left.stride(-1) == right.stride(-2) == 1:
        return (left.unsqueeze(-2) * right.mT.unsqueeze(-3)).sum(-1).contiguous()
    if left.stride(-2) == 1:
        return (right.contiguous().unsqueeze(-1) * left.mT.unsqueeze(-2)).sum(-3).mT.contiguous()
    return NotImplemented


_rewrites(aten.convolution.default)(convolve)
_rewrites(aten.convolution_backward.default)(convolve_backward)


@_rewrites(aten.clamp.default, aten.clamp.Tensor)
def _clamp(x: Tensor, min: Any = None, max: Any = None) -> Any:
    if x.is_floating_point():
        return NotImplemented
    x = x if min is None else x.clamp_min(min)
    return x if max is None else x.clamp_max(max)


@_rewrites(aten.gelu.default, floats_only=True)
def _gelu(x: Tensor, approximate: str = "none") -> Tensor:
    return 0.5 * x * (1 + _gelu_gate(x, approximate))


@_rewrites(aten.gelu_backward.default, floats_only=True)
def _gelu_backward(gradient: Tensor, x: Tensor, approximate: str = "none") -> Tensor:
    gate = _gelu_gate(x, approximate)
    exact = approximate == "none"
    slope = (-0.5 * x * x).exp() if exact else (1 - gate * gate) * (1 + 3 * 0.044715 * (x * x))
    return gradient * (0.5 * (1 + gate) + x * slope * math.tau**-0.5)


def _gelu_gate(x: Tensor, approximate: str) -> Tensor:
    if approximate == "none":
        return (x * 0.5**0.5).erf()
    return ((2 / math.pi) ** 0.5 * (x + 0.044715 * x * x * x)).tanh()


# Reductions


@_rewrites(aten.mean.default, aten.mean.dim, floats_only=True)
def _mean(x: Tensor, *dims: Any, **options: Any) -> Tensor:
    total = x.sum(*dims, **options)
    return total / (x.numel() // total.numel())


@_rewrites(aten.any.default, aten.any.dim)
def _any(x: Tensor, *dims: Any, **options: Any) -> Any:
    return x.float().sum(*dims, **options) > 0 if x.dtype == torch.bool else NotImplemented


@_rewrites(aten.all.default, aten.all.dim)
def _all(x: Tensor, *dims: Any, **options: Any) -> Any:
    return (~x).float().sum(*dims, **options) == 0 if x.dtype == torch.bool else NotImplemented


@_rewrites(aten.max.dim, floats_only=True)
def _max(x: Tensor, dim: int, keepdim: bool = False) -> Any:
    return x.amax(dim, keepdim), x.argmax(dim, keepdim)


@_rewrites(aten.min.dim, floats_only=True)
def _min(x: Tensor, dim: int, keepdim: bool = False) -> Any:
    return x.amin(dim, keepdim), x.argmin(dim, keepdim)


_rewrites(aten.max.default, floats_only=True)(torch.amax)
_rewrites(aten.min.default, floats_only=True)(torch.amin)


@_rewrites(aten.logsumexp.default, floats_only=True)
def _logsumexp(x: Tensor, dim: list[int], keepdim: bool = False) -> Tensor:
    top = x.amax(dim, keepdim=True)
    top = top.masked_fill(top.abs() == math.inf, 0)
    total = (x - top).exp().sum(dim, keepdim).log()
    return total + top.view_as(total)


@_rewrites(aten.linalg_vector_norm.default, floats_only=True)
def _norm(x: Tensor, order: float = 2, dim: Any = None, keepdim: bool = False, **rest: Any) -> Any:
    return (x * x).sum(dim, keepdim).sqrt() if order == 2 and not rest else NotImplemented


@_rewrites(aten.var.correction, floats_only=True)
def _var(x: Tensor, dim: Any = None, *, correction: Any = None, keepdim: bool = False) -> Tensor:
    dims = dim or range(x.ndim)
    return _mean_square(_centered(x, dims)[0], dims, correction, keepdim)


@_rewrites(aten.std.correction, floats_only=True)
def _std(x: Tensor, dim: Any = None, *, correction: Any = None, keepdim: bool = False) -> Tensor:
    dims = dim or range(x.ndim)
    centered = _centered(x, dims)[0]
    unit = centered.abs().amax(list(dims), keepdim=True).clamp_min(1e-37)  # squares could overflow
    deviation = _mean_square(centered / unit, dims, correction, keepdim).sqrt()
    return deviation * unit.view_as(deviation)


def _centered(x: Tensor, dims: Sequence[int]) -> tuple[Tensor, Tensor]:
    """`x` less its mean, and the mean. Measuring from the first entry makes equal ones give 0."""
    first = x
    for dim in dims:
        first = first.narrow(dim, 0, 1)
    shifted = x - first
    mean = shifted.mean(list(dims), keepdim=True)
    return shifted - mean, first + mean


def _mean_square(x: Tensor, dims: Sequence[int], correction: Any, keepdim: bool) -> Tensor:
    total = (x * x).sum(list(dims), keepdim)
    return total / max(x.numel() // total.numel() - (1 if correction is None else correction), 0)


# Normalisation layers


@_rewrites(aten.native_layer_norm.default, floats_only=True)
def _layer_norm(x: Tensor, shape: list[int], weight: Any, bias: Any, eps: float) -> Any:
    dims = range(x.ndim - len(shape), x.ndim)
    centered, mean = _centered(x.contiguous(), dims)
    scale = (_mean_square(centered, dims, 0, True) + eps).rsqrt()
    return _affine(centered * scale, weight, bias), mean, scale


@_rewrites(aten.native_layer_norm_backward.default, floats_only=True)
def _layer_norm_backward(
    gradient: Tensor, x: Tensor, shape: list[int], mean: Tensor, scale: Tensor, *rest: Any
) -> Any:
    weight, _, wanted = rest
    normal, dims = (x - mean) * scale, range(x.ndim - len(shape), x.ndim)
    to_x = _through_statistics(_affine(gradient, weight, None), normal, dims) * scale
    sums = [part.reshape(-1, *shape).sum(0) for part in (gradient * normal, gradient)]
    return tuple(g if w else None for g, w in zip([to_x.contiguous(), *sums], wanted, strict=True))


@_rewrites(aten.native_batch_norm.default, floats_only=True)
def _batch_norm(x: Tensor, weight: Any, bias: Any, means: Any, variances: Any, *rest: Any) -> Any:
    (training, momentum, eps), dims = rest, [0, *range(2, x.ndim)]
    if training:
        centered, mean = _centered(x, dims)
        variance, count = _mean_square(centered, dims, 0, False), x.numel() // x.shape[1]
        if means is not None:
            means.lerp_(mean.flatten(), momentum)
            variances.lerp_(variance * (count / (count - 1)), momentum)
    else:
        centered, mean, variance = x - _by_channel(means, x), means.clone(), variances
    scale = (variance + eps).rsqrt()
    y = _affine(centered * _by_channel(scale, x), _by_channel(weight, x), _by_channel(bias, x))
    return y, mean.flatten(), scale


@_rewrites(aten.native_batch_norm_backward.default, floats_only=True)
def _batch_norm_backward(gradient: Tensor, x: Tensor, weight: Any, *rest: Any) -> Any:
    (*_, mean, scale, training, _, wanted), dims = rest, [0, *range(2, x.ndim)]
    normal = (x - _by_channel(mean, x)) * _by_channel(scale, x)
    to_normal = _through_statistics(gradient, normal, dims) if training else gradient
    to_x = to_normal * _by_channel(_affine(scale, weight, None), x)
    found = to_x, (gradient * normal).sum(dims), gradient.sum(dims)
    return tuple(g if w else None for g, w in zip(found, wanted, strict=True))


def _through_statistics(gradient: Tensor, normal: Tensor, dims: Sequence[int]) -> Tensor:
    """A gradient of standardised values, less what the mean and the deviation take up."""
    along = (gradient * normal).mean(list(dims), keepdim=True)
    return gradient - gradient.mean(list(dims), keepdim=True) - normal * along


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def _by_channel(values: Any, x: Tensor) -> Any:
    return None if values is None else values.view(-1, *[1] * (x.ndim - 2))


# Indexing


@_rewrites(aten.index_select.default)
def _index_select(x: Tensor, dim: int, index: Tensor) -> Any:
    return x.gather(dim, _spread(index, dim, x)) if x.ndim else NotImplemented


@_rewrites(aten.index_add.default)
def _index_add(x: Tensor, dim: int, index: Tensor, source: Tensor, **factors: float) -> Any:
    if factors or not x.ndim:
        return NotImplemented
    return x.clone().scatter_add_(dim, _spread(index, dim, x), source)


@_rewrites(aten.index_fill_.int_Scalar)
def _index_fill_(x: Tensor, dim: int, index: Tensor, value: float) -> Any:
    if not x.ndim:
        return NotImplemented
    index = torch.where(index < 0, index + x.shape[dim], index)
    return x.scatter_(dim, _spread(index, dim, x), value)


def _on_a_copy(in_place: Any, x: Tensor, *arguments: Any) -> Any:
    return in_place(x.clone(), *arguments)


_rewrites(aten.index_fill.int_Scalar)(partial(_on_a_copy, Tensor.index_fill_))
_rewrites(aten.scatter.src, aten.scatter.value)(partial(_on_a_copy, Tensor.scatter_))
_rewrites(aten.scatter_add.default)(partial(_on_a_copy, Tensor.scatter_add_))
_rewrites(aten.index_put.default)(partial(_on_a_copy, aten.index_put_.default))


@_rewrites(aten.index.Tensor)
def _index(x: Tensor, indices: _Indices) -> Any:
    if (found := _one_index(x, indices)) is None:
        return NotImplemented
    flat, dim, index = found
    selected = _index_select(flat, dim, index)
    return selected.view(*x.shape[:dim], *index.shape, *flat.shape[dim + 1 :])


@_rewrites(aten.index_put_.default)
def _index_put_(x: Tensor, indices: _Indices, values: Tensor, accumulate: bool = False) -> Any:
    mask = indices[0] if len(indices) == 1 else None
    if mask is not None and mask.dtype == torch.bool and not (values.ndim or accumulate):
        return x.masked_fill_(mask.reshape(*mask.shape, *[1] * (x.ndim - mask.ndim)), values)
    if not x.is_contiguous() or (found := _one_index(x, indices)) is None:
        return NotImplemented
    flat, dim, index = found
    spread = _spread(index, dim, flat)
    values = values.expand(*x.shape[:dim], *index.shape, *flat.shape[dim + 1 :])
    put = flat.scatter_add_ if accumulate else flat.scatter_
    put(dim, spread, values.reshape(spread.shape))
    return x


def _one_index(x: Tensor, indices: _Indices) -> tuple[Tensor, int, Tensor] | None:
    """`x` with adjacent indexed dimensions as one, that dimension, and the index into it."""
    given = {dim: index for dim, index in enumerate(indices) if index is not None}
    first, last = min(given), max(given)
    if last - first >= len(given) or any(
        index.dtype not in (torch.int64, torch.int32) or not index.numel()
        for index in given.values()
    ):
        return None
    joint: Any = None
    for dim, index in given.items():
        size, index = x.shape[dim], index.long()
        index = torch.where(index < 0, index + size, index)
        if joint is not None:  # an index out of its own range must not land in another row
            index = (joint * size + index).masked_fill((index < 0) | (index >= size), -1)
        joint = index
    return x.flatten(first, last), first, joint


def _spread(index: Tensor, dim: int, x: Tensor) -> Tensor:
    """An index into one dimension of `x`, repeated along the others."""
    shape = list(x.shape)
    shape[dim] = index.numel()
    return index.long().reshape(-1, *[1] * (x.ndim - 1 - dim % x.ndim)).expand(shape)


# Random numbers. With noise that does not depend on data, a block's draws can be made beforehand.


@_rewrites(aten.normal.Tensor_Tensor)
def _normal(mean: Tensor, std: Tensor, **options: Any) -> Any:
    if mean.shape != std.shape or mean.dtype != std.dtype:
        return NotImplemented
    return mean.new_empty(mean.shape).normal_(**options) * std + mean


@_rewrites(aten.multinomial.default, floats_only=True)
def _multinomial(chances: Tensor, count: int, replacement: bool = False, **options: Any) -> Any:
    if count != 1:
        return NotImplemented
    return (chances / torch.empty_like(chances).exponential_(**options)).argmax(-1, keepdim=True)
