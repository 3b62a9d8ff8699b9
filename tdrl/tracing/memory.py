"""Where the temporaries live: on the stack within a loop, or in blocks that take turns."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from tdrl.tracing.fusion import Item, Loop, stays_within
from tdrl.tracing.tape import Buffer, View

_MOST_ON_THE_STACK = 4096  # elements


@dataclass
class Local:
    """An array that lasts one turn of `loop`. `strides` maps the buffer's strides to its own."""

    loop: Loop
    dtype: torch.dtype
    size: int
    strides: dict[int, int]


def find_locals(items: Sequence[Item], kept: set[Buffer]) -> dict[Buffer, Local]:
    """Return the buffers that only one loop uses, and only a small part of in each turn."""
    users = Counter(buffer for item in items for buffer in item.reads | item.writes)
    found = {
        buffer: _local(buffer, nest, 1)
        for nest in items
        if isinstance(nest, Loop)
        for buffer in nest.writes - kept
        if users[buffer] == 1 and buffer.storage is None
    }
    return {buffer: local for buffer, local in found.items() if local}


def _local(buffer: Buffer, loop: Loop, depth: int) -> Local | None:
    first, *others = (item for item in loop.body if buffer in item.reads | item.writes)
    if isinstance(first, Loop) and not others:
        return _local(buffer, first, depth + 1)
    accesses = (view for s in loop.statements() for view in (s.target, *s.loads.values()))
    views: list[View] = [view for view in accesses if view.buffer is buffer]
    made = views[0]
    inner = {s: n for n, s in zip(made.shape[depth:], made.strides[depth:], strict=True) if s}
    sizes = list(inner.values())
    if math.prod(sizes) > _MOST_ON_THE_STACK or not all(
        stays_within(v, made, depth) for v in views
    ):
        return None
    strides = {stride: math.prod(sizes[index + 1 :]) for index, stride in enumerate(inner)}
    return Local(loop, made.dtype, math.prod(sizes), strides)


class Scratch:
    """The blocks that hold temporaries. Programs that never run at the same time can share them."""

    def __init__(self) -> None:
        self._free: dict[object, list[torch.UntypedStorage]] = defaultdict(list)

    def allocate(
        self, uses: Sequence[Sequence[Buffer]], kept: set[Buffer]
    ) -> dict[Buffer, torch.UntypedStorage]:
        """Return memory for the buffers of each step. The block freed last is reused first."""
        last_use = {buffer: index for index, buffers in enumerate(uses) for buffer in buffers}
        blocks: dict[Buffer, torch.UntypedStorage] = {}
        for index, buffers in enumerate(uses):
            for buffer in (buffer for buffer in buffers if buffer not in blocks):
                spare = self._free[buffer.nbytes, buffer.device]
                if buffer.storage is not None:
                    blocks[buffer] = buffer.storage
                elif spare and buffer not in kept:
                    blocks[buffer] = spare.pop()
                else:
                    blocks[buffer] = torch.UntypedStorage(buffer.nbytes, device=buffer.device)
            for buffer in dict.fromkeys(buffers):
                if last_use[buffer] == index and buffer.storage is None and buffer not in kept:
                    self._free[buffer.nbytes, buffer.device].append(blocks[buffer])
        return blocks

    @contextmanager
    def given_back(self) -> Iterator[None]:
        """Free the memory meanwhile, and so move it. A GPU's stays, since graphs point into it."""
        blocks = (block for spare in self._free.values() for block in spare)
        sizes = {block: block.nbytes() for block in blocks if block.device.type == "cpu"}
        for block in sizes:
            block.resize_(0)
        try:
            yield
        finally:
            for block, size in sizes.items():
                block.resize_(size)
