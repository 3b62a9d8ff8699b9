"""Putting statements into shared loops, so that the values between them stay in the cache."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from tdrl.tracing.statements import Product, Routine, Statement
from tdrl.tracing.tape import Buffer, Call, View

Operation = Statement | Product | Routine | Call


@dataclass(eq=False)
class Loop:
    """`body` runs `extent` times. `reads` and `writes` are of all the statements within."""

    extent: int
    body: list["Item"] = field(default_factory=list)
    reads: set[Buffer] = field(default_factory=set)
    writes: set[Buffer] = field(default_factory=set)

    def statements(self) -> Iterator[Statement]:
        """Yield the statements within, at any depth, in order."""
        for item in self.body:
            if isinstance(item, Loop):
                yield from item.statements()
            elif isinstance(item, Statement):
                yield item


Item = Loop | Operation


def fuse(operations: list[Operation], kept: set[Buffer]) -> list[Item]:
    """Return items with the same effect on `kept` and on lasting tensors, in fewer passes."""
    items: list[Item] = []
    for operation in _inline(operations, kept):
        if isinstance(operation, Statement):
            _place(operation, items, 0)
        else:
            items.append(operation)
    return items


def _inline(operations: list[Operation], kept: set[Buffer]) -> list[Operation]:
    """A constant, or a value that only one statement uses, is worked out where it is used."""
    readers = Counter(buffer for operation in operations for buffer in operation.reads)
    writers = Counter(buffer for operation in operations for buffer in operation.writes)
    written_at: dict[Buffer, int] = {}
    result = dict(enumerate(operations))
    for index, operation in enumerate(operations):
        for buffer in _in_order_of_use(operation):
            at = written_at.get(buffer, -1)
            source = result.get(at)
            if (
                isinstance(source, Statement)
                and isinstance(operation, Statement)
                and not (source.reduction or buffer in kept or buffer.storage is not None)
                and writers[buffer] == 1
                and (readers[buffer] == 1 or not source.loads)
                and all(written_at.get(read, -1) < at for read in source.reads)
                and (merged := _substitute(source, operation))
            ):
                result[index] = operation = merged
                readers[buffer] -= 1
                if not readers[buffer]:
                    del result[at]
        written_at |= dict.fromkeys(operation.writes, index)
    return list(result.values())


def _in_order_of_use(operation: Operation) -> list[Buffer]:
    """A set's order would differ between processes, and the code with it."""
    loads = operation.loads.values() if isinstance(operation, Statement) else ()
    return list(dict.fromkeys(view.buffer for view in loads))


def _substitute(source: Statement, user: Statement) -> Statement | None:
    names = [name for name, view in user.loads.items() if view.buffer is source.target.buffer]
    made, used = source.target, user.loads[names[0]]
    whole = _dimensions(used) == _dimensions(made) and not (source.loads and 0 in used.strides)
    alike = all(user.loads[name] == used for name in names)
    if not (whole and alike and (made.offset, made.dtype) == (used.offset, used.dtype)):
        return None

    def moved(view: View) -> View:
        strides = tuple(view.strides[made.strides.index(stride)] for stride in used.strides)
        return replace(view, shape=used.shape, strides=strides)

    loads = {name: moved(view) for name, view in source.loads.items()}
    if any(view.buffer is user.target.buffer and view != user.target for view in loads.values()):
        return None  # it would read elements that the same loop has overwritten
    loads |= {name: view for name, view in user.loads.items() if name not in names}
    results = dict.fromkeys(names, (made.dtype, list(source.values)[-1]))
    return replace(user, loads=loads, values=source.values | results | user.values)


def _place(statement: Statement, body: list[Item], depth: int) -> None:
    """Into the last loop that it has to follow, if each turn needs only that turn's results."""
    shape, reads, writes = statement.target.shape, statement.reads, statement.writes
    if depth == len(shape):
        body.append(statement)
        return
    touched = reads | writes
    earlier = (item for item in reversed(body) if item.writes & touched or item.reads & writes)
    # Failing that, the very last loop will do, if it passes over some of the same data.
    data = {view for view in statement.loads.values() if 0 not in view.strides}
    last = [item for item in body[-1:] if isinstance(item, Loop) and data & _loaded(item)]
    for loop in next(earlier, None), *last:
        if (
            isinstance(loop, Loop)
            and loop.extent == shape[depth]
            and all(_keep_step(other, statement, depth) for other in loop.statements())
        ):
            break
    else:
        body.append(loop := Loop(shape[depth]))
    loop.reads |= reads
    loop.writes |= writes
    _place(statement, loop.body, depth + 1)


def _loaded(loop: Loop) -> set[View]:
    return {view for statement in loop.statements() for view in statement.loads.values()}


def _keep_step(first: Statement, second: Statement, depth: int) -> bool:
    return all(
        stays_within(view, writer.target, depth + 1)
        for writer, other in ((first, second), (second, first))
        for view in (other.target, *other.loads.values())
        if view.buffer is writer.target.buffer
    )


def stays_within(view: View, target: View, loops: int) -> bool:
    """Return whether each turn of the outer `loops` touches only its own part of `target`."""
    return (
        (view.offset, view.dtype) == (target.offset, target.dtype)
        and view.strides[:loops] == target.strides[:loops]
        and 0 not in target.strides[:loops]
        and _dimensions(view) <= _dimensions(target)
    )


def _dimensions(view: View) -> set[tuple[int, int]]:
    return {pair for pair in zip(view.shape, view.strides, strict=True) if pair[1]}
