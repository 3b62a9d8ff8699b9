"""Running programs many times over, on one row of data after another."""

import ctypes
from array import array
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from tdrl.internals.compiler import copy_each
from tdrl.tracing.program import Program
from tdrl.tracing.tape import as_bytes

Outputs = list[list[Tensor]]
_HEAD_START = 4  # rows
_Copies = dict[UntypedStorage, UntypedStorage]
_Storages = Collection[UntypedStorage]
_Tables = dict[Program, "array[int]"]


class StaleError(Exception):
    """A series was dropped without any effect, since something changed while it was under way."""


class FailedCheckError(StaleError):
    """A series was dropped without any effect, since one of its programs set its `failed` flag."""


class Series:
    """Before each run, a row of each column is copied to its place among `inputs`.

    Args:
        reported: How many of a program's outputs are returned from each run; by default all.

    Attributes:
        in_one_call: Whether a whole series is one native call, which does not hold Python's lock.
        can_overlap: Whether it can run in the background. Between its native parts and torch's
            operations, it then takes that lock for a moment.
    """

    def __init__(
        self, programs: Sequence[Program], inputs: Sequence[Tensor], reported: int | None = None
    ) -> None:
        self._programs, self._inputs, self._reported = programs, inputs, reported
        self.in_one_call = all(program.address for program in programs)
        self.can_overlap = all(program.is_contained for program in programs)
        self._flags = [program.failed for program in programs if program.can_fail]
        # Asking gives the thread torch's count of threads. oneDNN would take one for each core.
        self._thread = ThreadPoolExecutor(1, "tdrl-learner", torch.get_num_threads)
        self._callbacks: dict[Program, Any] = {}
        self._errors: list[Exception] = []
        self._unfinished = False
        self._tables: _Tables = {}
        self._keeping: list[int] = []
        self._find_lasting()

    def rebind(self, moved: Mapping[UntypedStorage, UntypedStorage]) -> None:
        """Use other memory from now on, as `Program.rebind` does."""
        for program in self._programs:
            program.rebind(moved)
        self._find_lasting()

    def start(
        self, order: Sequence[Program], columns: Sequence[Tensor], background: bool = False
    ) -> Callable[..., Outputs]:
        """Return a function that completes the series. No tensor changes until that is called.

        In the `background`, the work is done meanwhile if it can be, on copies of the tensors.
        The function then raises `StaleError` if one of them has changed, or if it is given
        `valid=False`.
        """
        if self._unfinished:
            raise RuntimeError("The updates that were started before have not been completed.")
        if not (background and self.can_overlap):
            return partial(self._run, order, columns)
        copies, before = self._spare("working", self._lasting), self._spare("before", self._lasting)
        self._play(_copying(copies.values(), copies))
        if not self._tables:  # the copies never move, unlike the tensors
            self._tables = {program: _table(program, copies) for program in self._programs}
            with_torch = (program for program in self._programs if not program.address)
            self._callbacks = {p: _callback(p.on_copies(copies), self._errors) for p in with_torch}
            self._keeping = _copying(before.values(), copies.values())
        keeping = self._keeping
        # The thread works on the first rows while the others' random numbers are drawn.
        columns, outputs, parts = [column.contiguous() for column in columns], list[Any](), []
        for rows in range(len(order))[:_HEAD_START], range(len(order))[_HEAD_START:]:
            moves, results, held = self._moves(order, rows, columns, self._tables)
            parts.append(self._thread.submit(self._play, keeping + moves, held))
            outputs, keeping = outputs + results, []
        self._unfinished = True

        def finish(valid: bool = True) -> Outputs:
            parts[0].result()
            valid = valid and not self._native("differ", _copying(before, before.values()))
            parts[1].result()
            self._unfinished = False
            if self._errors or not valid:
                self._errors.clear()
                self._has_failed()
                raise StaleError
            if self._has_failed():
                raise FailedCheckError
            self._play(_copying(self._changed, map(copies.__getitem__, self._changed)))
            return outputs

        return finish

    def _run(self, order: Sequence[Program], columns: Sequence[Tensor]) -> Outputs:
        before = self._spare("undo", self._changed) if self._flags else {}
        self._copy(before.values(), before)
        try:
            if not self.in_one_call:
                return self._one_by_one(order, columns)
            tables = {program: _table(program, {}) for program in set(order)}
            moves, outputs, held = self._moves(order, range(len(order)), columns, tables)
            self._play(moves, held)
            return outputs
        finally:  # after a failed check, an error may be due to a branch that Python would not take
            if self._has_failed():
                self._copy(before, before.values())
                raise FailedCheckError

    def _find_lasting(self) -> None:
        programs, fed = self._programs, {tensor.untyped_storage() for tensor in self._inputs}
        self._lasting = [s for s in {s: 0 for p in programs for s in p.lasting} if s not in fed]
        self._changed = [s for s in self._lasting if any(p.lasting.get(s) for p in programs)]
        self._spares: dict[str, _Copies] = {}
        self._tables = {}

    def _spare(self, purpose: str, storages: list[UntypedStorage]) -> _Copies:
        if purpose not in self._spares:
            self._spares[purpose] = {
                s: UntypedStorage(s.nbytes(), device=s.device) for s in storages
            }
        return self._spares[purpose]

    def _has_failed(self) -> bool:
        """Read the programs' flags, and clear them."""
        raised = [flag.zero_() for flag in self._flags if flag.item()]
        return bool(raised)

    def _moves(
        self, order: Sequence[Program], rows: range, columns: Sequence[Tensor], tables: _Tables
    ) -> tuple[list[int], Outputs, list[object]]:
        """runtime.cpp's moves, the tensors that they fill, and all else that they point at."""
        columns = [column.contiguous() for column in columns]
        pairs = zip(self._inputs, columns, strict=True)
        feeds = [(place.data_ptr(), column.data_ptr(), place.nbytes) for place, column in pairs]
        moves: list[int] = []
        outputs: Outputs = []
        held = [self, columns, tables, outputs, dict(self._spares), self._callbacks]
        normals = 0
        if all(program.draws_in_bulk for program in set(order)):
            size = sum(place.numel() for row in rows for _, place in order[row].draws)
            held.append(drawn := torch.randn(size, dtype=torch.float32, device="cpu"))
            normals = drawn.data_ptr()
        for row in rows:
            program = order[row]
            for address, first, size in feeds:
                moves += 0, address, first + row * size, size
            for draw, place in program.draws:
                if normals:
                    moves += 0, place.data_ptr(), normals, place.nbytes
                    normals += place.nbytes
                    continue
                held.append(drawn := draw())
                moves += 0, place.data_ptr(), drawn.data_ptr(), place.nbytes
            address = (
                program.address or ctypes.cast(self._callbacks[program], ctypes.c_void_p).value
            )
            moves += address, tables[program].buffer_info()[0], 0, 0
            reported = program.outputs[: self._reported]
            outputs.append([torch.empty_like(output) for output in reported])
            for result, output in zip(outputs[-1], reported, strict=True):
                moves += 0, result.data_ptr(), output.data_ptr(), output.nbytes
        return moves, outputs, held

    def _copy(self, targets: _Storages, sources: _Storages) -> None:
        if self._programs[0].runtime is not None:
            self._play(_copying(targets, sources))
        else:
            for to, source in zip(targets, sources, strict=True):
                as_bytes(to).copy_(as_bytes(source))

    def _play(self, moves: list[int], held: object = None) -> None:
        """`held` keeps the memory that the moves point at alive."""
        self._native("play", moves)

    def _native(self, name: str, moves: list[int]) -> int:
        function, packed = getattr(self._programs[0].runtime, name), array("Q", moves)
        address, length = packed.buffer_info()
        return int(function(ctypes.c_void_p(address), ctypes.c_long(length // 4)))

    def _one_by_one(self, order: Sequence[Program], columns: Sequence[Tensor]) -> Outputs:
        outputs, device = [], self._inputs[0].device
        rows = [column.to(device, non_blocking=True).unbind() for column in columns]
        for program, *row in zip(order, *rows, strict=True):
            copy_each(list(self._inputs), row)
            outputs.append([output.clone() for output in program.run()[: self._reported]])
        return outputs


def _callback(run: Callable[[], object], errors: list[Exception]) -> Any:
    """A function that native code can call. An error has the block done again, in plain sight."""

    def call(_: int) -> None:
        try:
            run()
        except Exception as error:
            errors.append(error)

    return ctypes.CFUNCTYPE(None, ctypes.c_void_p)(call)


def _table(program: Program, copies: _Copies) -> "array[int]":
    return array("Q", [copies.get(storage, storage).data_ptr() for storage in program.storages])


def _copying(targets: _Storages, sources: Iterable[UntypedStorage]) -> list[int]:
    moves = [0] * 4 * len(targets)
    moves[1::4] = map(UntypedStorage.data_ptr, targets)
    moves[2::4] = map(UntypedStorage.data_ptr, sources)
    moves[3::4] = map(UntypedStorage.nbytes, targets)
    return moves
