"""Soft Actor-Critic for discrete actions, where expectations over actions are exact sums."""

import math
from typing import Unpack

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from tdrl.modules import CategoricalActor
from tdrl.modules.adapters.loss_networks import as_actor, as_critic
from tdrl.modules.networks.extras import join_extras
from tdrl.objectives.actor_critic import Critics, call_with, weighted_mean
from tdrl.objectives.max_entropy import EntropyOptions, MaxEntropyLoss
from tdrl.objectives.values import Reduction, ScalarValues
from tdrl.spaces import MASK


class DiscreteSACLoss(MaxEntropyLoss):
    """Christodoulou 2019, "Soft Actor-Critic for Discrete Action Settings", equations 10 to 12.

    Its keys are those of `SACLoss`, with actions as indices. Where a mask allows k of n actions,
    the sums are over those k, and the target entropy is scaled by log k / log n.

    Args:
        actor: Gives the probability of each action.
        critic: Maps observations to the value of each action, [members, batch, choices].
        combine: How the critics' values become one. The paper takes the minimum.
        options: As for `MaxEntropyLoss`. The target entropy is in nats, and by default the paper's
            98% of that of a uniform choice.
    """

    def __init__(
        self,
        actor: nn.Module,
        critic: Critics,
        *,
        combine: Reduction = "min",
        **options: Unpack[EntropyOptions],
    ) -> None:
        actor = as_actor(actor, CategoricalActor)
        ensemble = as_critic(critic, actor)
        if options.get("target_entropy") is None:
            options["target_entropy"] = 0.98 * math.log(ensemble.outputs)
        super().__init__(actor, ensemble, ScalarValues(combine, combine), **options)

    def estimate_value(self, observation: Tensor, action: Tensor) -> Tensor:
        """Return the critics' value, [batch], of these actions. Nothing is changed."""
        with self.observing():
            return self.values.for_policy(_chosen(self.critic(observation), action))

    def soft_value(self, observation: Tensor) -> Tensor:
        """Return the targets' expected value of each state with its entropy bonus, [batch, 1]."""
        probs, entropy = self._policy(observation)
        values = self._combined(call_with(self.target_critic_params.data, self.critic, observation))
        bonus = entropy - entropy.mean() if self.center_entropy else entropy
        return ((probs * values).sum(-1) + self.log_alpha.exp() * bonus)[:, None]

    def _terms(self, batch: TensorDictBase) -> tuple[dict[str, Tensor], Tensor]:
        # A batch that no policy has prepared still has its masks as entries.
        batch = join_extras(batch, [MASK] if self.actor.mask_size and MASK in batch else [])
        observation = batch["observation"]
        with torch.no_grad():
            discount = self._discounts(batch)
            ahead = self.soft_value(batch["next", "observation"])
        predictions = call_with(self.critic_params, self.critic, observation)
        taken, reward = _chosen(predictions, batch["action"]), batch["next", "reward"]
        losses, priority = self.values.regress(taken, ahead[None], reward.reshape(-1, 1), discount)
        terms = {"loss_qvalue": weighted_mean(losses, batch)}
        terms["q_value"] = self._combined(taken.detach()).mean()
        # An encoder learns from the critics alone.
        terms |= self._actor_terms(observation.detach(), self._combined(predictions.detach()))
        return terms, priority.detach()

    def _actor_terms(self, observation: Tensor, values: Tensor) -> dict[str, Tensor]:
        (probs, entropy), alpha = self._policy(observation), self.log_alpha.detach().exp()
        loss_actor = -((probs * values).sum(-1) + alpha * entropy).mean()
        terms = {"loss_actor": loss_actor, "alpha": alpha, "entropy": entropy.detach().mean()}
        if self.log_alpha.requires_grad:
            target, choices = self.target_entropy, self.actor.mask_size
            if choices > 1:
                allowed = observation[:, -choices:].sum(-1)
                target = target * allowed.log().mean() / math.log(choices)
            terms["loss_alpha"] = self._temperature_loss(terms["entropy"] - target)
        return terms

    def _policy(self, observation: Tensor) -> tuple[Tensor, Tensor]:
        """The probabilities, [batch, choices], and the entropy, [batch]."""
        with self.actor_params.to_module(self.actor, preserve_module_state=False):
            log_probs = self.actor.distribution(observation).logits
        probs = log_probs.exp()
        return probs, -(probs * log_probs).sum(-1)

    def _combined(self, predictions: Tensor) -> Tensor:
        """From [members, batch, choices] to [batch, choices]."""
        return self.values.for_policy(predictions[..., None])


def _chosen(predictions: Tensor, action: Tensor) -> Tensor:
    """The values, [members, batch, 1], of actions that are indices or one-hot."""
    if action.shape != predictions.shape[1:] or action.shape[-1] == 1:
        choices = torch.arange(predictions.shape[-1], device=action.device)
        action = action.reshape(-1, 1) == choices
    return (predictions * action.to(predictions.dtype)).sum(-1, keepdim=True)
