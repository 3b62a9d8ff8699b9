"""Recorded calls as assignments in loops, or as matrix products. The rest stay with torch."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from tdrl.tracing.formulas import REDUCTIONS, TESTS, TYPES, formula
from tdrl.tracing.tape import Buffer, Call, View, leaves

_NARROW = 16  # an inner loop shorter than this wastes the vector units
_NO_EFFECT_ON_VALUES = {
    *("self", "size", "dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking")
}
_UNBOUNDED = {"min": -math.inf, "max": math.inf}
_names = (f"v{number}" for number in itertools.count())


@dataclass(eq=False)
class Statement:
    """For each index of `target.shape`: read `loads`, work out `values`, and store the last one.

    All its views have that shape, outermost loop first. A stride of 0 broadcasts a load, and marks
    the loops that a `reduction` runs over in the target.
    """

    target: View
    loads: dict[str, View]
    values: dict[str, tuple[torch.dtype, str]]
    reduction: str | None = None

    @property
    def reads(self) -> set[Buffer]:
        return {view.buffer for view in self.loads.values()}

    @property
    def writes(self) -> set[Buffer]:
        return {self.target.buffer}


@dataclass(eq=False)
class Product:
    """[N, I, J] = [N, I, K] @ [N, K, J]"""

    target: View
    left: View
    right: View

    @property
    def reads(self) -> set[Buffer]:
        return {self.left.buffer, self.right.buffer}

    @property
    def writes(self) -> set[Buffer]:
        return {self.target.buffer}


def lower(call: Call) -> Statement | Product | Call:
    views = [v for v in leaves([*call.arguments.values(), call.results]) if isinstance(v, View)]
    if (
        call.op.namespace != "aten"
        or "out" in call.arguments
        or len(call.results) != 1
        or any(v.dtype not in TYPES or 0 in v.shape or v.buffer.device.type != "cpu" for v in views)
    ):
        return call
    name = call.op.overloadpacket.__name__.removesuffix("_")
    defaults = {a.name: a.default_value for a in call.op._schema.arguments}
    arguments = defaults | call.arguments
    target = call.results[0] or arguments["self"]
    if name in ("mm", "bmm") and target.dtype == torch.float32:
        members = target.shape[0] if name == "bmm" else 1
        matrices = target, arguments["self"], arguments["mat2"]
        return Product(*(_broadcast(view, (members, *view.shape[-2:])) for view in matrices))
    counts = name == "sum" and target.dtype == torch.int64
    if name in REDUCTIONS and (target.dtype == torch.float32 or counts):
        return _reduction(name, target, arguments)
    return _elementwise(name, target, arguments) or call


def _elementwise(name: str, target: View, arguments: dict[str, Any]) -> Statement | None:
    template = formula(name, target.dtype)
    if template is None:
        return None
    loads, operands = {}, {}
    for key, value in arguments.items():
        if f"{{{key}}}" not in template:
            if value is None or key in _NO_EFFECT_ON_VALUES:
                continue
            return None  # an option that the formula does not know
        if isinstance(value, View):
            code = next(_names)
            loads[code] = _broadcast(value, target.shape)
        else:
            code = _literal(_UNBOUNDED[key] if value is None else value)
        converts = name not in TESTS and key not in ("condition", "mask")
        operands[key] = f"(({TYPES[target.dtype]}){code})" if converts else code
    values = {next(_names): (target.dtype, template.format_map(operands))}
    return _in_loop_order(Statement(target, loads, values), target)


def _reduction(name: str, target: View, arguments: dict[str, Any]) -> Statement:
    source, load = arguments["self"], next(_names)
    rank = len(source.shape)
    reduced = {dim % max(rank, 1) for dim in arguments.get("dim") or range(rank)}
    kept = [dim for dim in range(rank) if arguments.get("keepdim") or dim not in reduced]
    strides = tuple(0 if d in reduced else target.strides[kept.index(d)] for d in range(rank))
    spread = replace(target, shape=source.shape, strides=strides)
    reduces = any(source.shape[dim] > 1 for dim in range(rank) if dim in reduced)
    values = {next(_names): (target.dtype, load)}
    statement = Statement(spread, {load: source}, values, name if reduces else None)
    return _in_loop_order(statement, source)


def _in_loop_order(statement: Statement, guide: View) -> Statement:
    """Loops follow the order of `guide` in memory, except that the innermost should be long."""
    shape = guide.shape
    order = sorted((d for d in range(len(shape)) if shape[d] > 1), key=lambda d: -guide.strides[d])
    long = [dim for dim in order if shape[dim] >= _NARROW]
    if long:
        order = [dim for dim in order if dim != long[-1]] + long[-1:]

    def reordered(view: View) -> View:
        sizes, strides = (tuple(each[dim] for dim in order) for each in (shape, view.strides))
        return replace(view, shape=sizes, strides=strides)

    loads = {name: reordered(view) for name, view in statement.loads.items()}
    return replace(statement, target=reordered(statement.target), loads=loads)


def _broadcast(view: View, shape: Sequence[int]) -> View:
    own = [stride * (size > 1) for size, stride in zip(view.shape, view.strides, strict=True)]
    strides = [0] * len(shape) + own
    return replace(view, shape=tuple(shape), strides=tuple(strides[len(own) :]))


def _literal(value: float) -> str:
    if isinstance(value, int):
        return f"({int(value)}LL)"
    if math.isfinite(value):
        return f"((float){value!r})"
    return "NOT_A_NUMBER" if math.isnan(value) else f"({'-' * (value < 0)}INFINITE)"
