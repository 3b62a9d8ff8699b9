"""The settings that all algorithms share, and which algorithm takes which env."""

import math
from dataclasses import dataclass
from typing import Annotated, ClassVar, Literal, Self

import torch

from tdrl.errors import TdrlError
from tdrl.objectives import Constraint
from tdrl.spaces import Spaces
from tdrl.training import RunConfig
from tdrl.training.off_policy import Schedule
from tdrl.training.settings import Count, Fraction, Positive, Range, Widths

_KNOWN: dict[str, type["AlgorithmConfig"]] = {}


@dataclass(frozen=True, kw_only=True)
class AlgorithmConfig(RunConfig):
    actions: ClassVar[tuple[str, ...]] = ("continuous",)
    offline: ClassVar[bool] = False

    capacity: Count = 1_000_000
    """Decisions that the buffer holds."""
    discount: Fraction = 0.99
    """Per decision."""
    hidden: Widths = None
    """Hidden layer widths. Unset: two layers, as wide as the env's dimensions call for."""
    normalize: bool = True
    """Standardise observations by running statistics, which are saved with the policy."""
    lr: Positive = 1e-3
    """Adam's learning rate."""
    lr_schedule: Literal["constant", "linear", "cosine"] = "constant"
    """How the learning rate falls to 0 over the run."""
    max_grad_norm: Annotated[float | None, Range(0, open_below=True)] = None
    """Clip the joint norm of the gradients."""

    def __init_subclass__(cls) -> None:
        if "algorithm" in vars(cls):
            _KNOWN[cls.algorithm] = cls

    def with_spaces(self, spaces: Spaces) -> Self:
        has = "discrete" if spaces.action.discrete else "continuous"
        if has not in self.actions:
            able = [name for name, c in _KNOWN.items() if has in c.actions and not c.offline]
            raise TdrlError(
                f"{self.env} has {has} actions, and {self.algorithm} needs {self.actions[0]} ones. "
                f"For {has} actions, use: {', '.join(able)}."
            )
        return self

    @property
    def widths(self) -> tuple[int, ...]:
        if self.hidden is None:
            raise ValueError("`hidden` is unset: use the config of a Run, or call with_spaces.")
        return self.hidden

    def constraint(self) -> Constraint | None:
        return None

    def lr_schedules(self, optimizer: torch.optim.Optimizer) -> list[Schedule]:
        def decay_lr(progress: float) -> None:
            cosine = (1 + math.cos(math.pi * progress)) / 2
            for group in optimizer.param_groups:
                group["lr"] = self.lr * (cosine if self.lr_schedule == "cosine" else 1 - progress)

        return [] if self.lr_schedule == "constant" else [decay_lr]
