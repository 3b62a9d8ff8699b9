"""A recording made runnable: compiled on a CPU, captured on CUDA, or replayed call by call."""

import ctypes
import functools
from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from tdrl.tracing.fusion import Item, fuse
from tdrl.tracing.memory import allocate, find_locals
from tdrl.tracing.rewrites import REWRITES
from tdrl.tracing.source import Source
from tdrl.tracing.statements import lower
from tdrl.tracing.tape import Buffer, Call, Step, View, leaves, record, replacing
from tdrl.tracing.toolchain import CompileError, build

Action = Callable[[], object]


class Program:
    """`run` repeats what `step` did, on the same tensors, and overwrites `outputs`.

    Making it runs `step`. If `compiled` cannot be had, that raises `CompileError`.
    """

    def __init__(self, step: Step, device: torch.device, compiled: bool) -> None:
        native = compiled and device.type == "cpu"
        tape = record(step, REWRITES if native else None)
        draws = _independent_draws(tape.calls)
        calls = [call for call in tape.calls if call not in draws]
        kept = {view.buffer for view in tape.outputs}.union(*(draw.writes for draw in draws))
        items: Sequence[Item] = fuse(list(map(lower, calls)), kept) if native else calls
        local = find_locals(items, kept)
        uses = [list((item.reads | item.writes) - local.keys()) for item in [*draws, *items]]
        self._blocks = allocate([*uses, list(kept)], kept)

        source, parts = Source(local), list[Any]()
        for with_torch, group in groupby(items, lambda item: isinstance(item, Call)):
            stretch = list(group)
            parts += stretch if with_torch else [source.add(stretch)]
        self._library: Any
        self.runtime: Any
        self._library, self.runtime = build(str(source)) if native else (None, None)
        self.storages = [self._blocks[buffer] for buffer in source.table]
        """The memory that compiled code uses, in the order of its table."""
        self._table = (ctypes.c_void_p * len(self.storages))()
        self._actions = [self._action(part) for part in [*draws, *parts]]
        self.outputs = [self._tensor(view) for view in tape.outputs]

        alone = self._library.part0 if parts == ["part0"] else 0
        self.address = ctypes.cast(alone, ctypes.c_void_p).value or 0
        """Of a compiled function that does everything but the `draws`, if there is one."""
        self.draws = [(self._bound(draw), self._tensor(leaves(draw.results)[0])) for draw in draws]
        """For each: a function that draws, and the tensor where its result belongs."""
        self.lasting = {
            self._blocks[buffer]: any(buffer in item.writes for item in items)
            for buffer in source.table
            if buffer.storage is not None
        }
        """The storages that were there before, and whether it changes each."""
        if compiled and not native:
            self._actions = [self._capture(tape.calls, device)]

    def run(self) -> list[Tensor]:
        self._table[:] = [storage.data_ptr() for storage in self.storages]  # share_memory_ moves it
        for action in self._actions:
            action()
        return self.outputs

    def _action(self, part: Call | str) -> Action:
        if isinstance(part, str):
            return functools.partial(getattr(self._library, part), self._table)
        call, results = self._bound(part), replacing(part.results, View, self._tensor)
        if all(result is None for result in results):  # it works in place
            return call
        if len(results) == 1 and (variant := _writing_variant(part.op)):
            return functools.partial(variant[0], **call.keywords, **{variant[1]: results[0]})

        def call_and_copy() -> None:
            for result, value in zip(results, leaves(call()), strict=True):
                if result is not None:
                    result.copy_(value)

        return call_and_copy

    def _bound(self, call: Call) -> "functools.partial[Any]":
        arguments = {k: replacing(v, View, self._tensor) for k, v in call.arguments.items()}
        return functools.partial(call.op, **arguments)

    def _tensor(self, view: View) -> Tensor:
        empty = torch.empty(0, dtype=view.dtype, device=view.buffer.device)
        return empty.set_(self._blocks[view.buffer], view.offset, view.shape, view.strides)

    def _capture(self, calls: list[Call], device: torch.device) -> Action:
        """A CUDA graph launches all kernels at once. What runs on the host would be left out."""
        if device.type != "cuda":
            raise CompileError(f"only a CPU or CUDA can run it compiled, not {device.type}")
        devices = {buffer.device.type for call in calls for buffer in call.reads | call.writes}
        if "cpu" in devices or any(call.op.namespace != "aten" for call in calls):
            raise CompileError("part of it does not run on the GPU")
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream(device)
        try:
            stream.wait_stream(torch.cuda.current_stream(device))
            with torch.cuda.stream(stream):
                self.run()  # libraries set themselves up on first use, which cannot be captured
            torch.cuda.current_stream(device).wait_stream(stream)
            with torch.cuda.stream(stream), torch.cuda.graph(graph, stream=stream):
                self.run()
        except RuntimeError as error:
            raise CompileError(f"CUDA cannot capture it ({error})") from error
        return graph.replay


def _independent_draws(calls: list[Call]) -> list[Call]:
    """All random draws if none depends on data, so that they can be made first; or else none."""
    written: set[Buffer] = set().union(*(call.writes for call in calls))
    draws = [call for call in calls if call.is_random]
    dependent = any(
        len(draw.results) != 1
        or draw.results[0] is None
        or any(buffer in written or buffer.storage is not None for buffer in draw.reads)
        for draw in draws
    )
    return [] if dependent else draws


@functools.cache
def _writing_variant(op: Any) -> tuple[Any, str] | None:
    """The overload that writes its result into a given tensor, and that argument's name."""
    own = [(argument.name, str(argument.type)) for argument in op._schema.arguments]
    for name in op.overloadpacket.overloads():
        variant = getattr(op.overloadpacket, name)
        *inputs, last = variant._schema.arguments or [None]
        if last and last.is_out and [(a.name, str(a.type)) for a in inputs] == own:
            return variant, last.name
    return None
