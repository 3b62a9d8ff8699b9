"""Soft Actor-Critic, with and without cost limits."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal

from tdrl.algorithms.constrained import CostLimits
from tdrl.algorithms.families import MaxEntropyConfig
from tdrl.algorithms.off_policy import Agent
from tdrl.config.settings import Count, CountOrZero, Positive
from tdrl.modules import Blueprint, PolicySampling
from tdrl.objectives import ReturnScale, SACLagLoss, SACLoss


@dataclass(frozen=True, kw_only=True)
class SoftConfig(MaxEntropyConfig):
    """The settings that SAC and SAC-Lag share."""

    paper: ClassVar[dict[str, Any]] = MaxEntropyConfig.paper | {"combine": "min"}

    actor_every: Count = 2
    combine: Literal["min", "mean"] = "mean"
    """How the critics' values become one."""

    def fast_entropy(self, dimensions: int) -> float:
        # With less, some seeds settle on a poor gait; with more, small systems balance poorly.
        return min(-0.25 * dimensions, -1.0)


@dataclass(frozen=True, kw_only=True)
class SACConfig(SoftConfig):
    """Soft Actor-Critic, for continuous actions."""

    algorithm: ClassVar[str] = "sac"
    supports: ClassVar[set[str]] = SoftConfig.supports | {"memory", "agents"}

    def make_agent(self, plan: Blueprint) -> Agent:
        actor = self.actor(plan)
        loss = SACLoss(actor, self.critic(plan), combine=self.combine, **self.entropy_options())
        return self.assemble(plan, actor, loss, PolicySampling(), actor_every=self.actor_every)


@dataclass(frozen=True, kw_only=True)
class SACLagConfig(CostLimits, SoftConfig):
    """SAC under limits on an episode's costs, for continuous actions."""

    algorithm: ClassVar[str] = "sac-lag"
    paper: ClassVar[dict[str, Any]] = SoftConfig.paper | CostLimits.paper
    paper["updates_per_step"] = 1.0

    steps: Count = 300_000
    eval_every: CountOrZero = 50_000
    updates_per_step: Positive = 0.25
    cost_critics: Count = 1
    """Members of the cost critic."""

    def multiplier_scale(self) -> ReturnScale | None:
        return ReturnScale(self.discount, len(self.cost_limit)) if self.preset != "paper" else None

    def make_agent(self, plan: Blueprint) -> Agent:
        actor, constraint = self.actor(plan), self.constraint()
        shape = {"members": self.cost_critics, "outputs": plan.spaces.costs}
        costs = plan.critic(self.critic_widths, layer_norm=self.layer_norm, **shape)
        loss = SACLagLoss(
            actor,
            self.critic(plan),
            costs,
            constraint,
            combine=self.combine,
            **self.entropy_options(),
        )
        agent = self.assemble(plan, actor, loss, PolicySampling(), actor_every=self.actor_every)
        return replace(agent, constraint=constraint)
