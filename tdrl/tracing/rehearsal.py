"""Recording a function without its effects, and finding out whether a trace can stand for it."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tdrl.tracing.memory import Scratch
from tdrl.tracing.precision import round_products, unrounded, uses_bfloat16
from tdrl.tracing.program import Program
from tdrl.tracing.reading import Reads
from tdrl.tracing.rewrites import REWRITES
from tdrl.tracing.snapshot import Snapshot, generator_state
from tdrl.tracing.tape import Buffer, Recorder, Step, Tape, UntraceableError, as_bytes, undone
from tdrl.tracing.toolchain import CompileError
from tdrl.tracing.watching import watching


class Rehearsal:
    """Makes programs of functions that read `roots`, and leaves everything as it finds it.

    The one exception is a cache that a function fills on first use, if that changes no result.
    The programs share their temporaries, so no two may run at the same time.

    Attributes:
        snapshot: The state in which the latest function was recorded.
    """

    def __init__(self, roots: dict[str, Any], reads: Reads, device: torch.device) -> None:
        self.roots, self.reads, self.device = roots, reads, device
        self.snapshot: Snapshot
        self._scratch = Scratch()

    def program(
        self, step: Step, inputs: Sequence[Tensor], compiled: bool, speculates: bool = True
    ) -> Program:
        """Return a program that does what `step` does, while the roots stay as they are.

        Args:
            inputs: The tensors that are filled anew before each run.
            speculates: Whether it may assume that `all` or `any` of the data comes out the same
                in every run, and fail if it does not.

        Raises:
            UntraceableError: If no trace can stand for `step`.
            CompileError: If one can, but not a compiled one.
        """
        refusal = CompileError if compiled else UntraceableError
        try:
            with self._scratch.given_back():
                tape = self._settled(step, compiled)
            self._check_use(tape, inputs, speculates)
            if compiled and self.device.type == "cpu" and uses_bfloat16():
                numbers = {x.untyped_storage() for x in inputs if x.dtype != torch.bool}
                round_products(tape.calls, numbers)
            program = Program(tape, self.device, compiled, self._scratch)
            with program.undone(), unrounded(program.runtime):
                agrees = all(map(_is_near, program.run(), tape.values)) and not program.failed
        except (UntraceableError, CompileError):
            raise
        except Exception as error:
            cause = f"{type(error).__name__}: {next(iter(str(error).splitlines()), '')[:200]}"
            raise refusal(f"it cannot be traced ({cause})") from error
        if not agrees:
            raise refusal("its trace gave another result")
        return program

    def _settled(self, step: Step, compiled: bool) -> Tape:
        """The tape of a run that leaves Python's state as it is."""
        first = self.snapshot = Snapshot(self.roots, self.reads)
        try:
            tape = self._run(step, first, compiled)
            if first.holds() and not first.has_moved():
                return tape
            second = self.snapshot = Snapshot(self.roots, self.reads)
            try:
                again = self._run(step, second, compiled)
                if not second.holds() or second.has_moved():
                    third = Snapshot(self.roots, self.reads)
                    if path := third.difference(second) or third.moved(second):
                        raise UntraceableError(f"it changes {path}")
                born = set(second.storages) - set(first.storages)
                if not _same_effects(tape, again) or born & again.effects.keys():
                    raise UntraceableError("it sets something up on first use")
            except BaseException:
                second.restore()
                raise
            return again
        except BaseException:
            first.restore()
            raise

    def _run(self, step: Step, snapshot: Snapshot, compiled: bool) -> Tape:
        def take_in() -> None:
            snapshot.extend()
            if snapshot.obstacle is not None:
                raise UntraceableError(snapshot.obstacle)

        take_in()
        recorder = Recorder(REWRITES if compiled and self.device.type == "cpu" else {}, self.device)
        snapshot.generators.append((np.random, generator_state(np.random)))
        try:
            with (
                undone([torch.empty(0, device=self.device)]),
                watching(recorder, self.reads, take_in),
            ):
                tape = recorder.record(step)
        finally:
            recorder.undo()
            used = [(g, s) for g, s in snapshot.generators if str(generator_state(g)) != str(s)]
            for generator, state in used:
                generator_state(generator, state)
        if used:
            raise UntraceableError("it draws NumPy's random numbers")
        return tape

    def _check_use(self, tape: Tape, inputs: Sequence[Tensor], speculates: bool) -> None:
        """Refuse a function that keeps or changes its inputs, or shows Python values that vary."""
        fed = {tensor.untyped_storage() for tensor in inputs}
        if fed & {*self.snapshot.storages, *tape.effects}:
            raise UntraceableError("it keeps its input, or changes it in place")
        sources = fed | tape.effects.keys()
        varying: set[Buffer] = set()
        for index, call in enumerate(tape.calls):
            for view in tape.seen.get(index, ()):
                varies = view.buffer in varying or view.buffer.storage in sources
                if varies and not (speculates and view.buffer in tape.verdicts):
                    raise UntraceableError("Python branches on its data, or reads it with item")
            if call.is_random or any(b in varying or b.storage in sources for b in call.reads):
                varying |= call.writes


def _same_effects(first: Tape, second: Tape) -> bool:
    def contents(tape: Tape) -> list[Tensor]:
        outputs = [value.flatten().view(torch.uint8) for value in tape.values]
        return outputs + [tape.effects.get(s, as_bytes(s)) for s in first.effects | second.effects]

    ours, theirs = contents(first), contents(second)
    return len(ours) == len(theirs) and all(map(torch.equal, ours, theirs))


def _is_near(result: Tensor, expected: Tensor) -> bool:
    """Loose, since rounding can flip a ReLU. NaN passes, to be reported as a divergence."""
    if not expected.is_floating_point():
        return True
    return not (result - expected).norm() > 0.05 * expected.norm() + 1e-2
