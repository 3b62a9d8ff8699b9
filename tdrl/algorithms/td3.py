"""Twin Delayed DDPG."""

from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from tdrl.agents import Agent
from tdrl.algorithms.corrections import CorrectionRules
from tdrl.algorithms.families import DeterministicConfig, SmoothedTargets
from tdrl.algorithms.rules import (
    CorrelatedNoiseRules,
    CriticRules,
    RepeatRules,
    TaskRules,
    TwinCriticRules,
)
from tdrl.config.rules import RuleGroups
from tdrl.modules import Blueprint
from tdrl.objectives import TD3Loss


@dataclass(frozen=True, kw_only=True)
class TD3Config(TaskRules, SmoothedTargets, DeterministicConfig):
    """Twin Delayed DDPG, for continuous actions."""

    algorithm: ClassVar[str] = "td3"
    paper: ClassVar[dict[str, Any]] = DeterministicConfig.paper | {
        **TaskRules.paper,
        "combine": "min",
        "steps_per_batch": 10,
    }
    RULES: ClassVar[RuleGroups] = (
        CorrectionRules,
        TwinCriticRules,
        RepeatRules,
        CriticRules,
        CorrelatedNoiseRules,
    )

    combine: Literal["min", "mean"] = "mean"
    """How the critics' values become one target."""

    def make_agent(self, plan: Blueprint) -> Agent:
        actor = self.actor(plan)
        loss = TD3Loss(actor, self.critic(plan), combine=self.combine, **self.smoothing())
        return self.assemble(plan, actor, loss, self.exploration(plan))
