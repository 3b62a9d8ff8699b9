"""Running programs many times over, on one row of data after another."""

from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from tdrl.internals.compiler import copy_each
from tdrl.system import cores
from tdrl.tracing.moves import MOVE, Block, Copies, Row, copying
from tdrl.tracing.program import Program
from tdrl.tracing.tape import as_bytes

_HEAD_START = 4  # rows
_Storages = Collection[UntypedStorage]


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
        can_fail: Whether it can raise `FailedCheckError`.
    """

    def __init__(
        self, programs: Sequence[Program], inputs: Sequence[Tensor], reported: int | None = None
    ) -> None:
        self._programs, self._inputs, self._reported = programs, inputs, reported
        self._runtime = programs[0].runtime
        self.in_one_call = all(program.address for program in programs)
        self.can_overlap = all(program.is_contained for program in programs)
        self._flags = [program.failed for program in programs if program.can_fail]
        self.can_fail = bool(self._flags)
        # Asking gives the thread torch's count of threads. oneDNN would take one for each core.
        self._thread = ThreadPoolExecutor(1, "tdrl-learner", torch.get_num_threads)
        self._unfinished = False
        self._find_lasting()

    def rebind(self, moved: Mapping[UntypedStorage, UntypedStorage]) -> None:
        """Use other memory from now on, as `Program.rebind` does."""
        for program in self._programs:
            program.rebind(moved)
        self._find_lasting()

    def start(
        self, order: Sequence[Program], columns: Sequence[Tensor], background: bool = False
    ) -> Callable[..., list[Tensor]]:
        """Return a function that completes the series. No tensor changes until that is called.

        For each reported output, it returns a flat tensor with the entries of all runs.

        In the `background`, the random numbers are drawn now. With a second core, the work is done
        meanwhile, on copies of the tensors. The function raises `StaleError` if it is given
        `valid=False`, or if torch takes part in the programs and a tensor has changed.
        """
        if self._unfinished:
            raise RuntimeError("The updates that were started before have not been completed.")
        if not (background and self.can_overlap):
            return partial(self._run, order, columns)
        self._follow()
        if self.in_one_call and cores() == 1:
            block, take = self._drawn(order, columns), None
        else:
            block, take = self._start_on_copies(order, columns)
        self._unfinished = True

        def finish(valid: bool = True) -> list[Tensor]:
            if take is not None and take(valid):
                return block.outputs
            self._unfinished = False
            if not (valid and self.in_one_call):
                raise StaleError
            return self._run(order, columns, block)

        return finish

    def _start_on_copies(
        self, order: Sequence[Program], columns: Sequence[Tensor]
    ) -> tuple[Block, Callable[[bool], bool]]:
        """The function waits for the thread, and takes its results unless they are stale."""
        working, before = (self._spare(each, self._lasting) for each in ("working", "before"))
        self._play(self._copying("lend", working.values(), working))
        rows = self._rows("on copies", working)
        block = Block([rows[program] for program in order], columns)
        # The thread works on the first rows while the others' random numbers are drawn.
        keeping = self._copying("keep", before.values(), working.values())
        first = self._thread.submit(self._play, keeping + block.prepare(slice(_HEAD_START)), block)
        rest = self._thread.submit(self._play, block.prepare(slice(_HEAD_START, None)), block)

        def take(valid: bool) -> bool:
            first.result()
            self._follow()
            if valid:
                moves = self._copying("compare", before, before.values())
                valid = not self._runtime.differ(moves, len(moves) // MOVE.size)
            rest.result()
            self._unfinished = False
            if not valid or any(row.errors for row in rows.values()):
                for row in rows.values():
                    row.errors.clear()
                self._has_failed()
                block.rewind()
                return False
            if self._has_failed():
                raise FailedCheckError
            self._play(self._copying("take", self._changed, [working[s] for s in self._changed]))
            return True

        return block, take

    def _drawn(self, order: Sequence[Program], columns: Sequence[Tensor]) -> Block:
        rows = self._rows("in place", {})
        block = Block([rows[program] for program in order], columns)
        block.draw(slice(None))
        return block

    def _run(
        self, order: Sequence[Program], columns: Sequence[Tensor], block: Block | None = None
    ) -> list[Tensor]:
        """Work on the tensors themselves, and with the random numbers of any `block`."""
        self._follow()
        before = self._spare("undo", self._changed) if self.can_fail else {}
        self._copy("save", before.values(), before)
        try:
            if not self.in_one_call:
                return self._one_by_one(order, columns)
            block, rows = block or self._drawn(order, columns), self._rows("in place", {})
            self._play(b"".join([rows[program].moves for program in order]), block)
            return block.outputs
        finally:  # after a failed check, an error may be due to a branch that Python would not take
            if self.can_fail and self._has_failed():
                self._copy("restore", before, before.values())
                raise FailedCheckError

    def _find_lasting(self) -> None:
        programs, fed = self._programs, {tensor.untyped_storage() for tensor in self._inputs}
        self._lasting = [s for s in {s: 0 for p in programs for s in p.lasting} if s not in fed]
        self._changed = [s for s in self._lasting if any(p.lasting.get(s) for p in programs)]
        self._spares: dict[str, Copies] = {}
        self._moves: dict[str, Any] = {}
        self._addresses: list[int] = []

    def _follow(self) -> None:
        """Drop the moves if memory has moved, as it does with `share_memory_`."""
        if (addresses := list(map(UntypedStorage.data_ptr, self._lasting))) != self._addresses:
            self._addresses, self._moves = addresses, {}

    def _spare(self, purpose: str, storages: list[UntypedStorage]) -> Copies:
        if purpose not in self._spares:
            self._spares[purpose] = {
                s: UntypedStorage(s.nbytes(), device=s.device) for s in storages
            }
        return self._spares[purpose]

    def _rows(self, purpose: str, copies: Copies) -> dict[Program, Row]:
        if purpose not in self._moves:
            row = partial(Row, inputs=self._inputs, reported=self._reported, copies=copies)
            self._moves[purpose] = {program: row(program) for program in self._programs}
        return self._moves[purpose]

    def _copying(self, purpose: str, targets: _Storages, sources: _Storages) -> bytes:
        if purpose not in self._moves:
            self._moves[purpose] = copying(targets, sources)
        return self._moves[purpose]

    def _has_failed(self) -> bool:
        """Read the programs' flags, and clear them."""
        raised = [flag.zero_() for flag in self._flags if flag.item()]
        return bool(raised)

    def _copy(self, purpose: str, targets: _Storages, sources: _Storages) -> None:
        if self._runtime is None:
            for to, source in zip(targets, sources, strict=True):
                as_bytes(to).copy_(as_bytes(source))
        elif targets:
            self._play(self._copying(purpose, targets, sources))

    def _play(self, moves: bytes, block: Block | None = None) -> None:
        self._runtime.play(moves, len(moves) // MOVE.size, block and block.cursors)

    def _one_by_one(self, order: Sequence[Program], columns: Sequence[Tensor]) -> list[Tensor]:
        outputs, device = [], self._inputs[0].device
        rows = [column.to(device, non_blocking=True).unbind() for column in columns]
        for program, *row in zip(order, *rows, strict=True):
            copy_each(list(self._inputs), row)
            outputs.append([output.flatten().clone() for output in program.run()[: self._reported]])
        return [torch.cat(each) for each in zip(*outputs, strict=True)]
