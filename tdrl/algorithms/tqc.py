"""Truncated Quantile Critics."""

from dataclasses import dataclass
from typing import Annotated, Any, ClassVar

from tdrl.agents import Agent
from tdrl.algorithms.corrections import CorrectionRules
from tdrl.algorithms.families import MaxEntropyConfig, check_dropped
from tdrl.algorithms.rules import CriticRules, EntropyRules, RepeatRules, TaskRules
from tdrl.config.rules import RuleGroups, Rules
from tdrl.config.settings import AUTO, Count, CountOrZero, Inherited
from tdrl.modules import Blueprint
from tdrl.objectives import TQCLoss
from tdrl.spaces import Spaces

_PAPER_DROPS = {"Hopper": 5, "HalfCheetah": 0}


class _TQCRules(Rules):
    def drop_per_critic(self) -> int:
        return _PAPER_DROPS.get(self.config.robot, 2) if self.config.preset == "paper" else 1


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
    RULES: ClassVar[RuleGroups] = (
        CorrectionRules,
        _TQCRules,
        RepeatRules,
        CriticRules,
        EntropyRules,
    )

    quantiles: Annotated[Count, Inherited.CRITICS] = 25
    """Per critic."""
    drop_per_critic: CountOrZero = AUTO
    """Top quantiles dropped from targets. Auto: 1; for paper 2 (Hopper 5, HalfCheetah 0)."""

    def check(self, spaces: Spaces) -> None:
        super().check(spaces)
        check_dropped(self.drop_per_critic, self.quantiles)

    def make_agent(self, plan: Blueprint) -> Agent:
        actor, critic = self.actor(plan), self.critic(plan, outputs=self.quantiles)
        drop = self.filled("drop_per_critic")
        loss = TQCLoss(actor, critic, drop_per_critic=drop, **self.entropy_options())
        return self.assemble(plan, actor, loss, self.exploration(plan))
