"""Running programs many times over, on one row of data after another."""

import ctypes
from array import array
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor

from tdrl.tracing.program import Program

Outputs = list[list[Tensor]]


class Series:
    """Before each run, a row of each column is copied to its place among `inputs`.

    Fully compiled programs make a whole series in one call, which does not hold Python's lock.
    """

    def __init__(self, programs: Sequence[Program], inputs: Sequence[Tensor]) -> None:
        self._programs, self._inputs = programs, inputs
        self._in_one_call = all(program.address for program in programs)
        fed = {tensor.untyped_storage() for tensor in inputs}
        self._lasting = [s for s in {s: 0 for p in programs for s in p.lasting} if s not in fed]
        self._changed = [s for s in self._lasting if any(p.lasting.get(s) for p in programs)]
        self._copies: dict[torch.UntypedStorage, torch.UntypedStorage] = {}
        self._thread = ThreadPoolExecutor(1, "tdrl-learner")
        self._unfinished = False

    def start(
        self, order: Sequence[Program], columns: Sequence[Tensor], background: bool = False
    ) -> Callable[[], Outputs]:
        """Returns a function that completes the series. No tensor changes until that is called.

        In the `background`, the work is done meanwhile if it can be, on copies of the tensors.
        """
        if not self._in_one_call:
            return partial(self._one_by_one, order, columns)
        if self._unfinished:
            raise RuntimeError("The updates that were started before have not been completed.")
        if background and not self._copies:
            self._copies = {s: torch.UntypedStorage(s.nbytes()) for s in self._lasting}
        copies = self._copies if background else {}
        moves, outputs, held = self._moves(order, columns, copies)
        self._play(_copying([(copy, storage) for storage, copy in copies.items()]))
        running = self._thread.submit(self._play, moves, held) if background else None
        self._unfinished = background

        def finish() -> Outputs:
            if running is None:
                self._play(moves, held)
            else:
                running.result()
                self._play(_copying([(storage, copies[storage]) for storage in self._changed]))
                self._unfinished = False
            return outputs

        return finish

    def _moves(
        self,
        order: Sequence[Program],
        columns: Sequence[Tensor],
        copies: dict[torch.UntypedStorage, torch.UntypedStorage],
    ) -> tuple[list[int], Outputs, list[object]]:
        """runtime.cpp's moves, the tensors that they fill, and all else that they point at."""
        columns = [column.contiguous() for column in columns]
        pairs = zip(self._inputs, columns, strict=True)
        feeds = [(place.data_ptr(), column.data_ptr(), place.nbytes) for place, column in pairs]
        tables = {
            program: array("Q", [copies.get(s, s).data_ptr() for s in program.storages])
            for program in set(order)
        }
        moves: list[int] = []
        outputs: Outputs = []
        held = [self, columns, tables, outputs]
        for row, program in enumerate(order):
            for address, first, size in feeds:
                moves += 0, address, first + row * size, size
            for draw, place in program.draws:
                held.append(drawn := draw())
                moves += 0, place.data_ptr(), drawn.data_ptr(), place.nbytes
            moves += program.address, tables[program].buffer_info()[0], 0, 0
            outputs.append([torch.empty_like(output) for output in program.outputs])
            for result, output in zip(outputs[-1], program.outputs, strict=True):
                moves += 0, result.data_ptr(), output.data_ptr(), output.nbytes
        return moves, outputs, held

    def _play(self, moves: list[int], held: object = None) -> None:
        runtime, packed = self._programs[0].runtime, array("Q", moves)
        if moves and runtime is not None:
            with _without_subnormals():
                runtime.play(
                    ctypes.c_void_p(packed.buffer_info()[0]), ctypes.c_long(len(moves) // 4)
                )

    def _one_by_one(self, order: Sequence[Program], columns: Sequence[Tensor]) -> Outputs:
        outputs, device = [], self._inputs[0].device
        rows = [column.to(device, non_blocking=True).unbind() for column in columns]
        with _without_subnormals():
            for program, *row in zip(order, *rows, strict=True):
                torch._foreach_copy_(list(self._inputs), row)
                outputs.append([output.clone() for output in program.run()])
        return outputs


def _copying(pairs: list[tuple[torch.UntypedStorage, torch.UntypedStorage]]) -> list[int]:
    return [n for to, source in pairs for n in (0, to.data_ptr(), source.data_ptr(), to.nbytes())]


@contextmanager
def _without_subnormals() -> Iterator[None]:
    """Adam's moments decay into subnormal numbers at dead units, and those are very slow."""
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(False)
