"""Solving with a matrix that is known only by its products."""

from collections.abc import Callable

import torch
from torch import Tensor


def conjugate_gradient(product: Callable[[Tensor], Tensor], b: Tensor, steps: int) -> Tensor:
    """Approximately x with A x = b, for a symmetric positive definite A.

    `product(v)` is A v; all vectors are [N].
    """
    x, residual, direction = torch.zeros_like(b), b, b
    error = first_error = b @ b
    for _ in range(steps):
        if error <= 1e-12 * first_error:
            break
        curved = product(direction)
        length = error / (direction @ curved)
        x, residual = x + length * direction, residual - length * curved
        error, previous = residual @ residual, error
        direction = residual + error / previous * direction
    return x
