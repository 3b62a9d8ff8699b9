"""Randomized Ensembled Double Q-learning."""

from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from tdrl.algorithms.families import SampleEfficientConfig, check_subset
from tdrl.algorithms.off_policy import Agent
from tdrl.algorithms.rules import Task, TaskRules
from tdrl.algorithms.tuning import critic_rules, dynamics_rules, entropy_rules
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

    updates_per_step: Positive = 4.0
    """Critic updates per decision."""
    critics: Count = 5
    """Members of the critic ensemble."""
    subset: Count = 2
    """Critics drawn for each update's target."""
    combine: Literal["min", "mean"] = "min"
    """How the subset's values become one."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_subset(self.subset, self.critics)

    def rules(self, task: Task) -> dict[str, Any]:
        return critic_rules(task) | dynamics_rules(task) | entropy_rules(task)

    def make_agent(self, plan: Blueprint) -> Agent:
        actor, critic = self.actor(plan), self.critic(plan)
        options = self.loss_options()
        loss = REDQLoss(actor, critic, subset=self.subset, combine=self.combine, **options)
        return self.assemble(
            plan, actor, loss, self.exploration(plan), actor_every=self.actor_every
        )
