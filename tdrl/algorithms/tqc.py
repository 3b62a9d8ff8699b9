"""Truncated Quantile Critics."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

from tdrl.algorithms.families import MaxEntropyConfig, check_dropped
from tdrl.algorithms.off_policy import Agent
from tdrl.algorithms.rules import Task, TaskRules
from tdrl.algorithms.tuning import critic_rules, entropy_rules
from tdrl.config.settings import Count, OptionalCountOrZero
from tdrl.modules import Blueprint
from tdrl.objectives import TQCLoss
from tdrl.spaces import Spaces

_PAPER_DROPS = {"Hopper": 5, "HalfCheetah": 0}


@dataclass(frozen=True, kw_only=True)
class TQCConfig(TaskRules, MaxEntropyConfig):
    """Truncated Quantile Critics, for continuous actions."""

    algorithm: ClassVar[str] = "tqc"
    paper: ClassVar[dict[str, Any]] = MaxEntropyConfig.paper | {
        **TaskRules.paper,
        "critics": 5,
        "critic_hidden": (512, 512, 512),
        "quantiles": 25,
    }

    quantiles: Count = 25
    """Per critic."""
    drop_per_critic: OptionalCountOrZero = None
    """Top quantiles dropped from targets. Unset: 1; for paper 2 (Hopper 5, HalfCheetah 0)."""

    def rules(self, task: Task) -> dict[str, Any]:
        return critic_rules(task) | entropy_rules(task)

    def with_spaces(self, spaces: Spaces) -> Self:
        drop = self.drop_per_critic
        if drop is None:
            drop = _PAPER_DROPS.get(self.robot, 2) if self.preset == "paper" else 1
        check_dropped(drop, self.quantiles)
        return replace(super().with_spaces(spaces), drop_per_critic=drop)

    def make_agent(self, plan: Blueprint) -> Agent:
        actor, critic = self.actor(plan), self.critic(plan, outputs=self.quantiles)
        drop = self.filled("drop_per_critic")
        loss = TQCLoss(actor, critic, drop_per_critic=drop, **self.loss_options())
        return self.assemble(
            plan, actor, loss, self.exploration(plan), actor_every=self.actor_every
        )
