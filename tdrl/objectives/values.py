"""What a critic's outputs mean: a plain value, quantiles, or a categorical distribution.

A prediction is [N critics, B rows, Q outputs]; rewards and discounts are [B, 1].
"""

from typing import Literal

import torch
from torch import Tensor, nn

from tdrl.functional import categorical_projection, quantile_huber_loss, truncate_quantiles

Reduction = Literal["min", "mean"]


class Values(nn.Module):
    """The meaning of a critic's outputs. Subclass it to train critics of another kind.

    A prediction has shape [members, batch, outputs].
    """

    def for_policy(self, prediction: Tensor) -> Tensor:
        """Return the value that the actor maximises, [batch]."""
        raise NotImplementedError

    def regress(
        self, prediction: Tensor, next_prediction: Tensor, reward: Tensor, discount: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return each row's loss towards `reward + discount * next`, and its replay priority.

        Args:
            prediction: The critics' outputs for the steps.
            next_prediction: The target critics' outputs for the next observations and actions.
            reward: Shape [batch, 1], with any entropy bonus. For n-step rows, a discounted sum.
            discount: Shape [batch, 1]. Zero after a termination, but not after a time limit.

        Returns:
            Two tensors of shape [batch].
        """
        raise NotImplementedError


class ScalarValues(Values):
    """Each critic gives one value, which is trained by its squared error.

    Args:
        target: How the critics are combined in targets: by their "min" or their "mean".
        policy: How they are combined for the actor.
    """

    def __init__(self, target: Reduction, policy: Reduction) -> None:
        super().__init__()
        if not {target, policy} <= {"min", "mean"}:
            raise ValueError(f"Critics are combined by 'min' or 'mean', not {target!r}.")
        self.target, self.policy = target, policy

    def for_policy(self, prediction: Tensor) -> Tensor:
        """Return the combined value, [batch]."""
        return _combine(prediction, self.policy).squeeze(-1)

    def regress(
        self, prediction: Tensor, next_prediction: Tensor, reward: Tensor, discount: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the squared errors summed over critics, and the mean absolute error."""
        error = prediction - (reward + discount * _combine(next_prediction, self.target))
        return error.square().sum((0, 2)), error.abs().mean((0, 2))


class TruncatedQuantiles(Values):
    """Each critic gives quantiles of the return (Kuznetsov et al. 2020, section 3).

    Args:
        drop_per_critic: The pooled targets lose this many of their largest for each critic.
    """

    def __init__(self, drop_per_critic: int = 2) -> None:
        super().__init__()
        self.drop_per_critic = drop_per_critic

    def for_policy(self, prediction: Tensor) -> Tensor:
        """Return the mean of all quantiles, [batch], without truncation."""
        return prediction.mean((0, 2))

    def regress(
        self, prediction: Tensor, next_prediction: Tensor, reward: Tensor, discount: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the quantile Huber loss, which is also the priority."""
        if not 0 <= self.drop_per_critic < prediction.shape[-1]:
            raise ValueError(
                f"Cannot drop {self.drop_per_critic} of {prediction.shape[-1]} quantiles."
            )
        targets = reward + discount * truncate_quantiles(next_prediction, self.drop_per_critic)
        loss = quantile_huber_loss(prediction, targets)
        return loss, loss


class CategoricalValues(Values):
    """Each critic gives logits over fixed returns, as in C51 (Bellemare et al. 2017) and D4PG.

    There are `atoms` returns, evenly spaced from `low` to `high`.
    """

    support: Tensor

    def __init__(self, low: float, high: float, atoms: int = 51) -> None:
        super().__init__()
        if not (low < high and atoms > 1):
            raise ValueError(f"A support needs low < high and 2 atoms, not {(low, high, atoms)}.")
        self.register_buffer("support", torch.linspace(low, high, atoms))

    def for_policy(self, prediction: Tensor) -> Tensor:
        """Return the expected return, [batch], averaged over critics."""
        return (prediction.softmax(-1) * self.support).sum(-1).mean(0)

    def regress(
        self, prediction: Tensor, next_prediction: Tensor, reward: Tensor, discount: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the cross-entropy with the projected target, which is also the priority."""
        positions = reward + discount * self.support
        target = categorical_projection(
            next_prediction.softmax(-1).mean(0), positions, self.support
        )
        cross_entropy = -(target * prediction.log_softmax(-1)).sum((0, 2))
        return cross_entropy, cross_entropy


def _combine(prediction: Tensor, reduction: Reduction) -> Tensor:
    return prediction.amin(0) if reduction == "min" else prediction.mean(0)
