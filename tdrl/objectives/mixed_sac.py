"""Soft Actor-Critic for actions that have numbers and choices, or several choices."""

from typing import Unpack

import torch
from torch import Tensor, nn

from tdrl.errors import TdrlError
from tdrl.functional import tanh_gaussian_sample
from tdrl.modules.networks.mixed import MixedDistribution, MixedGaussianActor
from tdrl.objectives.actor_critic import Critics
from tdrl.objectives.max_entropy import EntropyOptions, SACLoss
from tdrl.objectives.values import Reduction

CHOICE_ENTROPY = 0.25
"""The usual target of the choices' entropy beside numbers, as a share of the most it can be."""


class MixedSACLoss(SACLoss):
    """SAC for a `MixedGaussianActor`, with critics that take the numbers and one-hot choices.

    The numbers get SAC's reparameterised gradient. The choices get an unbiased one, by summing over
    the values of one choice at a time while the others stay as they were drawn:

        grad J = sum over choices i and their values v of grad p_i(v) (f(d with d_i = v) - f(d)),

    where f is the soft value of choices d with the numbers that go with them. So ten switches cost
    ten more values, and not 1,024.

    Numbers and choices each have a temperature, since their entropies are on different scales.
    `alpha`, `entropy` and `target_entropy` are the numbers', or the choices' if there are none.

    Args:
        choice_entropy: Beside numbers, the target of the choices' entropy, as a share of that of
            uniform choices among the values that a mask allows.
        alternatives: The most terms of that sum for each row. Beyond it, they are drawn at random.
    """

    log_choice_alpha: Tensor
    changes: Tensor
    counts: Tensor

    def __init__(
        self,
        actor: nn.Module,
        critic: Critics,
        *,
        combine: Reduction = "min",
        choice_entropy: float = CHOICE_ENTROPY,
        alternatives: int = 8,
        **options: Unpack[EntropyOptions],
    ) -> None:
        if not isinstance(actor, MixedGaussianActor):
            raise TdrlError(f"This loss trains a MixedGaussianActor, not a {type(actor).__name__}.")
        self.numbers, counts = actor.bounds.numbers, torch.tensor(actor.bounds.counts)
        self._most_entropy = counts.log().sum().item()
        if options.get("target_entropy") is None:
            options["target_entropy"] = -self.numbers or choice_entropy * self._most_entropy
        super().__init__(actor, critic, combine=combine, **options)
        self.choice_entropy, self.alternatives = choice_entropy, alternatives
        if self.numbers:
            self.out_keys = [*self.out_keys, "choice_alpha", "choice_entropy"]
            first = self.log_alpha.detach().clone()
            if self.log_alpha.requires_grad:
                self.log_choice_alpha = nn.Parameter(first)
            else:
                self.register_buffer("log_choice_alpha", first)
        # A row for each way to change one choice: what to add to the indices, modulo `counts`.
        part, value = actor.bounds.part.cpu(), actor.bounds.value.cpu()
        changes = (part[:, None] == torch.arange(len(counts))) * value[:, None]
        self.register_buffer("changes", changes[value > 0] if value.any() else changes)
        self.register_buffer("counts", counts)

    def reset_parameters(self) -> None:
        """Draw new weights for all networks, and return tuned temperatures to their first value."""
        super().reset_parameters()
        if self.numbers and self.log_alpha.requires_grad:
            nn.init.constant_(self.log_choice_alpha, self._first_log_alpha)

    def next_action(self, observation: Tensor) -> tuple[Tensor, Tensor]:
        """Return a sampled action in its unit form, and both entropy bonuses, [batch, 1]."""
        policy = self._policy(observation)
        chosen, noise = policy.bounds.one_hot(policy.choose()), torch.randn_like(policy.log_std)
        action, log_prob = self._complete(policy, chosen, noise)
        bonus = self._choice_alpha() * policy.choice_entropy() - self.log_alpha.exp() * log_prob
        return action, (bonus - bonus.mean() if self.center_entropy else bonus)[:, None]

    def policy_terms(self, observation: Tensor, action_taken: Tensor) -> dict[str, Tensor]:
        """Return the terms of `SACLoss`, and beside numbers `choice_alpha` and `choice_entropy`."""
        policy, alpha = self._policy(observation), self.log_alpha.detach().exp()
        drawn, noise = policy.choose(), torch.randn_like(policy.log_std)
        chosen = policy.bounds.one_hot(drawn)
        action, log_prob = self._complete(policy, chosen, noise)
        value = self.actor_objective(observation, action) - alpha * log_prob
        with torch.no_grad():
            others, weight = self._alternatives(drawn)
            actions, log_probs = self._complete(policy, others, noise)
            repeated = observation.expand(len(others), -1, -1).flatten(0, 1)
            values = self.actor_objective(repeated, actions.flatten(0, 1)).view(len(others), -1)
            gains = values - alpha * log_probs - value
            by_value = weight * ((others - chosen).clamp(min=0) * gains[..., None]).sum(0)
        probs, entropy = policy.log_probs.exp(), policy.choice_entropy()
        # Its value is 0, so that `loss_actor` is the negative soft value.
        choosing = ((probs - probs.detach()) * by_value).sum(-1)
        loss_actor = -(value + choosing + self._choice_alpha() * entropy).mean()
        found = self._entropy_terms(observation, -log_prob.detach().mean(), entropy.detach().mean())
        return {"loss_actor": loss_actor, "alpha": alpha, **found}

    def _entropy_terms(
        self, observation: Tensor, of_numbers: Tensor, of_choices: Tensor
    ) -> dict[str, Tensor]:
        most: Tensor | float = self._most_entropy
        if self.actor.mask_size:
            zeros = observation.new_zeros(len(observation), self.actor.mask_size)
            uniform = self.actor.bounds.log_softmax(self.actor.masked(zeros, observation))
            most = -(uniform.exp() * uniform).sum(-1).mean()
        if not self.numbers:
            terms = {"entropy": of_choices}
            target = self.target_entropy * most / (self._most_entropy or 1)
            loss = self._temperature_loss(of_choices - target)
        else:
            terms = {"entropy": of_numbers, "choice_entropy": of_choices}
            terms["choice_alpha"] = self._choice_alpha()
            loss = self._temperature_loss(of_numbers - self.target_entropy)
            loss = loss + self.log_choice_alpha * (of_choices - self.choice_entropy * most)
        return terms | {"loss_alpha": loss} if self.log_alpha.requires_grad else terms

    def _policy(self, observation: Tensor) -> MixedDistribution:
        with self.actor_params.to_module(self.actor, preserve_module_state=False):
            policy: MixedDistribution = self.actor.distribution(observation)
        return policy

    def _choice_alpha(self) -> Tensor:
        return (self.log_choice_alpha if self.numbers else self.log_alpha).detach().exp()

    def _complete(
        self, policy: MixedDistribution, chosen: Tensor, noise: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the unit action that has these one-hot choices, and its numbers' log-density."""
        if not self.numbers:
            return chosen, chosen.new_zeros(chosen.shape[:-1])
        numbers, log_prob = tanh_gaussian_sample(policy.mean_given(chosen), policy.log_std, noise)
        return torch.cat([numbers, chosen], -1), log_prob

    def _alternatives(self, drawn: Tensor) -> tuple[Tensor, float]:
        """Return one-hot choices, [alternatives, batch, values], and how many each stands for."""
        changes, count = self.changes[:, None], len(self.changes)
        if count > self.alternatives:
            shape = self.alternatives, len(drawn)
            changes = self.changes[torch.randint(count, shape, device=drawn.device)]
        others = drawn + changes
        others = others.where(others < self.counts, others - self.counts)
        return self.actor.bounds.one_hot(others), count / len(others)
