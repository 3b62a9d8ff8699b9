from dataclasses import dataclass
from typing import Any, ClassVar

from tdrl.algorithms.families import MaxEntropyConfig
from tdrl.config.settings import NotNegative
from tdrl.modules import PolicySampling
from tdrl.objectives import SACLoss


class DampedSACLoss(SACLoss):
    def __init__(self, actor, critic, damping, **options):
        super().__init__(actor, critic, **options)
        self.damping = damping

    def forward(self, tensordict):
        effort = self.damping * tensordict["action"].square().sum(-1, keepdim=True)
        batch = tensordict.clone(recurse=False)
        batch["next", "reward"] = tensordict["next", "reward"] - effort
        return super().forward(batch).set("effort", effort.mean())


@dataclass(frozen=True, kw_only=True)
class DampedSACConfig(MaxEntropyConfig):
    """SAC that pays for large actions."""

    algorithm: ClassVar[str] = "damped-sac"
    default_env: ClassVar[str] = "Pendulum-v1"
    gentle: ClassVar[dict[str, Any]] = {"damping": 0.5}

    damping: NotNegative = 0.01
    """What the square of an action takes off its reward."""

    def make_agent(self, plan):
        actor = self.actor(plan)
        loss = DampedSACLoss(actor, self.critic(plan), self.damping, **self.entropy_options())
        return self.assemble(plan, actor, loss, PolicySampling())
