"""An algorithm of your own: CrossQ (Bhatt et al. 2024), from tdrl's public parts.

It is a loss and a config. That gives it flags, presets, seeds, workers, exact resume and export.

python recipes/custom_algorithm.py --env Pendulum-v1 --steps 10000
tdrl train recipes/custom_algorithm.py:CrossQConfig --env walker-walk --seeds 3
"""

import math
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, ClassVar

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn
from torch.func import functional_call
from torchrl.objectives import LossModule

from tdrl import Agent, train
from tdrl.algorithms import OffPolicyConfig
from tdrl.cli import launch
from tdrl.modules import Blueprint, GaussianActor, PolicySampling


class CrossQLoss(LossModule):
    """SAC's loss with no target networks. Its critics normalise both steps as one batch."""

    def __init__(
        self, actor: GaussianActor, critics: list[nn.Module], discount: float, temperature: float
    ) -> None:
        super().__init__()
        self.actor, self.critics, self.discount = actor, nn.ModuleList(critics), discount
        self.log_alpha = nn.Parameter(torch.tensor(math.log(temperature)))

    def forward(self, batch: TensorDictBase) -> TensorDictBase:
        observation, after = batch["observation"], batch["next"]
        alpha = self.log_alpha.detach().exp()
        with torch.no_grad():
            next_action, next_log_prob = self.actor(after["observation"])
        now = torch.cat([observation, self.actor.bounds.to_unit(batch["action"])], -1)
        both = torch.cat([now, torch.cat([after["observation"], next_action], -1)])
        value, next_value = torch.cat([critic(both) for critic in self.critics], -1).chunk(2)

        # Only termination stops the bootstrap: a time limit is not part of the task.
        discount = self.discount ** batch.get("steps_to_next_obs", 1) * ~after["terminated"]
        soft_value = next_value.detach().amin(-1, keepdim=True) - alpha * next_log_prob[:, None]
        error = value - (after["reward"] + discount * soft_value)
        batch["td_error"] = error.detach().abs().mean(-1)

        action, log_prob = self.actor(observation.detach())
        entropy = -log_prob.detach().mean()
        return TensorDict(
            loss_qvalue=(error.square().sum(-1) * batch.get("priority_weight", 1.0)).mean(),
            loss_actor=(alpha * log_prob - self.frozen_value(observation.detach(), action)).mean(),
            loss_alpha=self.log_alpha * (entropy + action.shape[-1]),
            entropy=entropy,
        )

    def frozen_value(self, observation: Tensor, action: Tensor) -> Tensor:
        """Return the lower critic's value, [batch], by its running statistics and untrained."""
        x, values = torch.cat([observation, action], -1), []
        for critic in self.critics:
            weights = {name: weight.detach() for name, weight in critic.named_parameters()}
            values.append(functional_call(critic.eval(), weights, x))
            critic.train()
        return torch.cat(values, -1).amin(-1)


def make_critic(inputs: int, hidden: tuple[int, ...], momentum: float) -> nn.Module:
    """Build a critic that normalises its input and each hidden layer by the batch."""
    layers: list[nn.Module] = [nn.BatchNorm1d(inputs, momentum=momentum)]
    for before, width in pairwise((inputs, *hidden)):
        layers += [nn.Linear(before, width), nn.ReLU(), nn.BatchNorm1d(width, momentum=momentum)]
    return nn.Sequential(*layers, nn.Linear(hidden[-1], 1))


@dataclass(frozen=True, kw_only=True)
class CrossQConfig(OffPolicyConfig):
    """CrossQ, with batch normalisation in its critics, for continuous actions."""

    algorithm: ClassVar[str] = "crossq"
    paper: ClassVar[dict[str, Any]] = OffPolicyConfig.paper | {
        "critic_hidden": (2048, 2048),
        "lr": 1e-3,
        "temperature": 1.0,
    }

    critic_hidden: tuple[int, ...] = (256, 256)
    """The critics' layer widths."""
    momentum: float = 0.01
    """How fast the critics' running statistics follow the batches."""
    temperature: float = 0.1
    """The first weight of the entropy bonus."""
    actor_every: int = 3
    """Critic updates per actor update."""

    def make_agent(self, plan: Blueprint) -> Agent:
        actor = plan.actor(GaussianActor, self.widths)
        inputs = plan.critic_inputs + plan.features.action.size
        critics = [make_critic(inputs, self.critic_hidden, self.momentum) for _ in range(2)]
        loss = CrossQLoss(actor, plan.own.critics or critics, self.discount, self.temperature)
        return self.assemble(plan, actor, loss, PolicySampling(), actor_every=self.actor_every)

    def make_optimizer(self, parameters: list[nn.Parameter]) -> torch.optim.Optimizer:
        return torch.optim.Adam(parameters, lr=self.lr, betas=(0.5, 0.999))  # as in the paper


if __name__ == "__main__":
    launch(CrossQConfig, train)
