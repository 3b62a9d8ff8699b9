"""Deep Deterministic Policy Gradient."""

from dataclasses import dataclass
from typing import Any, ClassVar

from tdrl.algorithms.families import DeterministicConfig
from tdrl.algorithms.off_policy import Agent
from tdrl.objectives import DDPGLoss
from tdrl.spaces import Spaces
from tdrl.training.settings import Count


@dataclass(frozen=True, kw_only=True)
class DDPGConfig(DeterministicConfig):
    """Deep Deterministic Policy Gradient, for continuous actions."""

    algorithm: ClassVar[str] = "ddpg"
    paper: ClassVar[dict[str, Any]] = DeterministicConfig.paper | {"actor_every": 1}

    critics: Count = 1
    """Members of the critic ensemble; several are averaged."""

    def build(self, spaces: Spaces) -> Agent:
        actor = self.actor(spaces)
        loss = DDPGLoss(actor, self.critic(spaces), discount=self.discount)
        noise = self.exploration(spaces)
        return self.assemble(spaces, actor, loss, noise, actor_every=self.actor_every)
