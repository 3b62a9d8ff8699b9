"""Losses with a deterministic actor: DDPG, D4PG, TD3 and TD3+BC."""

from typing import Any

import torch
from torch import Tensor

from tdrl.modules import Critic, DeterministicActor
from tdrl.objectives.actor_critic import ActorCriticLoss, call_with
from tdrl.objectives.values import Reduction, ScalarValues, Values


class DeterministicLoss(ActorCriticLoss):
    """The deterministic policy gradient, bootstrapping from a target actor."""

    def __init__(
        self, actor: DeterministicActor, critic: Critic, values: Values, *, discount: float = 0.99
    ) -> None:
        super().__init__(actor, critic, values, discount, target_actor=True)

    def _next_action(self, observation: Tensor) -> tuple[Tensor, float]:
        return call_with(self.target_actor_params, self.actor, observation), 0.0

    def _policy_terms(self, observation: Tensor, action_taken: Tensor) -> dict[str, Tensor]:
        action = call_with(self.actor_params, self.actor, observation)
        value = self._policy_value(observation, action)
        return {"loss_actor": self._actor_loss(value, action, action_taken)}

    def _actor_loss(self, value: Tensor, action: Tensor, action_taken: Tensor) -> Tensor:
        return -value.mean()


class DDPGLoss(DeterministicLoss):
    """Deep Deterministic Policy Gradient (Lillicrap et al. 2016). Several critics are averaged."""

    def __init__(
        self, actor: DeterministicActor, critic: Critic, *, discount: float = 0.99
    ) -> None:
        super().__init__(actor, critic, ScalarValues("mean", "mean"), discount=discount)


class D4PGLoss(DeterministicLoss):
    """Distributional DDPG (Barth-Maron et al. 2018).

    `values` is `CategoricalValues`, as in the paper, or `TruncatedQuantiles`.
    """


class SmoothedTwinLoss(DeterministicLoss):
    """Algorithm 1 of Fujimoto et al. 2018. Noise is in units of half the action range."""

    def __init__(
        self,
        actor: DeterministicActor,
        critic: Critic,
        *,
        discount: float = 0.99,
        target_noise: float = 0.2,
        target_noise_clip: float = 0.5,
        combine: Reduction = "min",
    ) -> None:
        super().__init__(actor, critic, ScalarValues(combine, combine), discount=discount)
        self.register_buffer("target_noise", torch.tensor(float(target_noise)))
        self.register_buffer("target_noise_clip", torch.tensor(float(target_noise_clip)))

    def _next_action(self, observation: Tensor) -> tuple[Tensor, float]:
        action, bonus = super()._next_action(observation)
        noise = self.target_noise * torch.randn_like(action)
        noise = noise.clamp(-self.target_noise_clip, self.target_noise_clip)
        return (action + noise).clamp(-1, 1), bonus

    def _policy_members(self) -> slice:
        return slice(1)


class TD3Loss(SmoothedTwinLoss):
    """Twin Delayed DDPG. The delay is the learner's: `every={"loss_actor": 2}, target_every=2`."""


class TD3BCLoss(SmoothedTwinLoss):
    """TD3 with behaviour cloning (Fujimoto and Gu 2021, equations 3 and 5).

    `bc_alpha` is the paper's alpha: the larger, the more the value counts against cloning.
    """

    def __init__(
        self,
        actor: DeterministicActor,
        critic: Critic,
        *,
        bc_alpha: float = 2.5,
        **td3_options: Any,
    ) -> None:
        super().__init__(actor, critic, **td3_options)
        self.register_buffer("bc_alpha", torch.tensor(float(bc_alpha)))

    def _actor_loss(self, value: Tensor, action: Tensor, action_taken: Tensor) -> Tensor:
        weight = self.bc_alpha / value.detach().abs().mean().clamp(min=1e-8)
        loss: Tensor = (action - action_taken).square().mean() - weight * value.mean()
        return loss
