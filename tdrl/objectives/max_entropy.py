"""Losses with a stochastic actor and an entropy bonus: SAC, TQC and REDQ."""

import math
from typing import TypedDict, Unpack

import torch
from torch import Tensor, nn

from tdrl.modules import GaussianActor
from tdrl.objectives.actor_critic import ActorCriticLoss, Critics, call_with
from tdrl.objectives.values import Reduction, ScalarValues, TruncatedQuantiles, Values


class EntropyOptions(TypedDict, total=False):
    """The keyword arguments of `MaxEntropyLoss`, which its subclasses pass on."""

    discount: float
    temperature: float
    tune_temperature: bool
    target_entropy: float | None
    target_critic: bool
    center_entropy: bool
    min_temperature: float


class MaxEntropyLoss(ActorCriticLoss):
    """The soft actor-critic objectives (Haarnoja et al. 2018, "Soft Actor-Critic Algorithms and
    Applications", equations 5, 9 and 18).

    Args:
        actor: Maps observations to a sampled action in [-1, 1] and its log-probability.
        temperature: The weight of the entropy bonus, or its first value if it is tuned.
        tune_temperature: Whether `loss_alpha` steers the entropy towards `target_entropy`.
        target_entropy: It is of actions in [-1, 1]. None means minus the number of actions.
        center_entropy: Whether the bonus in targets has its mean over the batch taken off.
        min_temperature: Tuning stops lowering the temperature once it is below this.
        target_critic: Whether targets come from a delayed copy of the critic, or from itself.
    """

    actor_class: type = GaussianActor
    log_alpha: Tensor
    target_entropy: Tensor

    def __init__(
        self,
        actor: nn.Module,
        critic: Critics,
        values: Values,
        *,
        discount: float = 0.99,
        temperature: float = 1.0,
        tune_temperature: bool = True,
        target_entropy: float | None = None,
        center_entropy: bool = False,
        min_temperature: float = 0.0,
        target_critic: bool = True,
    ) -> None:
        super().__init__(actor, critic, values, discount, False, target_critic)
        self.out_keys = [*self.out_keys, "alpha", "entropy"]
        if temperature < 0 or (tune_temperature and temperature == 0):
            raise ValueError(f"temperature must be positive, or 0 if fixed; not {temperature}.")
        self._first_log_alpha = math.log(temperature) if temperature else -math.inf
        log_alpha = torch.tensor(self._first_log_alpha)
        if tune_temperature:
            self.log_alpha = nn.Parameter(log_alpha)
            self.out_keys += ["loss_alpha"]
        else:
            self.register_buffer("log_alpha", log_alpha)
        target = -self.actor.bounds.size if target_entropy is None else target_entropy
        self.register_buffer("target_entropy", torch.tensor(float(target)))
        self.center_entropy, self.min_temperature = center_entropy, min_temperature

    def reset_parameters(self) -> None:
        """Draw new weights for all networks, and return a tuned temperature to its first value."""
        super().reset_parameters()
        if self.log_alpha.requires_grad:
            nn.init.constant_(self.log_alpha, self._first_log_alpha)

    def next_action(self, observation: Tensor) -> tuple[Tensor, Tensor]:
        """Return a sampled action, and the entropy bonus, [batch, 1]."""
        action, log_prob = call_with(self.actor_params, self.actor, observation)
        if self.center_entropy:
            log_prob = log_prob - log_prob.mean()
        return action, -self.log_alpha.exp() * log_prob[:, None]

    def policy_terms(self, observation: Tensor, action_taken: Tensor) -> dict[str, Tensor]:
        """Return `loss_actor`, `alpha`, `entropy` and, with a tuned temperature, `loss_alpha`."""
        action, log_prob = call_with(self.actor_params, self.actor, observation)
        alpha, entropy = self.log_alpha.detach().exp(), -log_prob.detach().mean()
        loss_actor = (alpha * log_prob - self.actor_objective(observation, action)).mean()
        terms = {"loss_actor": loss_actor, "alpha": alpha, "entropy": entropy}
        if self.log_alpha.requires_grad:
            terms["loss_alpha"] = self._temperature_loss(entropy - self.target_entropy)
        return terms

    def _temperature_loss(self, excess: Tensor) -> Tensor:
        if self.min_temperature:  # a clamp of the temperature would also keep it from rising
            may_fall = self.log_alpha.detach() >= math.log(self.min_temperature)
            excess = excess.where(may_fall, excess.clamp(max=0))
        return self.log_alpha * excess

    def actor_objective(self, observation: Tensor, action: Tensor) -> Tensor:
        """Return what the actor maximises beside its entropy, [batch]: the critics' value."""
        return self.policy_value(observation, action)


class SACLoss(MaxEntropyLoss):
    """Soft Actor-Critic (Haarnoja et al. 2018). The other arguments are `MaxEntropyLoss`'s.

    Args:
        combine: How the critics' values become one. The paper takes the minimum.
    """

    def __init__(
        self,
        actor: nn.Module,
        critic: Critics,
        *,
        combine: Reduction = "min",
        **options: Unpack[EntropyOptions],
    ) -> None:
        super().__init__(actor, critic, ScalarValues(target=combine, policy=combine), **options)


class TQCLoss(MaxEntropyLoss):
    """Truncated Quantile Critics (Kuznetsov et al. 2020). Each output of a critic is a quantile.

    Args:
        drop_per_critic: The targets lose this many of their largest quantiles for each critic.
    """

    def __init__(
        self,
        actor: nn.Module,
        critic: Critics,
        *,
        drop_per_critic: int = 2,
        **options: Unpack[EntropyOptions],
    ) -> None:
        super().__init__(actor, critic, TruncatedQuantiles(drop_per_critic), **options)


class REDQLoss(MaxEntropyLoss):
    """Randomized Ensembled Double Q-learning (Chen et al. 2021).

    Targets combine `subset` critics drawn anew at each call; the actor follows the mean of all.
    """

    def __init__(
        self,
        actor: nn.Module,
        critic: Critics,
        *,
        subset: int = 2,
        combine: Reduction = "min",
        **options: Unpack[EntropyOptions],
    ) -> None:
        super().__init__(actor, critic, ScalarValues(target=combine, policy="mean"), **options)
        if not 1 <= subset <= self.critic.members:
            raise ValueError(
                f"Cannot draw a subset of {subset} from {self.critic.members} critics."
            )
        self.subset = subset

    def target_members(self) -> Tensor:
        """Return the indices of `subset` critics, drawn anew."""
        order = torch.rand(self.critic.members, device=self.discount.device).argsort()
        return order[: self.subset]
