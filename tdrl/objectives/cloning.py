"""Behaviour cloning."""

from dataclasses import dataclass
from typing import Any

import torch
from tensordict import NestedKey, TensorDict, TensorDictBase, TensorDictParams
from tensordict.nn import dispatch
from torch import nn
from torchrl.objectives import LossModule

from tdrl.modules import DeterministicActor, DistributionActor
from tdrl.modules.adapters.loss_networks import as_actor, as_distribution_actor, is_probabilistic
from tdrl.objectives.contract import LossContract


class BCLoss(LossContract, LossModule):
    """Supervised learning of the actions in the data (Pomerleau 1989).

    It reads `observation` and `action`, returns `loss_actor`, and writes each row's loss as
    `td_error`, which prioritised replay takes. It honours `priority_weight`.

    Args:
        actor: A `DeterministicActor` minimises the mean squared error of actions in [-1, 1]. An
            actor of discrete actions, or a `ProbabilisticActor`, minimises their negative
            log-likelihood.
    """

    @dataclass
    class _AcceptedKeys:
        observation: NestedKey = "observation"
        action: NestedKey = "action"
        priority: NestedKey = "td_error"
        priority_weight: NestedKey = "priority_weight"

    default_keys = _AcceptedKeys

    actor: Any
    actor_params: TensorDictParams
    target_actor_params: TensorDictParams

    def __init__(self, actor: nn.Module) -> None:
        super().__init__()
        if is_probabilistic(actor):
            actor = as_distribution_actor(actor)
        actor = as_actor(actor, DeterministicActor)
        self.in_keys, self.out_keys = ["observation", "action"], ["loss_actor"]
        self.convert_to_functional(actor, "actor")

    @dispatch
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        """Return `loss_actor` for steps of any batch shape, with actions as the env takes them."""
        self.check_networks()
        keys, rows = self.tensor_keys, tensordict.reshape(-1)
        dtype = next(self.parameters()).dtype  # some of TorchRL's envs give float64
        observation, action = rows[keys.observation].to(dtype), rows[keys.action]
        if hasattr(self.actor, "bounds"):
            action = self.actor.bounds.to_unit(action.to(dtype))
        with self.actor_params.to_module(self.actor, preserve_module_state=False):
            if isinstance(self.actor, DistributionActor):
                errors = -self.actor.distribution(observation).log_prob(action)
            else:
                errors = (self.actor(observation) - action).square().mean(-1)
        tensordict.set(keys.priority, errors.detach().reshape(tensordict.shape))
        if keys.priority_weight in rows:
            errors = errors * rows[keys.priority_weight].reshape(-1)
        if (counted := self.counted_rows(tensordict)) is not None:
            errors = errors[counted.reshape(-1)]
        return TensorDict(loss_actor=torch.mean(errors))
