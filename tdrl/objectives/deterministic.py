"""Losses with a deterministic actor: DDPG, D4PG, TD3 and TD3+BC."""

from typing import Any

import torch
from torch import Tensor, nn

from tdrl.objectives.actor_critic import ActorCriticLoss, Critics, call_with
from tdrl.objectives.values import Reduction, ScalarValues, Values


class DeterministicLoss(ActorCriticLoss):
    """The deterministic policy gradient (Silver et al. 2014), bootstrapping from a target actor.

    The actor maps observations to actions in [-1, 1]. The arguments are `ActorCriticLoss`'s.
    """

    def __init__(
        self, actor: nn.Module, critic: Critics, values: Values, *, discount: float = 0.99
    ) -> None:
        super().__init__(actor, critic, values, discount, target_actor=True)

    def next_action(self, observation: Tensor) -> tuple[Tensor, float]:
        """Return the target actor's action, and no bonus."""
        return call_with(self.target_actor_params, self.actor, observation), 0.0

    def policy_terms(self, observation: Tensor, action_taken: Tensor) -> dict[str, Tensor]:
        """Return `loss_actor`."""
        action = call_with(self.actor_params, self.actor, observation)
        value = self.policy_value(observation, action)
        return {"loss_actor": self.actor_loss(value, action, action_taken)}

    def actor_loss(self, value: Tensor, action: Tensor, action_taken: Tensor) -> Tensor:
        """Return the scalar that the actor minimises: minus the mean value.

        Args:
            value: Shape [batch]. The critics' value of `action`.
            action: Shape [batch, actions]. The actor's own, in [-1, 1].
            action_taken: The same for the action in the data.
        """
        return -value.mean()


class DDPGLoss(DeterministicLoss):
    """Deep Deterministic Policy Gradient (Lillicrap et al. 2016). Several critics are averaged."""

    def __init__(self, actor: nn.Module, critic: Critics, *, discount: float = 0.99) -> None:
        super().__init__(actor, critic, ScalarValues("mean", "mean"), discount=discount)


class D4PGLoss(DeterministicLoss):
    """Distributional DDPG (Barth-Maron et al. 2018, algorithm 1).

    Its `values` are `CategoricalValues`, as in the paper, or `TruncatedQuantiles`.
    """


class TD3Loss(DeterministicLoss):
    """Twin Delayed DDPG (Fujimoto et al. 2018, algorithm 1). The actor follows the first critic.

    The delay is the learner's: `every={"loss_actor": 2}, target_every=2`.

    Args:
        target_noise: The deviation of the noise on the next action, in half action ranges.
        target_noise_clip: The largest size of that noise.
        combine: How the critics' targets become one.
    """

    def __init__(
        self,
        actor: nn.Module,
        critic: Critics,
        *,
        discount: float = 0.99,
        target_noise: float = 0.2,
        target_noise_clip: float = 0.5,
        combine: Reduction = "min",
    ) -> None:
        super().__init__(actor, critic, ScalarValues(combine, combine), discount=discount)
        self.register_buffer("target_noise", torch.tensor(float(target_noise)))
        self.register_buffer("target_noise_clip", torch.tensor(float(target_noise_clip)))

    def next_action(self, observation: Tensor) -> tuple[Tensor, float]:
        """Return the target actor's action with clipped noise, and no bonus."""
        action, bonus = super().next_action(observation)
        noise = self.target_noise * torch.randn_like(action)
        noise = noise.clamp(-self.target_noise_clip, self.target_noise_clip)
        return (action + noise).clamp(-1, 1), bonus

    def policy_members(self) -> slice:
        """Return the first critic."""
        return slice(1)


class TD3BCLoss(TD3Loss):
    """TD3 with behaviour cloning (Fujimoto and Gu 2021, equations 3 and 5).

    `bc_alpha` is the paper's alpha: the larger, the more the value counts against cloning.
    """

    def __init__(
        self, actor: nn.Module, critic: Critics, *, bc_alpha: float = 2.5, **td3_options: Any
    ) -> None:
        super().__init__(actor, critic, **td3_options)
        self.register_buffer("bc_alpha", torch.tensor(float(bc_alpha)))

    def actor_loss(self, value: Tensor, action: Tensor, action_taken: Tensor) -> Tensor:
        """Return the squared distance from the data's actions, less the scaled value."""
        weight = self.bc_alpha / value.detach().abs().mean().clamp(min=1e-8)
        return (action - action_taken).square().mean() - weight * value.mean()
