"""Stateless maths on tensors."""

from tdrl.functional.distributions import bound_log_variance, gaussian_nll, tanh_gaussian_sample
from tdrl.functional.trust_region import conjugate_gradient
from tdrl.functional.value_distributions import (
    categorical_projection,
    quantile_huber_loss,
    truncate_quantiles,
)

__all__ = [
    "bound_log_variance",
    "categorical_projection",
    "conjugate_gradient",
    "gaussian_nll",
    "quantile_huber_loss",
    "tanh_gaussian_sample",
    "truncate_quantiles",
]
