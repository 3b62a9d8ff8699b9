"""Maths of critics that predict a distribution of returns.

Shapes: N critics, B rows, Q quantiles or atoms per critic, T target samples.
"""

import torch
from torch import Tensor


def truncate_quantiles(quantiles: Tensor, drop_per_critic: int) -> Tensor:
    """Pool all critics' quantiles and drop the largest (Kuznetsov et al. 2020, section 3.1).

    It maps [N, B, Q] to [B, N * (Q - drop_per_critic)], in ascending order.
    """
    critics, rows, count = quantiles.shape
    pooled = quantiles.transpose(0, 1).reshape(rows, critics * count)
    return pooled.sort(-1).values[:, : critics * (count - drop_per_critic)]


def quantile_huber_loss(quantiles: Tensor, targets: Tensor) -> Tensor:
    """Return the quantile regression loss with a Huber threshold of 1 (Dabney et al. 2018,
    equation 10), [B], as the mean over critics, quantiles and targets.

    Args:
        quantiles: Shape [N, B, Q].
        targets: Shape [B, T].
    """
    count = quantiles.shape[-1]
    levels = (torch.arange(count, device=quantiles.device, dtype=quantiles.dtype) + 0.5) / count
    error = targets[:, None, :] - quantiles[..., None]
    # With the slope held fixed, the product below has Huber's value and Huber's gradient, and
    # its backward pass over the N * B * Q * T pairs is a single multiplication.
    slope = error.detach().clamp(-1, 1)
    weight = torch.where(slope < 0, 1 - levels[:, None], levels[:, None])
    return (weight * slope * (error - 0.5 * slope)).mean(-1).mean((0, 2))


def categorical_projection(probabilities: Tensor, positions: Tensor, support: Tensor) -> Tensor:
    """Share each mass between the two nearest atoms (Bellemare et al. 2017, equation 7).

    Args:
        probabilities: Shape [B, T].
        positions: Shape [B, T]. The return at which each mass lies.
        support: Shape [Q]. The atoms, evenly spaced.

    Returns:
        The mass of each atom, [B, Q].
    """
    spacing = (support[-1] - support[0]) / (len(support) - 1)
    distance = positions.clamp(support[0], support[-1])[:, None, :] - support[:, None]
    return ((1 - distance.abs() / spacing).clamp(min=0) * probabilities[:, None, :]).sum(-1)
