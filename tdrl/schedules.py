"""Values that change over a run.

A schedule is a function of the run's progress, from 0 to 1, which a loop calls before each batch.
It keeps no state, so a resumed run needs nothing saved. It changes tensors in place, or an
optimiser's learning rate, because a compiled update is specialised on other Python numbers.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from tdrl.errors import TdrlError


class Ramp:
    """A schedule that holds `start`, moves in a straight line to `end`, and then holds that.

    Args:
        target: A tensor to fill with the value, or an optimiser whose learning rate it is.
        between: The progress at which the move begins and ends. The end may lie beyond 1.
    """

    def __init__(
        self, target: Any, start: float, end: float, between: tuple[float, float] = (0.0, 1.0)
    ) -> None:
        if not (isinstance(target, Tensor) or hasattr(target, "param_groups")):
            raise TdrlError(
                f"A Ramp changes a tensor or an optimiser, not a {type(target).__name__}. "
                "Keep the value in a tensor, such as a buffer of the loss."
            )
        if not between[0] < between[1]:
            raise TdrlError(f"A Ramp must begin before it ends, unlike between={between}.")
        self.target, self.start, self.end, self.between = target, start, end, between
        self._set_lr = None if isinstance(target, Tensor) else lr_setter(target)

    def value(self, progress: float) -> float:
        """Return the value at this share of the run."""
        first, last = self.between
        share = min(max((progress - first) / (last - first), 0.0), 1.0)
        return (1 - share) * self.start + share * self.end

    def __call__(self, progress: float) -> None:
        """Set the target to its value at this share of the run."""
        if self._set_lr is None:
            self.target.detach().fill_(self.value(progress))
        else:
            self._set_lr(self.value(progress))


def lr_setter(optimizer: Any) -> Callable[[float], None]:
    """Return what sets the learning rate of an optimiser's first group, and the others in step."""
    rates = [group["lr"] for group in optimizer.param_groups]
    ratios = [rate / rates[0] if rates[0] else 1.0 for rate in rates]

    def set_lr(lr: float) -> None:
        for group, ratio in zip(optimizer.param_groups, ratios, strict=False):
            group["lr"] = lr * ratio

    return set_lr
