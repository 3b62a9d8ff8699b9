"""Solving with a matrix that is known only by its products."""

from collections.abc import Callable

import torch
from torch import Tensor


def conjugate_gradient(product: Callable[[Tensor], Tensor], b: Tensor, steps: int) -> Tensor:
    """Solve A x = b approximately, for a symmetric positive definite A, and return x.

    Args:
        product: It maps a vector v of shape [N] to A v.
        b: Shape [N].
        steps: The most iterations to take.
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
