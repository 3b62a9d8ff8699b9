"""TorchRL's IQL loss, fitted to our networks."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from tensordict import NestedKey, TensorDictBase
from tensordict.nn import TensorDictModule, dispatch
from torch import Tensor, nn
from torchrl import objectives
from torchrl.modules import IndependentNormal, ProbabilisticActor, TanhNormal

from tdrl.modules import DeterministicActor, GaussianActor
from tdrl.modules.adapters.from_torchrl import adopt_state_value
from tdrl.modules.adapters.loss_networks import as_actor, as_critic, is_probabilistic
from tdrl.modules.adapters.to_torchrl import ActorOutputs, OnlyMember
from tdrl.objectives.contract import KeyedModule, LossContract, check_multi_step

# TorchRL's loss hands its estimator only what lies under "next".
_STEPS = "next", "steps_to_next_obs"


class IQLLoss(LossContract, objectives.IQLLoss):
    """Implicit Q-Learning (Kostrikov et al. 2022, equations 5 to 7).

    It returns `loss_actor`, `loss_qvalue` and `loss_value`, and writes the absolute `td_error`.

    Args:
        actor: The mean of a Gaussian with a learned deviation that is the same in all states; or
            a Gaussian that is squashed by tanh.
        critics: Critics of one member each, or `ValueOperator`s.
        value: Maps observations to [batch, 1].
        expectile: The expectile of the action values that `value` is fitted to.
        inverse_temperature: How strongly the actor favours advantageous actions; 0 only clones.
    """

    @dataclass
    class _AcceptedKeys(objectives.IQLLoss.default_keys):
        observation: NestedKey = "observation"

    default_keys = _AcceptedKeys

    def __init__(
        self,
        actor: Any,
        critics: Sequence[nn.Module],
        value: nn.Module,
        *,
        discount: float = 0.99,
        expectile: float = 0.7,
        inverse_temperature: float = 3.0,
    ) -> None:
        actor = as_actor(actor, GaussianActor if is_probabilistic(actor) else DeterministicActor)
        is_squashed = isinstance(actor, GaussianActor)
        network = ActorOutputs(actor) if is_squashed else _Gaussian(actor)
        gaussian = TensorDictModule(network, ["observation"], ["loc", "scale"])
        distribution = TanhNormal if is_squashed else IndependentNormal
        singles = [OnlyMember(as_critic(critic, actor)) for critic in critics]
        if any(one.critic.members != 1 for one in singles):
            raise ValueError("IQLLoss takes a list of critics with members=1.")
        keys, reads = self._AcceptedKeys(), ("observation", "action")
        members = [KeyedModule(one, keys, reads, "state_action_value") for one in singles]
        super().__init__(
            ProbabilisticActor(gaussian, ["loc", "scale"], distribution_class=distribution),
            members,
            KeyedModule(adopt_state_value(value), keys, ["observation"], "value"),
            num_qvalue_nets=len(critics),
            loss_function="l2",
            temperature=inverse_temperature,
            expectile=expectile,
        )
        for network in (*members, self.value_network):
            network.keys = self.tensor_keys
        super().make_value_estimator(gamma=discount)
        self.value_estimator.set_keys(steps_to_next_obs=_STEPS)
        self.bounds = actor.bounds
        following = [("next", key) for key in ("observation", "reward", "done", "terminated")]
        self.in_keys = ["observation", "action", *following]
        self.out_keys = ["loss_actor", "loss_qvalue", "loss_value"]

    @dispatch
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        """Return the three terms for transitions whose actions are in the env's range."""
        self.check_networks()
        check_multi_step(tensordict, self)
        keys, batch = self.tensor_keys, tensordict.copy()
        for key in (keys.observation, ("next", keys.observation), ("next", keys.reward)):
            if batch[key].dtype == torch.float64:  # as some of TorchRL's envs give it
                batch[key] = batch[key].to(self.bounds.center.dtype)
        if "steps_to_next_obs" in batch:
            batch[_STEPS] = batch["steps_to_next_obs"]
        terms = super().forward(batch.set(keys.action, self.bounds.to_unit(batch[keys.action])))
        tensordict.set(keys.priority, batch[keys.priority].sqrt())
        return terms.exclude("entropy")  # TorchRL's is the cross-entropy with the data

    @property
    def discount(self) -> Tensor:
        """The discount of one step."""
        return self.value_estimator.gamma

    def set_keys(self, **keys: NestedKey | None) -> None:
        """Rename entries, as in `set_keys(action=("agent", "torque"))`. None restores a name."""
        super().set_keys(**keys)
        for network in (self.actor_network, self.actor_network[0]):
            network.in_keys = [self.tensor_keys.observation]

    def make_value_estimator(self, value_type: Any = None, **hyperparams: Any) -> None:
        """Choose TD(0), TD(1) or TD(lambda). Without `gamma`, the discount stays."""
        super().make_value_estimator(value_type, **{"gamma": float(self.discount), **hyperparams})
        self.value_estimator.set_keys(steps_to_next_obs=_STEPS)

    def estimate_value(self, observation: Tensor, action: Tensor) -> Tensor:
        """Return the critics' least value, [batch], of actions in the env's range.

        Nothing is changed.
        """
        with self.observing():
            unit = self.bounds.to_unit(action)
            values = [
                member.module(observation, unit) for member in self.networks("qvalue_network")
            ]
        return torch.stack(values).amin(0).squeeze(-1)


class _Gaussian(nn.Module):
    def __init__(self, actor: DeterministicActor) -> None:
        super().__init__()
        self.actor = actor
        self.log_std = nn.Parameter(torch.zeros(actor.bounds.size))

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.log_std)

    def forward(self, observation: Tensor) -> tuple[Tensor, Tensor]:
        mean = self.actor(observation)
        return mean, self.log_std.clamp(-5, 2).exp().expand_as(mean)
