"""A small function of tensors, compiled for the way it is first called."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor, UntypedStorage

from tdrl.tracing.precision import Precision, compiling_in
from tdrl.tracing.rehearsal import Rehearsal
from tdrl.tracing.tape import UntraceableError
from tdrl.tracing.toolchain import CompileError
from tdrl.tracing.traces import Traces

Function = Callable[..., Sequence[Tensor]]
_CPU = torch.device("cpu")


class CompiledFunction:
    """Gives what `function` gives for arguments on the CPU, without gradients, but faster.

    Each call checks that all that the function reads is as in its trace, as the learner does.
    The function is called as it is for arguments unlike `examples`, and whenever no compiled
    trace can stand for it.

    Args:
        precision: Of wide products. With None it follows torch's switch, as a learner does.

    Attributes:
        reason: Why the function is being called as it is, if it is.
    """

    def __init__(
        self, function: Function, *examples: Tensor, precision: Precision | None = "float32"
    ) -> None:
        self.reason: str | None = None
        self._function, self._precision = function, precision
        self._arguments = [torch.empty(x.shape, dtype=x.dtype).copy_(x.detach()) for x in examples]
        self._layout = [(x.shape, x.dtype) for x in examples]
        self._places = [x.numpy() for x in self._arguments]
        self._traces: Traces[_Compiled] = Traces()
        self._traces.roots["function"] = function
        self._compiled: _Compiled | None = None
        self.refresh()

    def __call__(self, *arguments: Tensor) -> Sequence[Tensor]:
        self.refresh()
        return self.unchecked(*arguments)

    def refresh(self) -> bool:
        """Follow any change to what the function reads, other than to the content of tensors.

        Returns:
            False if it is known that there was none.
        """
        if self._compiled is not None and self._traces.is_current():
            self._traces.count(1)
            return False
        try:
            self._compiled = self._traces.find(self._compile, _CPU, 1)
            self._compiled.program.locate()
            self.reason = None
        except UntraceableError as error:
            self._compiled, self.reason = None, str(error)
        return True

    def unchecked(self, *arguments: Tensor) -> Sequence[Tensor]:
        """Call the function as of the last `refresh`, which saves the time of the check."""
        if self._compiled is None or [(x.shape, x.dtype) for x in arguments] != self._layout:
            return self._function(*arguments)
        results = self.on_arrays([x.numpy() for x in arguments])
        return [torch.from_numpy(result.copy()) for result in results]

    def on_arrays(self, arguments: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        """Do as `unchecked` for arrays like the examples. The next call overwrites the results."""
        for index, place in enumerate(self._places):
            place[...] = arguments[index]
        if (compiled := self._compiled) is not None:
            generator = torch.get_rng_state() if compiled.may_draw_in_vain else None
            for action in compiled.program.actions:
                action()
            if not compiled.failed:
                return compiled.results
            if generator is not None:
                torch.set_rng_state(generator)
            self._traces.discard("a value that it branches on")
            self._compiled = None
        copies = [x.clone() for x in self._arguments]  # a hook or a layer may keep its input
        return [x.numpy(force=True) for x in self._function(*copies)]

    def _compile(self, rehearsal: Rehearsal) -> "_Compiled":
        try:
            with compiling_in(self._precision):
                return _Compiled(rehearsal, self._function, self._arguments)
        except CompileError as error:
            raise UntraceableError(str(error)) from error


class _Compiled:
    def __init__(self, rehearsal: Rehearsal, function: Function, arguments: list[Tensor]) -> None:
        self.program = rehearsal.program(lambda: function(*arguments), arguments, compiled=True)
        if self.program.can_fail and any(self.program.lasting.values()):
            raise UntraceableError("it changes a tensor, and may have to be called again")
        self.may_draw_in_vain = self.program.can_fail and self.program.is_random
        self.failed = self.program.failed.numpy()
        self.results = [output.numpy() for output in self.program.outputs]

    def rebind(self, moved: Mapping[UntypedStorage, UntypedStorage]) -> None:
        self.program.rebind(moved)  # its outputs stay where they are
