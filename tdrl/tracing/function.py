"""A small function of one tensor, compiled for the way it is first called."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from tdrl.tracing.program import Program
from tdrl.tracing.toolchain import CompileError


class CompiledFunction:
    """`function` may read tensors and draw random numbers, and must change nothing.

    It is called as it is for an argument of another shape, or where there is no compiler.
    """

    def __init__(self, function: Callable[[Tensor], Sequence[Tensor]], example: Tensor) -> None:
        self._function, argument = function, example.clone()
        self._layout, self._argument = (example.shape, example.dtype), argument.numpy()
        self._program: Program | None = None
        try:
            with torch.random.fork_rng(devices=[]):
                self._program = Program(lambda: function(argument), example.device, compiled=True)
            self._results = [output.numpy() for output in self._program.outputs]
        except CompileError:
            pass  # the learner says so

    def __call__(self, argument: Tensor) -> Sequence[Tensor]:
        if self._program is None or (argument.shape, argument.dtype) != self._layout:
            return self._function(argument)
        self._argument[...] = argument.numpy()
        self._program.run()
        return [torch.from_numpy(result.copy()) for result in self._results]
