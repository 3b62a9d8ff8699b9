"""The settings that all algorithms share, and which algorithm takes which env."""

from dataclasses import dataclass, fields, replace
from typing import Annotated, Any, ClassVar, Literal, Self

import torch

from tdrl import builders
from tdrl.algorithms.support import needs_of, require
from tdrl.config.init import with_init
from tdrl.config.run_config import RunConfig
from tdrl.config.settings import Count, Fraction, IfAbsent, OptionalCount, Positive, Range, Widths
from tdrl.errors import TdrlError
from tdrl.modules import Blueprint, Networks
from tdrl.objectives import Constraint
from tdrl.protocols import Schedule
from tdrl.spaces import Spaces


@dataclass(frozen=True, kw_only=True)
class AlgorithmConfig(RunConfig):
    """The settings that every algorithm has.

    A config is data. Its methods only hand its values to the plain functions of `tdrl.builders`,
    and an algorithm of your own may override any of them.
    """

    supports: ClassVar[set[str]] = {"continuous", "images", "encoder", "privileged"}
    offline: ClassVar[bool] = False

    capacity: OptionalCount = None
    """Decisions that the buffer holds. Unset: 1M, 100k with images, or what the episodes need."""
    discount: Fraction = 0.99
    """Per decision."""
    hidden: Widths = None
    """Hidden layer widths. Unset: two layers, as wide as the env's dimensions call for."""
    normalize: bool = True
    """Standardise observations by running statistics, which are saved with the policy."""
    damp_spikes: Annotated[bool, IfAbsent(False)] = False
    """With --normalize, scale down the features that have heavy tails, such as contact forces."""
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

    def with_spaces(self, spaces: Spaces) -> Self:
        require(type(self), needs_of(spaces, self.recurrent is not None))
        return replace(self, capacity=self.capacity or (100_000 if spaces.images else 1_000_000))

    def resolved(self, spaces: Spaces) -> Self:
        """Return the config with every unset value filled in, as a run on these spaces has it."""
        has_env = not self.offline or getattr(self, "buffer", None)  # offline, the data names it
        filled = (with_init(self).with_env() if has_env else self).with_spaces(spaces)
        unset = (field.name for field in fields(self) if getattr(self, field.name) is None)
        return filled if any(getattr(filled, name) is not None for name in unset) else self

    def filled(self, name: str) -> Any:
        """Return a setting whose unset value follows from the env, and so must be filled in."""
        if (value := getattr(self, name)) is None:
            raise _UnsetError(f"`{name}` is unset: use a Run's config, or config.resolved(spaces).")
        return value

    def blueprint(self, spaces: Spaces, own: Networks | None = None) -> Blueprint:
        """Return the plan of the networks for these spaces, around the user's `own`."""
        if own is not None and own.encoder is not None:
            require(type(self), [*needs_of(spaces, self.recurrent is not None), "encoder"])
        memory: dict[str, Any] = {"recurrent": self.recurrent, "memory_size": self.memory_size}
        return Blueprint(spaces, own, separate=not self.share_parameters, **memory)

    @property
    def widths(self) -> tuple[int, ...]:
        """The hidden layers' widths."""
        return tuple(self.filled("hidden"))

    def constraint(self) -> Constraint | None:
        """Build the cost limits, if the algorithm has any."""
        return None

    def lr_schedules(self, optimizer: torch.optim.Optimizer) -> list[Schedule]:
        """Return the schedules of the learning rate."""
        return builders.lr_schedules(optimizer, self.lr, self.lr_schedule)


class _UnsetError(TdrlError, ValueError):
    pass
