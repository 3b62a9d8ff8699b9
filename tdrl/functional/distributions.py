"""Distributions of actions, and of the predictions of a dynamics model."""

import math

from torch import Tensor
from torch.distributions import Distribution
from torch.nn.functional import softplus


def tanh_gaussian_sample(mean: Tensor, log_std: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """Return a squashed Gaussian sample and its log-density (Haarnoja et al. 2018, appendix C).

    Args:
        mean: Shape [..., actions], before tanh.
        log_std: Shape [..., actions].
        noise: Shape [..., actions], drawn from a standard normal.

    Returns:
        The sample in [-1, 1], [..., actions], and its log-density, [...].
    """
    unsquashed = mean + log_std.exp() * noise
    gaussian = -0.5 * noise.square() - log_std - 0.5 * math.log(2 * math.pi)
    # log(1 - tanh(u)^2), in a form that stays exact where tanh(u) rounds to 1.
    log_slope = 2 * (math.log(2) - unsquashed - softplus(-2 * unsquashed))
    return unsquashed.tanh(), (gaussian - log_slope).sum(-1)


def entropy(distribution: Distribution) -> Tensor:
    """Return the entropy, [batch]; or its estimate from one sample, if it has no closed form."""
    try:
        return distribution.entropy()
    except NotImplementedError:
        return -distribution.log_prob(distribution.rsample())


def gaussian_nll(mean: Tensor, log_variance: Tensor, target: Tensor) -> Tensor:
    """Return twice each negative log-likelihood, less its constant (Chua et al. 2018, eq. 1)."""
    return (mean - target).square() * (-log_variance).exp() + log_variance


def bound_log_variance(log_variance: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """Clamp softly, so that the bounds get gradients too (Chua et al. 2018, appendix A.1)."""
    return low + softplus(high - softplus(high - log_variance) - low)
