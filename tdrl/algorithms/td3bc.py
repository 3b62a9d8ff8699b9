"""TD3 with behaviour cloning."""

from dataclasses import dataclass
from typing import ClassVar

from tdrl.agents import Agent
from tdrl.algorithms.families import OfflineConfig, SmoothedTargets
from tdrl.config.settings import NotNegative
from tdrl.modules import Blueprint, DeterministicActor, GaussianNoise
from tdrl.objectives import TD3BCLoss


@dataclass(frozen=True, kw_only=True)
class TD3BCConfig(SmoothedTargets, OfflineConfig):
    """TD3+BC: offline RL from --buffer, for continuous actions. Steps count updates."""

    algorithm: ClassVar[str] = "td3bc"

    bc_alpha: NotNegative = 2.5
    """The weight of the value against behaviour cloning; 0 only clones."""

    def make_agent(self, plan: Blueprint) -> Agent:
        actor = plan.actor(DeterministicActor, self.widths)
        loss = TD3BCLoss(actor, self.critic(plan), bc_alpha=self.bc_alpha, **self.smoothing())
        return self.assemble(plan, actor, loss, GaussianNoise(0))
