"""The objective of a probabilistic dynamics model (Chua et al. 2018, PETS)."""

from torch import Tensor
from torch.nn.functional import softplus


def gaussian_nll(mean: Tensor, log_variance: Tensor, target: Tensor) -> Tensor:
    """Return twice the negative log-likelihood of each element, less its constant (equation 1)."""
    return (mean - target).square() * (-log_variance).exp() + log_variance


def bound_log_variance(log_variance: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """Clamp a log-variance softly, so that the bounds get gradients too (appendix A.1)."""
    return low + softplus(high - softplus(high - log_variance) - low)
