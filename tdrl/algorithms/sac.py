"""Soft Actor-Critic."""

from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from tdrl.algorithms.base import Agent
from tdrl.algorithms.families import MaxEntropyConfig
from tdrl.modules import PolicySampling
from tdrl.objectives import SACLoss
from tdrl.spaces import Spaces
from tdrl.training.settings import Count


@dataclass(frozen=True, kw_only=True)
class SACConfig(MaxEntropyConfig):
    """Soft Actor-Critic, for continuous actions."""

    algorithm: ClassVar[str] = "sac"
    paper: ClassVar[dict[str, Any]] = MaxEntropyConfig.paper | {"combine": "min"}

    actor_every: Count = 2
    combine: Literal["min", "mean"] = "mean"
    """How the critics' values become one."""

    def fast_entropy(self, dimensions: int) -> float:
        # With less, some seeds settle on a poor gait; with more, small systems balance poorly.
        return min(-0.25 * dimensions, -1.0)

    def build(self, spaces: Spaces) -> Agent:
        actor = self.actor(spaces)
        loss = SACLoss(actor, self.critic(spaces), combine=self.combine, **self.entropy_options())
        return self.assemble(spaces, actor, loss, PolicySampling(), actor_every=self.actor_every)
