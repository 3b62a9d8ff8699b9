"""C++ for fused loops and matrix products."""

import re
from collections.abc import Iterator, Mapping, Sequence

from tdrl.tracing.formulas import REDUCTIONS, TYPES
from tdrl.tracing.fusion import Item, Loop
from tdrl.tracing.memory import Local
from tdrl.tracing.statements import Product, Statement
from tdrl.tracing.tape import Buffer, View


class Source:
    """Functions that take their memory from one table of addresses, in the order of `table`."""

    def __init__(self, local_arrays: Mapping[Buffer, Local]) -> None:
        self.table: dict[Buffer, int] = {}
        self._locals = local_arrays
        self._kernels: dict[str, str] = {}  # by their code, so that repeats are compiled once
        self._functions: list[str] = []
        self._names: dict[Buffer, str] = {}

    def add(self, items: Sequence[Item]) -> str:
        """Returns the name of a function that performs `items`."""
        name, calls = f"part{len(self._functions)}", "\n".join(map(self._call, items))
        self._functions.append(f'extern "C" void {name}(void** table) {{\n{calls}\n}}')
        return name

    def __str__(self) -> str:
        kernels = [f"KERNEL {name}{code}" for code, name in self._kernels.items()]
        return "\n".join([*kernels, *self._functions])

    def _call(self, item: Item) -> str:
        if isinstance(item, Product):
            matrices = ", ".join(map(self._matrix, (item.target, item.left, item.right)))
            return f"product({matrices}, {_listed([*item.target.shape, item.left.shape[2]])});"
        statements = list(item.statements()) if isinstance(item, Loop) else [item]
        assert all(isinstance(statement, Statement) for statement in statements)
        used = (view.buffer for s in statements for view in (*s.loads.values(), s.target))  # type: ignore[union-attr]
        self._names = {buffer: f"b{index}" for index, buffer in enumerate(dict.fromkeys(used))}
        given = [buffer for buffer in self._names if buffer not in self._locals]
        parameters = _listed([f"void* __restrict {self._names[buffer]}" for buffer in given])
        body = "\n".join(self._lines(item, 0))
        gaps = dict.fromkeys(re.findall(r"\bgap(\d+)", body))
        strides = "".join(f"const long gap{gap} = unknown({gap});" for gap in gaps)
        code = _renumbered(f"({parameters}) {{{strides}\n{body}\n}}")
        name = self._kernels.setdefault(code, f"kernel{len(self._kernels)}")
        return f"{name}({_listed([self._address(buffer) for buffer in given])});"

    def _lines(self, item: Item, depth: int) -> Iterator[str]:
        if isinstance(item, Statement):
            yield from self._assignment(item)
        elif isinstance(item, Loop):
            for statement in item.statements():
                if statement.reduction and statement.target.strides.index(0) == depth:
                    yield self._start(statement.target, statement.reduction, depth)
            yield f"{_for(depth, item.extent)} {{"
            for buffer, name in self._names.items():
                if (local := self._locals.get(buffer)) and local.loop is item:
                    yield f"{TYPES[local.dtype]} {name}[{local.size}];"
            for inner in item.body:
                yield from self._lines(inner, depth + 1)
            yield "}"

    def _assignment(self, statement: Statement) -> Iterator[str]:
        yield "{"
        for name, view in statement.loads.items():
            yield f"{TYPES[view.dtype]} {name} = {self._element(view)};"
        for name, (dtype, code) in statement.values.items():
            yield f"{TYPES[dtype]} {name} = {code};"
        target, value = self._element(statement.target), list(statement.values)[-1]
        if statement.reduction:
            value = REDUCTIONS[statement.reduction][1].format(target, value)
        yield f"{target} = {value}; }}"

    def _start(self, target: View, reduction: str, depth: int) -> str:
        inner = range(depth, len(target.shape))
        loops = "".join(_for(dim, target.shape[dim]) for dim in inner if target.strides[dim])
        return f"{loops} {self._element(target)} = {REDUCTIONS[reduction][0]};"

    def _element(self, view: View) -> str:
        name, offset, strides = self._names[view.buffer], view.offset, view.strides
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

    def _matrix(self, view: View) -> str:
        return f"{{(float*){self._address(view.buffer)} + {view.offset}, {_listed(view.strides)}}}"

    def _address(self, buffer: Buffer) -> str:
        return f"table[{self.table.setdefault(buffer, len(self.table))}]"


def _for(depth: int, extent: int) -> str:
    return f"for (long i{depth} = 0; i{depth} < {extent}; i{depth}++)"


def _listed(items: Sequence[object]) -> str:
    return ", ".join(map(str, items))


def _renumbered(code: str) -> str:
    """The same loops get the same text, whatever was recorded before them."""
    numbers: dict[str, int] = {}
    return re.sub(r"\bv\d+", lambda name: f"v{numbers.setdefault(name[0], len(numbers))}", code)
