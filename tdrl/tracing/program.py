"""A recording made runnable: compiled on a CPU, captured on CUDA, or replayed call by call."""

import copy
import ctypes
import functools
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from tdrl.internals.compiler import NORMALS_AT_A_TIME, schema
from tdrl.tracing.convolutions import arrange
from tdrl.tracing.fusion import Item, fuse
from tdrl.tracing.memory import Scratch, find_locals
from tdrl.tracing.recurrence import share_products
from tdrl.tracing.source import Source
from tdrl.tracing.statements import lower
from tdrl.tracing.tape import Buffer, Call, Tape, View, as_bytes, leaves, replacing, undone
from tdrl.tracing.toolchain import CompileError, build

Action = Callable[[], object]
_FILLS = ("normal_", "uniform_", "bernoulli_", "exponential_", "random_")


class Program:
    """`run` repeats what `tape` recorded, on the same tensors, and overwrites `outputs`.

    Args:
        compiled: Whether to compile it. If that cannot be done, `CompileError` is raised.
        scratch: Where its temporaries live.

    Attributes:
        failed: A flag that a run sets, and never clears, if its results do not count: an index
            was out of range, or Python would have seen another value than in the recording.
        can_fail: Whether anything can set that flag.
        is_random: Whether it draws random numbers.
        through_torch: The operations that are not compiled, other than the `draws`.
        address: Of a compiled function that does everything but the `draws`, or 0.
        is_contained: Whether it is compiled, and touches nothing but its memory after the `draws`.
        draws_in_bulk: Whether one long `randn`, cut into parts, gives the same as the `draws`.
        actions: What a run calls, in order, after `locate`.
        storages: The memory that compiled code uses, in the order of its table.
        lasting: The storages that were there before, and whether a run changes each.
    """

    def __init__(self, tape: Tape, device: torch.device, compiled: bool, scratch: Scratch) -> None:
        native, self._device = compiled and device.type == "cpu", device
        self._captures = compiled and not native
        self._calls = _without_dead_calls(tape)
        self._outputs, self.failed = tape.outputs, tape.failed
        self._draws = _independent_draws(self._calls)
        calls = [call for call in self._calls if call not in self._draws]
        kept = {view.buffer for view in tape.outputs}.union(*(d.writes for d in self._draws))
        items: Sequence[Item] = calls
        if native:
            items = fuse(list(map(lower, share_products(arrange(calls, kept), kept))), kept)
        local = find_locals(items, kept)
        uses = [list((item.reads | item.writes) - local.keys()) for item in [*self._draws, *items]]
        self._written: set[Buffer] = set().union(*(item.writes for item in items))

        flag = self.failed.untyped_storage()
        recorded = (buffer for buffer in self._written if buffer.storage is flag)
        failed = next(recorded, Buffer(1, device, flag))
        self._blocks = scratch.allocate([*uses, [*kept, failed]], kept)
        source, self._parts = Source(local, failed), list[Any]()
        for with_torch, group in groupby(items, lambda item: isinstance(item, Call)):
            stretch = list(group)
            self._parts += stretch if with_torch else [source.add(stretch)]
        self._library: Any
        self.runtime: Any
        self._library, self.runtime = build(str(source)) if native else (None, None)
        self._in_table = list(source.table)
        self.can_fail = failed in self._written or failed in source.table
        self.is_random = any(call.is_random for call in self._calls)
        self.draws_in_bulk = all(map(_is_bulk_normal, self._draws))
        self.through_torch = [part.op for part in self._parts if isinstance(part, Call)]
        alone = self._library.part0 if self._parts == ["part0"] else 0
        self.address = ctypes.cast(alone, ctypes.c_void_p).value or 0
        self.is_contained = native and not any(
            part.is_random or part.op.namespace != "aten"
            for part in self._parts
            if isinstance(part, Call)
        )
        self._table = (ctypes.c_void_p * len(self._in_table))()
        self.rebind({})

    def run(self) -> list[Tensor]:
        """Perform the operations once, and return `outputs`."""
        self.locate()
        for action in self.actions:
            action()
        return self.outputs

    def locate(self) -> None:
        """Tell compiled code where its memory is now, since `share_memory_` moves it."""
        self._table[:] = [storage.data_ptr() for storage in self.storages]

    def undone(self) -> AbstractContextManager[None]:
        """Return a context after which lasting tensors and generators are as before its runs."""
        changed = [as_bytes(storage) for storage, changes in self.lasting.items() if changes]
        return undone([self.failed, *changed])

    def rebind(self, moved: Mapping[UntypedStorage, UntypedStorage]) -> None:
        """Use other memory from now on. `moved` maps storages of the recording to their heirs."""
        self.lasting: dict[UntypedStorage, bool] = {}
        for buffer in self._blocks:
            if buffer.storage is not None and buffer.storage is not self.failed.untyped_storage():
                self._blocks[buffer] = moved.get(buffer.storage, buffer.storage)
                self.lasting[self._blocks[buffer]] = buffer in self._written
        self.storages: list[UntypedStorage] = [self._blocks[buffer] for buffer in self._in_table]
        self.outputs: list[Tensor] = [self._tensor(view) for view in self._outputs]
        self.actions = [self._action(part) for part in [*self._draws, *self._parts]]
        if self._captures:
            self.actions = [self._capture()]

    def on_copies(self, copies: Mapping[UntypedStorage, UntypedStorage]) -> Action:
        """Return a function that does all but the `draws`, on `copies` of the lasting storages."""
        twin = copy.copy(self)
        twin._blocks, twin._table, twin._draws = dict(self._blocks), type(self._table)(), []
        lasting = {b.storage: block for b, block in self._blocks.items() if b.storage is not None}
        twin.rebind({storage: copies.get(block, block) for storage, block in lasting.items()})
        return twin.run

    def draws(self) -> list[tuple[Action, Tensor, Tensor]]:
        """Return the draws that can be made beforehand.

        Each is a function, the spare tensor that it fills, and the place where that belongs.
        """
        places = [self._tensor(_drawn(call)) for call in self._draws]
        spares = map(torch.empty_like, places)
        triples = zip(self._draws, spares, places, strict=True)
        return [(self._draw(call, spare), spare, place) for call, spare, place in triples]

    def _draw(self, call: Call, place: Tensor) -> Action:
        bound = self._bound(call)
        if call.results[0] is not None:
            return _filling(call, place) or (lambda: place.copy_(bound()))
        return _filling(call, place) or functools.partial(bound, **{"self": place})

    def _action(self, part: Call | str) -> Action:
        if isinstance(part, str):
            return functools.partial(getattr(self._library, part), self._table)
        if part in self._draws:
            return self._draw(part, self._tensor(_drawn(part)))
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

    def _capture(self) -> Action:
        """A CUDA graph launches all kernels at once. What runs on the host would be left out."""
        device, calls = self._device, self._calls
        if device.type != "cuda":
            raise CompileError(f"only a CPU or CUDA can run it compiled, not {device.type}")
        devices = {buffer.device.type for call in calls for buffer in call.reads | call.writes}
        if "cpu" in devices or any(call.op.namespace != "aten" for call in calls):
            raise CompileError("part of it does not run on the GPU")
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream(device)
        try:
            with self.undone():
                stream.wait_stream(torch.cuda.current_stream(device))
                with torch.cuda.stream(stream):
                    self.run()  # libraries set themselves up on first use, which cannot be captured
                torch.cuda.current_stream(device).wait_stream(stream)
                # By default, any work on the GPU by a buffer's thread would break the capture.
                capture = torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local")
                with torch.cuda.stream(stream), capture:
                    self.run()
        except RuntimeError as error:
            raise CompileError(f"CUDA cannot capture it ({error})") from error
        return graph.replay


def _without_dead_calls(tape: Tape) -> list[Call]:
    """Return the calls that an output or a lasting tensor depends on.

    Random draws all stay, so that a replay takes the same numbers from the generator.
    """
    needed, kept = {view.buffer for view in tape.outputs}, []
    for call in reversed(tape.calls):
        if call.is_random or any(b in needed or b.storage is not None for b in call.writes):
            kept.append(call)
            needed |= call.reads
    return kept[::-1]


def _independent_draws(calls: list[Call]) -> list[Call]:
    """All random draws if none depends on data, so that they can be made first; or else none."""
    written: set[Buffer] = set()
    for call in calls:
        if call.is_random and not (
            len(call.results) == 1
            and (call.results[0] is not None or _fills_its_buffer(call))
            and not any(buffer in written or buffer.storage is not None for buffer in call.reads)
        ):
            return []
        written |= call.writes
    return [call for call in calls if call.is_random]


def _drawn(call: Call) -> View:
    return call.results[0] or call.arguments["self"]


def _filling(call: Call, place: Tensor) -> Action | None:
    """A method of `place` that makes the same draw. It takes a fraction of the operator's time."""
    name, arguments = call.op.overloadpacket.__name__, call.arguments
    if not place.is_contiguous() or arguments.get("generator") is not None:
        return None
    if _is_standard_normal(call):
        return place.normal_
    if name in ("rand", "rand_like"):
        return place.uniform_
    if name == "randint":
        return functools.partial(place.random_, arguments.get("low", 0), arguments["high"])
    if name == "exponential_":
        return functools.partial(place.exponential_, arguments.get("lambd", 1))
    return None


def _is_bulk_normal(call: Call) -> bool:
    count = torch.Size(_drawn(call).shape).numel()
    return _is_standard_normal(call) and count % NORMALS_AT_A_TIME == 0


def _is_standard_normal(call: Call) -> bool:
    view = _drawn(call)
    is_standard = (call.arguments.get("mean", 0), call.arguments.get("std", 1)) == (0, 1)
    layout = torch.empty_strided(view.shape, view.strides, device="meta")
    is_normal = call.op.overloadpacket.__name__ in ("randn", "randn_like", "normal_")
    return is_normal and is_standard and view.dtype == torch.float32 and layout.is_contiguous()


def _fills_its_buffer(call: Call) -> bool:
    if call.op.overloadpacket.__name__ not in _FILLS:
        return False
    view = call.arguments["self"]
    return bool(torch.Size(view.shape).numel() * view.dtype.itemsize == view.buffer.nbytes)


@functools.cache
def _writing_variant(op: Any) -> tuple[Any, str] | None:
    """The overload that writes its result into a given tensor, and that argument's name."""
    own = [(argument.name, str(argument.type)) for argument in schema(op)]
    for name in op.overloadpacket.overloads():
        variant = getattr(op.overloadpacket, name)
        *inputs, last = schema(variant) or [None]
        if last and last.is_out and [(a.name, str(a.type)) for a in inputs] == own:
            return variant, last.name
    return None
