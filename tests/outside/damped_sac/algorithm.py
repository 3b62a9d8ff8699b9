from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import nn

from tdrl.algorithms.families import MaxEntropyConfig
from tdrl.config.settings import NotNegative
from tdrl.modules import Networks, PolicySampling
from tdrl.objectives import SACLoss


class SkipNetwork(nn.Module):
    """Its last layer also sees the observation."""

    def __init__(self, inputs, width, outputs):
        super().__init__()
        self.hidden = nn.Sequential(
            nn.Linear(inputs, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()
        )
        self.last = nn.Linear(inputs + width, outputs)

    def forward(self, observation):
        return self.last(torch.cat([observation, self.hidden(observation)], -1))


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

    def blueprint(self, spaces, own=None):
        network = SkipNetwork(spaces.observation_size, self.widths[0], 2 * spaces.action.size)
        return super().blueprint(spaces, Networks(actor=network))

    def make_agent(self, plan):
        actor = self.actor(plan)
        loss = DampedSACLoss(actor, self.critic(plan), self.damping, **self.entropy_options())
        return self.assemble(plan, actor, loss, PolicySampling())
