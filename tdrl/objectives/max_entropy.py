"""Losses with a stochastic actor and an entropy bonus: SAC, TQC and REDQ."""

import math
from typing import TypedDict, Unpack

import torch
from torch import Tensor, nn

from tdrl.modules import Critic, GaussianActor
from tdrl.objectives.actor_critic import ActorCriticLoss, call_with
from tdrl.objectives.values import Reduction, ScalarValues, TruncatedQuantiles, Values


class EntropyOptions(TypedDict, total=False):
    discount: float
    temperature: float
    tune_temperature: bool
    target_entropy: float | None
    center_entropy: bool


class MaxEntropyLoss(ActorCriticLoss):
    """Equations 5, 9 and 18 of Haarnoja et al. 2018 (arXiv 1812.05905).

    Args:
        temperature: the weight of the entropy bonus; its first value if it is tuned.
        target_entropy: of actions scaled to [-1, 1]; minus the action dimension if None.
        center_entropy: Take the batch's mean off the entropy bonus in targets, so that it neither
            pays for avoiding an episode's end nor for seeking it (Yu et al. 2022, "SACZero").
    """

    log_alpha: Tensor
    target_entropy: Tensor

    def __init__(
        self,
        actor: GaussianActor,
        critic: Critic,
        values: Values,
        *,
        discount: float = 0.99,
        temperature: float = 1.0,
        tune_temperature: bool = True,
        target_entropy: float | None = None,
        center_entropy: bool = False,
    ) -> None:
        super().__init__(actor, critic, values, discount, target_actor=False)
        if temperature < 0 or (tune_temperature and temperature == 0):
            raise ValueError(f"temperature must be positive, or 0 if fixed; not {temperature}.")
        log_alpha = torch.tensor(math.log(temperature) if temperature else -math.inf)
        if tune_temperature:
            self.log_alpha = nn.Parameter(log_alpha)
        else:
            self.register_buffer("log_alpha", log_alpha)
        target = -actor.bounds.size if target_entropy is None else target_entropy
        self.register_buffer("target_entropy", torch.tensor(float(target)))
        self.center_entropy = center_entropy

    def _next_action(self, observation: Tensor) -> tuple[Tensor, Tensor]:
        action, log_prob = call_with(self.actor_params, self.actor, observation)
        if self.center_entropy:
            log_prob = log_prob - log_prob.mean()
        return action, -self.log_alpha.exp() * log_prob[:, None]

    def _policy_terms(self, observation: Tensor, action_taken: Tensor) -> dict[str, Tensor]:
        action, log_prob = call_with(self.actor_params, self.actor, observation)
        alpha, entropy = self.log_alpha.detach().exp(), -log_prob.detach().mean()
        loss_actor = (alpha * log_prob - self._actor_objective(observation, action)).mean()
        terms = {"loss_actor": loss_actor, "alpha": alpha, "entropy": entropy}
        if self.log_alpha.requires_grad:
            terms["loss_alpha"] = self.log_alpha * (entropy - self.target_entropy)
        return terms

    def _actor_objective(self, observation: Tensor, action: Tensor) -> Tensor:
        return self._policy_value(observation, action)


class SACLoss(MaxEntropyLoss):
    """Soft Actor-Critic. `combine` makes one value of the critics'; the paper takes the minimum."""

    def __init__(
        self,
        actor: GaussianActor,
        critic: Critic,
        *,
        combine: Reduction = "min",
        **options: Unpack[EntropyOptions],
    ) -> None:
        super().__init__(actor, critic, ScalarValues(target=combine, policy=combine), **options)


class TQCLoss(MaxEntropyLoss):
    """Truncated Quantile Critics (Kuznetsov et al. 2020); each critic output is one quantile."""

    def __init__(
        self,
        actor: GaussianActor,
        critic: Critic,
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
        actor: GaussianActor,
        critic: Critic,
        *,
        subset: int = 2,
        combine: Reduction = "min",
        **options: Unpack[EntropyOptions],
    ) -> None:
        super().__init__(actor, critic, ScalarValues(target=combine, policy="mean"), **options)
        if not 1 <= subset <= critic.members:
            raise ValueError(f"Cannot draw a subset of {subset} from {critic.members} critics.")
        self.subset = subset

    def _target_members(self) -> Tensor:
        order = torch.rand(self.critic.members, device=self.discount.device).argsort()
        return order[: self.subset]
