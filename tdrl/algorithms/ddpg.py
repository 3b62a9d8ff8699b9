"""Deep Deterministic Policy Gradient."""

from dataclasses import dataclass
from typing import Any, ClassVar

from tdrl.agents import Agent
from tdrl.algorithms.families import DeterministicConfig
from tdrl.config.settings import Count
from tdrl.modules import Blueprint
from tdrl.objectives import DDPGLoss

DISTRIBUTED: dict[str, Any] = {"steps": 300_000, "workers": 4, "num_envs": 1, "steps_per_batch": 25}
"""The settings with which workers feed DDPG, which is then called D3PG, and D4PG."""


@dataclass(frozen=True, kw_only=True)
class DDPGConfig(DeterministicConfig):
    """Deep Deterministic Policy Gradient, for continuous actions."""

    algorithm: ClassVar[str] = "ddpg"
    paper: ClassVar[dict[str, Any]] = DeterministicConfig.paper | {"actor_every": 1}

    critics: Count = 1
    """Members of the critic ensemble; several are averaged."""

    def make_agent(self, plan: Blueprint) -> Agent:
        actor = self.actor(plan)
        loss = DDPGLoss(actor, self.critic(plan), discount=self.discount)
        return self.assemble(plan, actor, loss, self.exploration(plan))
