"""Discounted sums over time."""

from typing import TypeVar

import numpy as np
from torch import Tensor

Array = TypeVar("Array", np.ndarray, Tensor)


def discounted_sums(terms: Array, decays: Array) -> Array:
    """Solve sums[t] = terms[t] + decays[t] * sums[t + 1] in the place of `terms`, [time, ...].

    Each pass doubles the steps that a sum spans (Hillis and Steele 1986), so 1,024 steps take ten.
    """
    span, decays = 1, decays[: len(terms) - 1]
    while span < len(terms):
        terms[:-span] += decays * terms[span:]
        decays, span = decays[:-span] * decays[span:], 2 * span
    return terms
