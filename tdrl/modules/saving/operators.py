"""The operators that a stored graph may name. None of them touches anything but tensors."""

import operator
from collections.abc import Callable
from typing import Any

import torch

# On sizes, and for picking one of an operator's several results.
_PYTHON = {
    function.__name__: function
    for function in (
        *(operator.getitem, operator.add, operator.sub, operator.mul, operator.neg),
        *(operator.floordiv, operator.truediv, operator.mod),
        *(torch.sym_max, torch.sym_min, torch.sym_float),
    )
}
# Beside these, torch's core and pointwise operators are allowed. Any other is first broken down
# into those, which takes seconds; so this lists what networks commonly use.
_COMMON = """
    linear bilinear matmul einsum conv1d conv2d conv3d scaled_dot_product_attention
    lstm gru lstm_cell gru_cell rnn_tanh rnn_relu
    layer_norm batch_norm group_norm instance_norm rms_norm dropout feature_dropout
    max_pool1d max_pool2d avg_pool1d avg_pool2d adaptive_avg_pool1d adaptive_avg_pool2d
    softmax log_softmax logsumexp softplus prelu glu log_sigmoid hardswish one_hot
    relu_ elu_ silu_ leaky_relu_ hardtanh_ clamp_ add_ sub_ mul_ div_ copy_ exponential_ uniform_
    max min sum mean std var all norm linalg_vector_norm where masked_fill
    reshape flatten unflatten view_as expand_as squeeze transpose t movedim narrow pad
    chunk split unbind stack concat contiguous detach detach_ to type_as lift_fresh_copy
    zeros ones eye arange zeros_like ones_like full_like empty_like new_zeros new_ones new_empty
    rand rand_like randn_like randint normal multinomial broadcast_tensors
"""
_ATEN = frozenset(_COMMON.split())
# These trust their arguments about memory.
_UNCHECKED = ("backward", "resize", "strided", "embedding_bag")


def name_of(function: Any) -> str:
    """Return the name under which a graph stores `function`, such as "aten.linear.default"."""
    return function.__name__ if function in _PYTHON.values() else str(function)


def find_operator(name: str) -> Callable[..., Any] | None:
    """Return the operator of that name, or None unless it is an allowed one."""
    if name in _PYTHON:
        return _PYTHON[name]
    if name.count(".") != 2 or any(word in name for word in _UNCHECKED):
        return None
    library, family, overload = name.split(".")
    overloads = getattr(torch.ops.aten, family, None) if library == "aten" else None
    if overload not in getattr(overloads, "overloads", list)():
        return None
    found: Any = getattr(overloads, overload)
    tagged = {torch.Tag.core, torch.Tag.pointwise} & set(found.tags)
    return found if family in _ATEN or tagged else None
