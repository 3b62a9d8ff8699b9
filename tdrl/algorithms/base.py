"""The settings that all algorithms share, and which algorithm takes which env."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, ClassVar, Literal, Self

import torch
from torch import nn

from tdrl import builders
from tdrl.agents import Agent, Rewards, StepReward
from tdrl.algorithms.inheritance import read_task
from tdrl.algorithms.support import needs_of, require
from tdrl.buffers import Smoothness
from tdrl.config.resolving import resolve
from tdrl.config.rules import RuleGroups, Rules
from tdrl.config.run_config import OF_CONTROLLER, RunConfig
from tdrl.config.settings import (
    AUTO,
    Count,
    Fraction,
    IfAbsent,
    Inherited,
    MayChange,
    Needs,
    NotNegative,
    Positive,
    Range,
    Search,
    Widths,
    needs,
    settings_of,
)
from tdrl.errors import TdrlError
from tdrl.modules import Blueprint, Networks
from tdrl.objectives import Caution, Constraint
from tdrl.protocols import Schedule
from tdrl.spaces import Spaces

OF_AGENTS = Needs("several agents", lambda _, spaces: spaces.agents)
_USUAL_CAUTION = 2.0
_OF_GRIDS = Needs("a small grid, and one agent", lambda _, spaces: spaces.grids)


class _GridRules(Rules):
    def convolve_grids(self) -> Any:
        is_able = "images" in self.config.supports
        return True if is_able and any(grid.is_coded for grid in self.spaces.grids) else AUTO

    def normalize(self) -> Any:
        # A cell means the same wherever it is, which statistics for each cell would undo.
        is_all_grids = self.config.convolve_grids and self.spaces.grids == self.spaces.vectors[0]
        return False if is_all_grids and all(grid.is_coded for grid in self.spaces.grids) else AUTO


@dataclass(frozen=True, kw_only=True)
class AlgorithmConfig(RunConfig):
    """The settings that every algorithm has.

    A config is data. Its methods only hand its values to the plain functions of `tdrl.builders`,
    and an algorithm of your own may override any of them.
    """

    supports: ClassVar[set[str]] = {"continuous", "images", "encoder", "privileged"}
    RULES: ClassVar[RuleGroups] = (_GridRules,)

    capacity: Count = AUTO
    """Decisions that the buffer holds. Auto: 1M, 100k with images, or what the episodes need."""
    discount: Annotated[Fraction, Search((0.9, 0.95, 0.98, 0.995))] = 0.99
    """Per decision."""
    hidden: Annotated[Widths, Inherited.POLICY, Search(times=(0.5, 2))] = AUTO
    """Hidden layer widths. Auto: two layers, as wide as the env's dimensions call for."""
    normalize: Annotated[bool, Inherited.POLICY] = True
    """Standardise observations by running statistics, which are saved with the policy."""
    damp_spikes: Annotated[bool, IfAbsent(False), Inherited.POLICY, needs("normalize")] = False
    """With --normalize, scale down the features that have heavy tails, such as contact forces."""
    convolve_grids: Annotated[bool, IfAbsent(False), Inherited.POLICY, _OF_GRIDS] = False
    """Pass 3-D arrays of 5 to 16 cells a side through a convolution. Auto: if they hold codes."""
    lr: Annotated[Positive, Search(times=(0.3, 3))] = 1e-3
    """Adam's learning rate."""
    lr_schedule: Literal["constant", "linear", "cosine"] = "constant"
    """How the learning rate falls to 0 over the run."""
    max_grad_norm: Annotated[float | None, Range(0, open_below=True)] = None
    """Clip the joint norm of the gradients."""
    precision: Annotated[
        Literal["float32", "bfloat16"], IfAbsent("float32"), MayChange.ON_RESUME
    ] = "float32"
    """Of wide products in updates. Tuned off-policy runs take bfloat16 if the CPU has it."""
    recurrent: Annotated[Literal["gru", "lstm"] | None, Inherited.POLICY] = None
    """Give the policy a memory."""
    memory_size: Annotated[Count, Inherited.POLICY, needs("recurrent")] = 64
    """Its width."""
    sequence_length: Annotated[Count, needs("recurrent")] = 8
    """With --recurrent, the consecutive steps that gradients flow through."""
    smoothness: Annotated[NotNegative, IfAbsent(0.0), Inherited.POLICY] = 0.0
    """The weight of a penalty on changes of the action, outside logged returns. Try 5."""
    caution: Annotated[NotNegative, OF_CONTROLLER, Search(times=(0.25, 4))] = _USUAL_CAUTION
    """With --controller, how firmly the correction is held near 0 while the data is noisy."""
    share_parameters: Annotated[bool, Inherited.POLICY, OF_AGENTS] = True
    """Several agents use the same networks, which are told each one's number."""

    def check(self, spaces: Spaces) -> None:
        require(type(self), needs_of(spaces, self.recurrent is not None))
        if self.convolve_grids is True and "images" not in self.supports:
            raise TdrlError(f"{self.algorithm} takes no convolutions: give --no-convolve-grids.")

    def resolved(self, spaces: Spaces) -> Self:
        """Return the config with every auto setting decided, as a run on these spaces has it."""
        if all(getattr(self, name) is not AUTO for name in settings_of(type(self))):
            return self
        config, task = read_task(self)
        config = resolve(config, replace(task, spaces=spaces))
        config.check(spaces)
        return config

    def filled(self, name: str) -> Any:
        """Return a setting, and refuse one that is still `AUTO`."""
        if (value := getattr(self, name)) is AUTO:
            raise TdrlError(f"`{name}` is auto: use a Run's config, or config.resolved(spaces).")
        return value

    def build(self, spaces: Spaces, own: Networks | None = None) -> Agent:
        """Build the agent as a run on these spaces does, around the user's `own` networks."""
        config = self.resolved(spaces)
        return config.make_agent(config.blueprint(spaces, own))

    def make_agent(self, plan: Blueprint) -> Agent:
        """Build the networks by `plan`, the loss and the learner."""
        raise NotImplementedError

    def blueprint(self, spaces: Spaces, own: Networks | None = None) -> Blueprint:
        """Return the plan of the networks for these spaces, around the user's `own`."""
        if own is not None and own.encoder is not None:
            require(type(self), [*needs_of(spaces, self.recurrent is not None), "encoder"])
        encoding: dict[str, Any] = {"recurrent": self.recurrent, "memory_size": self.memory_size}
        # The user's own networks were made for the flat vector.
        encoding["convolve_grids"] = self.convolve_grids is True and own in (None, Networks())
        return Blueprint(spaces, own, separate=not self.share_parameters, **encoding)

    @property
    def widths(self) -> tuple[int, ...]:
        """The hidden layers' widths."""
        return tuple(self.filled("hidden"))

    def constraint(self) -> Constraint | None:
        """Build the cost limits, if the algorithm has any."""
        return None

    def make_optimizer(
        self, parameters: list[nn.Parameter]
    ) -> torch.optim.Optimizer | Sequence[torch.optim.Optimizer]:
        """Build the optimiser of the loss's and the encoder's parameters, or several."""
        return torch.optim.Adam(parameters, lr=self.lr)

    def make_reward(self, spaces: Spaces) -> StepReward | None:
        """Build the rewards to learn from in place of the env's, if the algorithm has its own."""
        return None

    def complete(self, agent: Agent, spaces: Spaces) -> Agent:
        """Return an agent with these settings for whatever it leaves open."""
        rewards = agent.rewards or Rewards()
        own = self.make_reward(spaces) if rewards.own is None else rewards.own
        if self.smoothness and rewards.smoothness is None:
            rewards = replace(rewards, smoothness=Smoothness(spaces, self.smoothness))
        if spaces.corrected and self.caution:
            self._add_caution(agent.loss)
        return replace(agent, rewards=replace(rewards, own=own))

    def _add_caution(self, loss: Any) -> None:
        if hasattr(loss, "caution"):
            # A policy that comes without its checkpoint counts as having had a usual run.
            earlier = 0 if self.init is None else 100_000 / self.action_repeat
            loss.caution = loss.caution or Caution(self.caution, earlier).to(self.device)
        elif self.caution != _USUAL_CAUTION:
            raise TdrlError(f"--caution has no effect on a {type(loss).__name__}. Leave it out.")

    def schedules(self, optimizer: torch.optim.Optimizer, replay: Any = None) -> list[Schedule]:
        """Return the schedules of the optimiser and the replay."""
        return builders.lr_schedules(optimizer, optimizer.param_groups[0]["lr"], self.lr_schedule)

    def agent_schedules(self, agent: Agent) -> list[Schedule]:
        """Return the schedules of the agent's other parts."""
        return []
