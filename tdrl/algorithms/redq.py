"""Randomized Ensembled Double Q-learning."""

from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from tdrl.agents import Agent
from tdrl.algorithms.corrections import CorrectionRules
from tdrl.algorithms.families import SampleEfficientConfig, check_subset
from tdrl.algorithms.rules import CriticRules, EntropyRules, RepeatRules, TaskRules, TwinCriticRules
from tdrl.config.rules import RuleGroups
from tdrl.config.settings import Count, Positive
from tdrl.modules import Blueprint
from tdrl.objectives import REDQLoss


@dataclass(frozen=True, kw_only=True)
class REDQConfig(TaskRules, SampleEfficientConfig):
    """REDQ: many updates per step on a critic ensemble, for continuous actions and costly steps."""

    algorithm: ClassVar[str] = "redq"
    paper: ClassVar[dict[str, Any]] = SampleEfficientConfig.paper | {
        **TaskRules.paper,
        "critics": 10,
        "actor_every": 20,
    }
    RULES: ClassVar[RuleGroups] = (
        CorrectionRules,
        RepeatRules,
        CriticRules,
        TwinCriticRules,
        EntropyRules,
    )

    updates_per_step: Positive = 4.0
    """Critic updates per decision."""
    critics: Count = 5
    """Members of the critic ensemble."""
    subset: Count = 2
    """Critics drawn for each update's target."""
    combine: Literal["min", "mean"] = "min"
    """How the subset's values become one."""

    def make_agent(self, plan: Blueprint) -> Agent:
        check_subset(self.subset, len(plan.own.critics) or self.critics)
        actor, critic = self.actor(plan), self.critic(plan)
        options = self.entropy_options()
        loss = REDQLoss(actor, critic, subset=self.subset, combine=self.combine, **options)
        return self.assemble(plan, actor, loss, self.exploration(plan))
