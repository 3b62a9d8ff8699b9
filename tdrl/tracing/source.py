"""C++ for fused loops, matrix products and routines."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from tdrl.tracing.formulas import REDUCTIONS, TYPES
from tdrl.tracing.fusion import Item, Loop
from tdrl.tracing.memory import Local
from tdrl.tracing.statements import Product, Routine, Statement
from tdrl.tracing.tape import Buffer, View

_LONG_SUM = 8  # from this many terms on, a sum is taken with vectors
_HOT = 8192  # elements, from which unrolling a loop is worth the compiler's time
_MOST_TERMS = 1024  # that wait on the stack for that


class Source:
    """Functions that take their memory from one table of addresses, in the order of `table`.

    Args:
        local_arrays: The buffers that live on the stack.
        failed: The flag that an index out of range sets.
    """

    def __init__(self, local_arrays: Mapping[Buffer, Local], failed: Buffer) -> None:
        self.table: dict[Buffer, int] = {}
        self._failed = failed
        self._locals = local_arrays
        self._kernels: dict[str, str] = {}  # by their code, so that repeats are compiled once
        self._functions: list[str] = []
        self._names: dict[Buffer, str] = {}
        self._starts: dict[Buffer, int] = {}

    def add(self, items: Sequence[Item]) -> str:
        """Add a function that performs `items`, and return its name."""
        name, calls = f"part{len(self._functions)}", "\n".join(map(self._call, items))
        self._functions.append(f'extern "C" void {name}(void** table) {{\n{calls}\n}}')
        return name

    def __str__(self) -> str:
        kernels = [f"KERNEL {name}{code}" for code, name in self._kernels.items()]
        return "\n".join([*kernels, *self._functions])

    def _call(self, item: Item) -> str:
        if isinstance(item, Product):
            matrices = ", ".join(map(self._matrix, (item.target, item.left, item.right)))
            sizes = _listed([*item.target.shape, item.left.shape[2]])
            return f"product({matrices}, {sizes}, {int(item.rounded)});"
        if isinstance(item, Routine):
            views = list(item.lanes.values())
            if "index" in item.lanes:
                views.append(View(self._failed, torch.bool, 0, (), ()))
        else:
            statements: list[Any] = list(item.statements()) if isinstance(item, Loop) else [item]
            views = [view for s in statements for view in (*s.loads.values(), s.target)]
        self._starts = _first_bytes(views)
        self._names = {buffer: f"b{index}" for index, buffer in enumerate(self._starts)}
        given = [buffer for buffer in self._names if buffer not in self._locals]
        parameters = _listed([f"void* __restrict {self._names[buffer]}" for buffer in given])
        body = "\n".join(self._lines(item, 0))
        gaps = dict.fromkeys(re.findall(r"\bgap(\d+)", body))
        strides = "".join(f"const long gap{gap} = unknown({gap});" for gap in gaps)
        code = _renumbered(f"({parameters}) {{{strides}\n{body}\n}}")
        name = self._kernels.setdefault(code, f"kernel{len(self._kernels)}")
        addresses = [f"(char*){self._address(buffer)} + {self._starts[buffer]}" for buffer in given]
        return f"{name}({_listed(addresses)});"

    def _lines(self, item: Item, depth: int) -> Iterator[str]:
        if isinstance(item, Statement):
            yield from self._assignment(item)
        elif isinstance(item, Routine):
            yield from self._routine(item)
        elif isinstance(item, Loop):
            yield from self._loop(item, depth)

    def _loop(self, loop: Loop, depth: int) -> Iterator[str]:
        """The compiler may not reorder a sum, so the terms of a long one are kept for `fold`."""
        for statement in loop.statements():
            if statement.reduction and statement.target.strides.index(0) == depth:
                yield self._start(statement.target, statement.reduction, depth)
        sums = {
            item: f"terms{index}"
            for index, item in enumerate(loop.body)
            if isinstance(item, Statement) and item.reduction and not item.target.strides[depth]
            if item.target.dtype.is_floating_point and loop.extent >= _LONG_SUM
        }
        i, extent, most = f"i{depth}", loop.extent, min(loop.extent, _MOST_TERMS)
        is_hot = all(
            isinstance(item, Statement) and math.prod(item.target.shape) >= _HOT
            for item in loop.body
        )
        unroll = "UNROLL " if is_hot else ""
        if sums:
            count = f"lesser({most}L, {extent} - from)" if extent > most else extent
            yield f"for (long from = 0; from < {extent}; from += {most}) {{"
            yield f"const long count = {count};"
            yield f"float {_listed([f'{name}[{most}]' for name in sums.values()])};"
            yield f"{unroll}for (long term = 0; term < count; term++) {{"
            yield f"const long {i} = from + term;"
        else:
            yield f"{unroll}{_for(depth, extent)} {{"
        for buffer, name in self._names.items():
            if (local := self._locals.get(buffer)) and local.loop is loop:
                yield f"{TYPES[local.dtype]} {name}[{local.size}];"
        for item in loop.body:
            if isinstance(item, Statement) and item in sums:
                yield from self._assignment(item, f"{sums[item]}[term]")
            else:
                yield from self._lines(item, depth + 1)
        yield "}"
        for statement, name in sums.items():
            join = REDUCTIONS[str(statement.reduction)][1].format("a", "b")
            target = self._element(statement.target)
            yield f"{target} = fold({target}, {name}, count, JOIN({join}));"
        if sums:
            yield "}"

    def _assignment(self, statement: Statement, instead: str | None = None) -> Iterator[str]:
        yield "{"
        for name, view in statement.loads.items():
            yield f"{TYPES[view.dtype]} {name} = {self._element(view)};"
        for name, (dtype, code) in statement.values.items():
            yield f"{TYPES[dtype]} {name} = {code};"
        target, value = self._element(statement.target), list(statement.values)[-1]
        if statement.reduction and not instead:
            value = REDUCTIONS[statement.reduction][1].format(target, value)
        yield f"{instead or target} = {value}; }}"

    def _routine(self, routine: Routine) -> Iterator[str]:
        dim = routine.dim
        yield "bool failed = false;"
        yield "".join(_for(depth, extent) for depth, extent in enumerate(routine.shape))
        yield f"{{ const long i = i{dim};"
        for name, view in routine.lanes.items():
            start = "".join(f" + {s} * i{d}" for d, s in enumerate(view.strides) if d != dim)
            kind = TYPES[view.dtype]
            first = f"({kind}*){self._names[view.buffer]} + {self._offset(view)}{start}"
            yield f"Lane<{kind}> {name}{{{first}, {view.strides[dim]}, {view.shape[dim]}}};"
        yield f"{routine.code} }}"
        if self._failed in self._names:
            yield f"*(bool*){self._names[self._failed]} |= failed;"

    def _start(self, target: View, reduction: str, depth: int) -> str:
        inner = range(depth, len(target.shape))
        loops = "".join(_for(dim, target.shape[dim]) for dim in inner if target.strides[dim])
        return f"{loops} {self._element(target)} = {REDUCTIONS[reduction][0]};"

    def _element(self, view: View) -> str:
        name, offset, strides = self._names[view.buffer], self._offset(view), view.strides
        if local := self._locals.get(view.buffer):
            offset, strides = 0, tuple(local.strides.get(stride, 0) for stride in strides)
        else:  # as bytes, booleans vectorise
            name = f"(({TYPES[view.dtype].replace('bool', 'unsigned char')}*){name})"
        factors = [str(stride) for stride in strides]
        if strides and strides[-1] > 1:
            factors[-1] = f"gap{strides[-1]}"
        steps = "".join(
            f" + {factor} * i{dim}" for dim, factor in enumerate(factors) if factor != "0"
        )
        return f"{name}[{offset}{steps}]"

    def _offset(self, view: View) -> int:
        return view.offset - self._starts[view.buffer] // view.dtype.itemsize

    def _matrix(self, view: View) -> str:
        return f"{{(float*){self._address(view.buffer)} + {view.offset}, {_listed(view.strides)}}}"

    def _address(self, buffer: Buffer) -> str:
        return f"table[{self.table.setdefault(buffer, len(self.table))}]"


def _first_bytes(views: Sequence[View]) -> dict[Buffer, int]:
    """Where each buffer's use begins. Counted from there, all steps of a sequence have one code."""
    starts: dict[Buffer, int] = {}
    for buffer in dict.fromkeys(view.buffer for view in views):
        own = [view for view in views if view.buffer is buffer]
        unit = max(view.dtype.itemsize for view in own)
        starts[buffer] = min(view.offset * view.dtype.itemsize for view in own) // unit * unit
    return starts


def _for(depth: int, extent: int) -> str:
    return f"for (long i{depth} = 0; i{depth} < {extent}; i{depth}++)"


def _listed(items: Sequence[object]) -> str:
    return ", ".join(map(str, items))


def _renumbered(code: str) -> str:
    """The same loops get the same text, whatever was recorded before them."""
    numbers: dict[str, int] = {}
    return re.sub(r"\bv\d+", lambda name: f"v{numbers.setdefault(name[0], len(numbers))}", code)
