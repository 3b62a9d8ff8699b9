"""Soft Actor-Critic, with and without cost limits."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal, Self

from tdrl.algorithms.constrained import CostLimits
from tdrl.algorithms.discrete_sac import discrete_settings, make_discrete_agent
from tdrl.algorithms.families import MaxEntropyConfig
from tdrl.algorithms.off_policy import Agent
from tdrl.algorithms.rules import Task, TaskRules
from tdrl.algorithms.scaling import sac_scaling
from tdrl.algorithms.tuning import (
    entropy_rules,
    sac_lag_rules,
    single_critic_rules,
    twin_critic_rules,
)
from tdrl.config.settings import Count, CountOrZero, Positive
from tdrl.modules import Blueprint
from tdrl.objectives import ReturnScale, SACLagLoss, SACLoss
from tdrl.spaces import Spaces


@dataclass(frozen=True, kw_only=True)
class SoftConfig(TaskRules, MaxEntropyConfig):
    """The settings that SAC and SAC-Lag share."""

    paper: ClassVar[dict[str, Any]] = MaxEntropyConfig.paper | TaskRules.paper | {"combine": "min"}
    plain: ClassVar[dict[str, Any]] = {
        "task_rules": False,
        "scale_rewards": False,
        "center_entropy": False,
    }

    actor_every: Count = 2
    combine: Literal["min", "mean"] = "mean"
    """How the critics' values become one."""

    def rules(self, task: Task) -> dict[str, Any]:
        if self.preset == "efficient":
            return twin_critic_rules(task, narrow=False) | entropy_rules(task)
        return twin_critic_rules(task) | single_critic_rules(task) | entropy_rules(task)

    def with_spaces(self, spaces: Spaces) -> Self:
        return super(SoftConfig, replace(self, **sac_scaling(self, spaces))).with_spaces(spaces)

    def fast_entropy(self, dimensions: int) -> float:
        # With less, some seeds settle on a poor gait; with more, small systems balance poorly.
        return min(-0.25 * dimensions, -1.0)


@dataclass(frozen=True, kw_only=True)
class SACConfig(SoftConfig):
    """Soft Actor-Critic, for continuous or discrete actions."""

    algorithm: ClassVar[str] = "sac"
    supports: ClassVar[set[str]] = SoftConfig.supports | {"discrete", "memory", "agents"}
    efficient: ClassVar[dict[str, Any]] = {"updates_per_step": 3.0, "actor_every": 3}

    def with_spaces(self, spaces: Spaces) -> Self:
        if not spaces.action.discrete:
            return super().with_spaces(spaces)
        settings = discrete_settings(self, spaces.action.choices) | sac_scaling(self, spaces)
        config = replace(self, **settings)
        return super(TaskRules, config).with_spaces(spaces)  # the rules are for continuous actions

    def make_agent(self, plan: Blueprint) -> Agent:
        if plan.spaces.action.discrete:
            return make_discrete_agent(self, plan)
        actor = self.actor(plan)
        loss = SACLoss(actor, self.critic(plan), combine=self.combine, **self.loss_options())
        return self.assemble(
            plan, actor, loss, self.exploration(plan), actor_every=self.actor_every
        )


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

    def rules(self, task: Task) -> dict[str, Any]:
        return sac_lag_rules(task)

    def multiplier_scale(self) -> ReturnScale | None:
        return ReturnScale(self.discount, len(self.cost_limit)) if self.preset != "paper" else None

    def make_agent(self, plan: Blueprint) -> Agent:
        actor, constraint = self.actor(plan), self.constraint()
        shape = {"members": self.cost_critics, "outputs": plan.spaces.costs}
        layers = {"layer_norm": self.layer_norm, "residual": self.residual_critics}
        costs = plan.critic(self.critic_widths, **shape, **layers)
        loss = SACLagLoss(
            actor,
            self.critic(plan),
            costs,
            constraint,
            combine=self.combine,
            **self.loss_options(),
        )
        agent = self.assemble(
            plan, actor, loss, self.exploration(plan), actor_every=self.actor_every
        )
        return replace(agent, constraint=constraint)
