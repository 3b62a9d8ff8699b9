"""SAC under cost limits."""

from typing import Literal, Unpack

import torch
from tensordict import TensorDictBase, TensorDictParams
from torch import Tensor, nn

from tdrl.modules import Critic
from tdrl.modules.adapters.loss_networks import as_critic
from tdrl.objectives.actor_critic import Critics, call_with, weighted_mean
from tdrl.objectives.constraint import Constraint
from tdrl.objectives.max_entropy import EntropyOptions, MaxEntropyLoss
from tdrl.objectives.values import Reduction, ScalarValues


class SACLagLoss(MaxEntropyLoss):
    """SAC whose actor maximises a blend of the values of the reward and of the costs.

    It also reads `cost` under `next`, of shape [batch, costs].

    Args:
        cost_critic: It has an output for each cost, and its targets have no entropy bonus.
        constraint: It holds the multipliers, which set the blend.
        cost_combine: How its members' values become one target. The actor sees their mean.
    """

    cost_critic: Critic
    cost_critic_params: TensorDictParams
    target_cost_critic_params: TensorDictParams

    def __init__(
        self,
        actor: nn.Module,
        critic: Critics,
        cost_critic: Critics,
        constraint: Constraint,
        *,
        combine: Reduction = "min",
        cost_combine: Literal["max", "mean"] = "mean",
        **options: Unpack[EntropyOptions],
    ) -> None:
        super().__init__(actor, critic, ScalarValues(combine, combine), **options)
        self.in_keys.append(("next", "cost"))
        self.out_keys = [*self.out_keys, "loss_cost", "cost_value"]
        costs = as_critic(cost_critic, self.actor)
        self.convert_to_functional(costs, "cost_critic", create_target_params=True)
        self.constraint, self.cost_combine = constraint, cost_combine

    def more_terms(
        self, batch: TensorDictBase, action: Tensor, next_action: Tensor, discount: Tensor
    ) -> dict[str, Tensor]:
        """Return the cost critic's squared error `loss_cost`, and its mean `cost_value`."""
        critic, targets = self.cost_critic, self.target_cost_critic_params
        cost = batch["next", "cost"]
        with torch.no_grad():
            ahead = call_with(targets, critic, batch["next", "observation"], next_action)
            ahead = ahead.amax(0) if self.cost_combine == "max" else ahead.mean(0)
            # The actor seeks out the critic's lowest errors, and bootstrapping would compound
            # them into negative values of a cost that is never negative.
            ahead = ahead.where((cost < 0).any(0), ahead.clamp(min=0))
        prediction = call_with(self.cost_critic_params, critic, batch["observation"], action)
        losses = (prediction - (cost + discount * ahead)).square().sum((0, 2))
        return {"loss_cost": weighted_mean(losses, batch), "cost_value": prediction.detach().mean()}

    def actor_objective(self, observation: Tensor, action: Tensor) -> Tensor:
        """Return the constraint's blend of the values, [batch]."""
        critics = self.cost_critic_params.detach()
        costs = call_with(critics, self.cost_critic, observation, action).mean(0)
        reward = self.policy_value(observation, action)
        return self.constraint.blend(torch.cat([reward[:, None], costs], dim=-1))
