"""What a critic's outputs mean: a plain value, quantiles, or a categorical distribution.

A prediction is [N critics, B rows, Q outputs]; rewards and discounts are [B, 1].
"""

from typing import Literal

import torch
from torch import Tensor, nn

from tdrl.functional import categorical_projection, quantile_huber_loss, truncate_quantiles

Reduction = Literal["min", "mean"]


class Values(nn.Module):
    def for_policy(self, prediction: Tensor) -> Tensor:
        """[B]: the value that the actor maximises."""
        raise NotImplementedError

    def regress(
        self, prediction: Tensor, next_prediction: Tensor, reward: Tensor, discount: Tensor
    ) -> tuple[Tensor, Tensor]:
        """[B] each: the loss towards reward + discount * next, and a replay priority."""
        raise NotImplementedError


class ScalarValues(Values):
    """Squared error; the critics are combined by `target` in targets, `policy` for the actor."""

    def __init__(self, target: Reduction, policy: Reduction) -> None:
        super().__init__()
        if not {target, policy} <= {"min", "mean"}:
            raise ValueError(f"Critics are combined by 'min' or 'mean', not {target!r}.")
        self.target, self.policy = target, policy

    def for_policy(self, prediction: Tensor) -> Tensor:
        return _combine(prediction, self.policy).squeeze(-1)

    def regress(
        self, prediction: Tensor, next_prediction: Tensor, reward: Tensor, discount: Tensor
    ) -> tuple[Tensor, Tensor]:
        error = prediction - (reward + discount * _combine(next_prediction, self.target))
        return error.square().sum((0, 2)), error.abs().mean((0, 2))


class TruncatedQuantiles(Values):
    """Quantile critics whose pooled targets lose their top `drop_per_critic` each, as in TQC."""

    def __init__(self, drop_per_critic: int = 2) -> None:
        super().__init__()
        self.drop_per_critic = drop_per_critic

    def for_policy(self, prediction: Tensor) -> Tensor:
        return prediction.mean((0, 2))

    def regress(
        self, prediction: Tensor, next_prediction: Tensor, reward: Tensor, discount: Tensor
    ) -> tuple[Tensor, Tensor]:
        if not 0 <= self.drop_per_critic < prediction.shape[-1]:
            raise ValueError(
                f"Cannot drop {self.drop_per_critic} of {prediction.shape[-1]} quantiles."
            )
        targets = reward + discount * truncate_quantiles(next_prediction, self.drop_per_critic)
        loss = quantile_huber_loss(prediction, targets)
        return loss, loss


class CategoricalValues(Values):
    """Logits over `atoms` returns spaced evenly from `low` to `high`, as in C51 and D4PG."""

    support: Tensor

    def __init__(self, low: float, high: float, atoms: int = 51) -> None:
        super().__init__()
        if not (low < high and atoms > 1):
            raise ValueError(f"A support needs low < high and 2 atoms, not {(low, high, atoms)}.")
        self.register_buffer("support", torch.linspace(low, high, atoms))

    def for_policy(self, prediction: Tensor) -> Tensor:
        return (prediction.softmax(-1) * self.support).sum(-1).mean(0)

    def regress(
        self, prediction: Tensor, next_prediction: Tensor, reward: Tensor, discount: Tensor
    ) -> tuple[Tensor, Tensor]:
        positions = reward + discount * self.support
        target = categorical_projection(
            next_prediction.softmax(-1).mean(0), positions, self.support
        )
        cross_entropy = -(target * prediction.log_softmax(-1)).sum((0, 2))
        return cross_entropy, cross_entropy


def _combine(prediction: Tensor, reduction: Reduction) -> Tensor:
    return prediction.amin(0) if reduction == "min" else prediction.mean(0)
