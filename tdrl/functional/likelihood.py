"""The objective of a probabilistic dynamics model (Chua et al. 2018, PETS)."""

from torch import Tensor
from torch.nn.functional import softplus


def gaussian_nll(mean: Tensor, log_variance: Tensor, target: Tensor) -> Tensor:
    """Equation 1, per element: twice the negative log-likelihood, less its constant."""
    return (mean - target).square() * (-log_variance).exp() + log_variance


def bound_log_variance(log_variance: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """Appendix A.1: a soft clamp, through which the bounds get gradients too."""
    return low + softplus(high - softplus(high - log_variance) - low)
