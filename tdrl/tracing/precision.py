"""Which matrix products round their factors to bfloat16. Sums and results are always float32."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Literal

import torch
from torch import UntypedStorage

from tdrl.tracing.tape import Buffer, Call, View, aten
from tdrl.tracing.toolchain import has_bfloat16

Precision = Literal["float32", "bfloat16"]
_THIN = 32  # with a shorter side, converting the factors costs what it saves
_chosen: ContextVar[Precision | None] = ContextVar("precision", default=None)


@contextmanager
def compiling_in(precision: Precision | None) -> Iterator[None]:
    """Give what this thread traces inside the context a precision, whatever torch's switch says."""
    token = _chosen.set(precision)
    try:
        yield
    finally:
        _chosen.reset(token)


def torch_allows_bfloat16() -> bool:
    """Return the switch that `torch.set_float32_matmul_precision("medium")` turns on."""
    return bool(torch.backends.mkldnn.matmul.fp32_precision == "bf16")  # type: ignore[attr-defined]


def uses_bfloat16() -> bool:
    """Return whether the wide products of what is being traced are to be in bfloat16."""
    chosen = _chosen.get()
    return (torch_allows_bfloat16() if chosen is None else chosen == "bfloat16") and has_bfloat16()


@contextmanager
def unrounded(runtime: Any) -> Iterator[None]:
    """Keep this thread's products in float32, so that a program can be compared with torch."""
    keep_exact = getattr(runtime, "keep_exact", bool)  # what is not compiled has no runtime
    keep_exact(True)
    try:
        yield
    finally:
        keep_exact(False)


def round_products(calls: list[Call], inputs: Collection[UntypedStorage]) -> None:
    """Mark the products that may be in bfloat16: all wide ones, except first layers' forward.

    A raw input can need all its digits, as a small step in a large position does. The weights of
    a first layer are known by this: their first product is with such an input. A gradient passes
    through them the other way, and so is summed along their other axis.
    """
    raw: set[Buffer] = set()
    varying: set[Buffer] = set()
    exact_along: dict[Buffer, int | None] = {}  # the stride of the axis that is summed
    for call in calls:
        fed = {buffer for buffer in call.reads if buffer.storage in inputs}
        raw |= fed
        varying |= fed
        if call.op in (aten.mm.default, aten.bmm.default):
            left, right = call.arguments["self"], call.arguments["mat2"]
            call.rounded = are_wide(left, right)
            for factor, axis, other in (left, -1, right), (right, -2, left):
                is_first_layer = other.buffer in raw and factor.buffer not in varying
                stride = factor.strides[axis]
                exact_along.setdefault(factor.buffer, stride if is_first_layer else None)
                call.rounded &= exact_along[factor.buffer] != stride
        elif call.reads & raw and "conv" not in call.op.__name__:
            raw |= call.writes
        if call.reads & varying:
            varying |= call.writes


def are_wide(*factors: View) -> bool:
    """Return whether a product of these gains from bfloat16."""
    return all(min(m.shape[-2:]) >= _THIN and 1 in m.strides[-2:] for m in factors)
