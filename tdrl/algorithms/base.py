"""The settings that all algorithms share, and which algorithm takes which env."""

import math
from dataclasses import dataclass, replace
from typing import Annotated, Any, ClassVar, Literal, Self

import torch

from tdrl.algorithms.support import KNOWN, needs_of, require
from tdrl.config.run_config import RunConfig
from tdrl.config.settings import Count, Fraction, OptionalCount, Positive, Range, Widths
from tdrl.loops.off_policy import Schedule
from tdrl.modules import Blueprint, Networks
from tdrl.objectives import Constraint
from tdrl.spaces import Spaces


@dataclass(frozen=True, kw_only=True)
class AlgorithmConfig(RunConfig):
    supports: ClassVar[set[str]] = {"continuous", "images", "encoder"}
    offline: ClassVar[bool] = False

    capacity: OptionalCount = None
    """Decisions that the buffer holds. Unset: 1,000,000, or 100,000 with images."""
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
    recurrent: Literal["gru", "lstm"] | None = None
    """Give the policy a memory."""
    memory_size: Count = 64
    """Its width."""
    sequence_length: Count = 8
    """With --recurrent, the consecutive steps that gradients flow through."""
    share_parameters: bool = True
    """Several agents use the same networks, which are told each one's number."""

    def __init_subclass__(cls) -> None:
        if "algorithm" in vars(cls):
            KNOWN[cls.algorithm] = cls

    def with_spaces(self, spaces: Spaces) -> Self:
        require(type(self), needs_of(spaces, self.recurrent is not None))
        return replace(self, capacity=self.capacity or (100_000 if spaces.images else 1_000_000))

    def blueprint(self, spaces: Spaces, own: Networks | None = None) -> Blueprint:
        if own is not None and own.encoder is not None:
            require(type(self), [*needs_of(spaces, self.recurrent is not None), "encoder"])
        memory: dict[str, Any] = {"recurrent": self.recurrent, "memory_size": self.memory_size}
        return Blueprint(spaces, own, separate=not self.share_parameters, **memory)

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
