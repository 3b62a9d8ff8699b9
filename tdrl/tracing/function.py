"""A small function of one tensor, compiled for the way it is first called."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor, UntypedStorage

from tdrl.tracing.rehearsal import Rehearsal
from tdrl.tracing.tape import UntraceableError
from tdrl.tracing.toolchain import CompileError
from tdrl.tracing.traces import Traces

Function = Callable[[Tensor], Sequence[Tensor]]


class CompiledFunction:
    """Gives what `function` gives for an argument on the CPU, without gradients, but faster.

    Each call checks that all that the function reads is as in its trace, as the learner does.
    The function is called as it is for an argument unlike `example`, and whenever no compiled
    trace can stand for it.

    Attributes:
        reason: Why the function is being called as it is, if it is.
    """

    def __init__(self, function: Function, example: Tensor) -> None:
        self.reason: str | None = None
        self._function, self._argument = function, example.detach().clone()
        self._layout, self._place = (example.shape, example.dtype), self._argument.numpy()
        self._traces: Traces[_Compiled] = Traces()
        self._traces.roots["function"] = function
        self._compiled: _Compiled | None = None
        self.refresh()

    def __call__(self, argument: Tensor) -> Sequence[Tensor]:
        self.refresh()
        return self.unchecked(argument)

    def refresh(self) -> None:
        """Follow any change to what the function reads, other than to the content of tensors."""
        try:
            self._compiled = self._traces.find(self._compile, self._argument.device, 1)
            self.reason = None
        except UntraceableError as error:
            self._compiled, self.reason = None, str(error)

    def unchecked(self, argument: Tensor) -> Sequence[Tensor]:
        """Call the function as of the last `refresh`, which saves the time of the check."""
        compiled = self._compiled
        if compiled is None or (argument.shape, argument.dtype) != self._layout:
            return self._function(argument)
        self._place[...] = argument.numpy()
        generator = torch.get_rng_state() if compiled.may_draw_in_vain else None
        compiled.program.run()
        if not compiled.failed:
            return [torch.from_numpy(result.copy()) for result in compiled.results]
        if generator is not None:
            torch.set_rng_state(generator)
        self._traces.discard("a value that it branches on")
        self._compiled = None
        return self._function(argument)

    def _compile(self, rehearsal: Rehearsal) -> "_Compiled":
        try:
            return _Compiled(rehearsal, self._function, self._argument)
        except CompileError as error:
            raise UntraceableError(str(error)) from error


class _Compiled:
    def __init__(self, rehearsal: Rehearsal, function: Function, argument: Tensor) -> None:
        self.program = rehearsal.program(lambda: function(argument), [argument], compiled=True)
        if self.program.can_fail and any(self.program.lasting.values()):
            raise UntraceableError("it changes a tensor, and may have to be called again")
        self.may_draw_in_vain = self.program.can_fail and self.program.is_random
        self.failed = self.program.failed.numpy()
        self.results = [output.numpy() for output in self.program.outputs]

    def rebind(self, moved: Mapping[UntypedStorage, UntypedStorage]) -> None:
        self.program.rebind(moved)  # its outputs stay where they are
