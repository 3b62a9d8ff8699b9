"""Discounted sums, and other work along consecutive steps."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

Array = TypeVar("Array", np.ndarray, Tensor)

_COMPARED_AT_A_TIME = 1 << 22  # numbers, so that a rollout's pictures need no temporary as large


def discounted_sums(terms: Array, decays: Array) -> Array:
    """Solve sums[t] = terms[t] + decays[t] * sums[t + 1] in the place of `terms`, [time, ...].

    Each pass doubles the steps that a sum spans (Hillis and Steele 1986), so 1,024 steps take ten.
    """
    span, decays = 1, decays[: len(terms) - 1]
    while span < len(terms):
        terms[:-span] += decays * terms[span:]
        decays, span = decays[:-span] * decays[span:], 2 * span
    return terms


def running_sums(terms: np.ndarray, decays: np.ndarray) -> None:
    """Solve sums[t] = terms[t] + decays[t - 1] * sums[t - 1] in `terms`, [envs, time, ...]."""
    discounted_sums(terms.swapaxes(0, 1)[::-1], decays.swapaxes(0, 1)[-2::-1])


def now_and_next(
    compute: Callable[..., Tensor], before: Sequence[Tensor], after: Sequence[Tensor], ndim: int
) -> tuple[Tensor, Tensor]:
    """Compute rows for steps and for their outcomes, which are mostly what the next step sees.

    Args:
        compute: Takes each entry as [rows, ...], and computes each row by itself.
        before: The entries of steps, whose first `ndim` dimensions end with time.
        after: The same entries after each step.
    """
    batch = before[0].shape[:ndim]
    pairs = [
        (x.flatten(0, ndim - 1), y.flatten(0, ndim - 1)) for x, y in zip(before, after, strict=True)
    ]
    differs = torch.zeros(batch.numel(), dtype=torch.bool, device=before[0].device)
    differs[-1] = True
    for x, y in pairs:
        rows = max(_COMPARED_AT_A_TIME // max(x[0].numel(), 1), 1)
        parts = (each.split(rows) for each in (differs[:-1], y[:-1], x[1:]))
        for found, outcome, seen in zip(*parts, strict=True):
            found.logical_or_((outcome != seen).flatten(1).any(1))
    extra = differs.nonzero()[:, 0]
    now, others = compute(*(x for x, _ in pairs)), compute(*(y[extra] for _, y in pairs))
    following = now.roll(-1, 0).index_copy_(0, extra, others)
    return now.unflatten(0, batch), following.unflatten(0, batch)
