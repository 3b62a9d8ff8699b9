"""Recorded calls as assignments in loops, products or routines. The rest stay with torch."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from tdrl.internals.compiler import COPIES, schema
from tdrl.tracing.formulas import GATHER_ROWS, INTEGER, REDUCTIONS, ROUTINES, TESTS, TYPES, formula
from tdrl.tracing.tape import Buffer, Call, View, aten, leaves

_NARROW = 16  # an inner loop shorter than this wastes the vector units
_NO_EFFECT_ON_VALUES = {
    *("self", "size", "dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking"),
    *("self_is_result", "sparse_grad", "stable"),
}
_TAKE_BFLOAT16 = *COPIES, aten.threshold_backward.default  # no rounding can differ from torch's
_LONGEST_SORT = 1024  # as in maths.h; its time grows with the square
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
        """The buffers that it loads from."""
        return {view.buffer for view in self.loads.values()}

    @property
    def writes(self) -> set[Buffer]:
        """The buffer that it stores to."""
        return {self.target.buffer}


@dataclass(eq=False)
class Product:
    """A batch of matrix products: [N, I, J] = [N, I, K] @ [N, K, J]."""

    target: View
    left: View
    right: View
    rounded: bool

    @property
    def reads(self) -> set[Buffer]:
        """The buffers of the factors."""
        return {self.left.buffer, self.right.buffer}

    @property
    def writes(self) -> set[Buffer]:
        """The buffer of the result."""
        return {self.target.buffer}


@dataclass(eq=False)
class Routine:
    """`code` runs for each index of `shape`, and sees each of `lanes` as its line along `dim`."""

    code: str
    lanes: dict[str, View]
    shape: tuple[int, ...]
    dim: int
    reads: set[Buffer]
    writes: set[Buffer]


def lower(call: Call) -> Statement | Product | Routine | Call:
    """Return the native form of `call`, or `call` itself if it has none."""
    views = [v for v in leaves([*call.arguments.values(), call.results]) if isinstance(v, View)]
    if (
        call.op.namespace != "aten"
        or any(a.is_out for a in schema(call.op) if a.name in call.arguments)
        or any(v.dtype not in TYPES or 0 in v.shape or v.buffer.device.type != "cpu" for v in views)
        or (call.op not in _TAKE_BFLOAT16 and any(v.dtype == torch.bfloat16 for v in views))
    ):
        return call
    name = call.op.overloadpacket.__name__.removesuffix("_")
    defaults = {a.name: a.default_value for a in schema(call.op)}
    arguments = defaults | call.arguments
    if name in ROUTINES:
        return _routine(ROUTINES[name], call, arguments) or call
    if len(call.results) != 1 or not (call.results[0] or "self" in arguments):
        return call
    target = call.results[0] or arguments["self"]
    if name in ("mm", "bmm") and target.dtype == torch.float32:
        members = target.shape[0] if name == "bmm" else 1
        matrices = target, arguments["self"], arguments["mat2"]
        target, left, right = (_broadcast(view, (members, *view.shape[-2:])) for view in matrices)
        return Product(target, left, right, call.rounded)
    if name == "clone" and (routine := _transposition(target, arguments["self"], call)):
        return routine
    counts = name == "sum" and target.dtype == torch.int64
    if name in REDUCTIONS and (target.dtype == torch.float32 or counts):
        return _reduction(name, target, arguments)
    return _elementwise(name, target, arguments) or call


def _elementwise(name: str, target: View, arguments: dict[str, Any]) -> Statement | None:
    template = formula(name, target.dtype)
    divisor = arguments.get("other")
    if template is None or (name in INTEGER and not (isinstance(divisor, int) and divisor > 0)):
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


def _routine(code: str, call: Call, arguments: dict[str, Any]) -> Routine | None:
    source, dim = arguments["self"], arguments.pop("dim", None)
    if dim is None and len(source.shape) == 1:
        dim = 0
    if dim is None or not source.shape:
        return None
    dim %= len(source.shape)
    arguments.pop("keepdim", None)
    lanes, operands = {}, {}
    for key, value in (arguments | dict(zip(("result", "result1"), call.results))).items():  # noqa: B905
        key = "src" if key == "value" else key
        if f"{{{key}}}" not in code:
            if value is None or key in _NO_EFFECT_ON_VALUES:
                continue
            return None
        if not isinstance(value, View):
            number = _literal(value or 0)
            operands[key] = f"repeated({number})" if key == "src" else number
            continue
        if len(value.shape) < len(source.shape):  # `dim` was not kept
            shape, strides = ((*s[:dim], 1, *s[dim:]) for s in (value.shape, value.strides))
            value = replace(value, shape=shape, strides=strides)
        lanes[key], operands[key] = value, key
    if "descending" in operands and source.shape[dim] > _LONGEST_SORT:
        return None
    whole_lanes = (*source.shape[:dim], 1, *source.shape[dim + 1 :])
    shape = lanes["index"].shape if "index" in lanes else whole_lanes
    if code is ROUTINES["gather"] and dim < len(shape) - 1:
        steps = [lanes[key].strides[-1] for key in ("result", "self", "index")]
        if steps == [1, 1, 0]:  # it takes whole rows
            code, shape = GATHER_ROWS.replace("COUNT", str(shape[-1])), (*shape[:-1], 1)
    return Routine(code.format_map(operands), lanes, shape, dim, call.reads, call.writes)


def _transposition(target: View, source: View, call: Call) -> Routine | None:
    """A plain loop would take a cache line for each entry of a transposed matrix."""
    if len(target.shape) < 2:
        return None
    *outer, rows, columns = target.shape
    if target.dtype == torch.uint8 and (*target.strides[-2:], source.strides[-2]) == (
        columns,
        1,
        1,
    ):
        code = f"interleave<{columns}>(result, self, {source.strides[-1]});"
        lanes = {"result": target, "self": source}
        return Routine(code, lanes, (*outer, 1, 1), len(outer), call.reads, call.writes)
    if target.dtype != torch.float32:
        return None
    if (target.strides[-1], source.strides[-2], rows % 16) != (1, 1, 0) or columns < 4:
        return None

    def in_groups(view: View) -> View:
        *strides, row, column = view.strides
        return replace(view, strides=(*strides, 16 * row, column))

    code = f"copy_rows(result, {target.strides[-2]}, self);"
    lanes = {"result": in_groups(target), "self": in_groups(source)}
    return Routine(code, lanes, (*outer, rows // 16, 1), len(outer) + 1, call.reads, call.writes)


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
    own = [stride if size > 1 else 0 for size, stride in zip(view.shape, view.strides, strict=True)]
    strides = [0] * len(shape) + own
    return replace(view, shape=tuple(shape), strides=tuple(strides[len(own) :]))


def _literal(value: float) -> str:
    if isinstance(value, int):
        return f"({int(value)}LL)"
    if math.isfinite(value):
        return f"((float){value!r})"
    if math.isnan(value):
        return "NOT_A_NUMBER"
    return "(INFINITE)" if value > 0 else "(-INFINITE)"
