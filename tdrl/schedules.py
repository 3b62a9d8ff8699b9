"""Values that change over a run.

A schedule is a function of the run's progress, from 0 to 1, which a loop calls before each batch.
It keeps no state, so a resumed run needs nothing saved. It changes tensors in place, or an
optimiser's learning rate, because a compiled update is specialised on other Python numbers.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from tdrl.errors import TdrlError


@dataclass(frozen=True, eq=False)
class Ramp:
    """A schedule that holds `start`, moves in a straight line to `end`, and then holds that.

    Args:
        target: A tensor to fill with the value, or an optimiser whose learning rate it is.
        between: The progress at which the move begins and ends. The end may lie beyond 1.
    """

    target: Tensor | torch.optim.Optimizer
    start: float
    end: float
    between: tuple[float, float] = (0.0, 1.0)

    def __post_init__(self) -> None:
        if not isinstance(self.target, Tensor | torch.optim.Optimizer):
            raise TdrlError(
                f"A Ramp changes a tensor or an optimiser, not a {type(self.target).__name__}. "
                "Keep the value in a tensor, such as a buffer of the loss."
            )
        if not self.between[0] < self.between[1]:
            raise TdrlError(f"A Ramp must begin before it ends, unlike between={self.between}.")

    def value(self, progress: float) -> float:
        """Return the value at this share of the run."""
        first, last = self.between
        share = min(max((progress - first) / (last - first), 0.0), 1.0)
        return (1 - share) * self.start + share * self.end

    def __call__(self, progress: float) -> None:
        """Set the target to its value at this share of the run."""
        if isinstance(self.target, Tensor):
            self.target.detach().fill_(self.value(progress))
        else:
            for group in self.target.param_groups:
                group["lr"] = self.value(progress)
