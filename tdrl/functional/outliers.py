"""Telling wild values, such as a sensor's glitches, from the tail of ordinary ones."""

import numpy as np

GAP = 16.0
"""A lone value is wild if it is more than this many times the size of all others."""


def largest_ordinary(
    sizes: np.ndarray, *, growth: float = 2.0, support: int = 0, floor: float = 0.0
) -> np.ndarray:
    """Return the largest size that is not wild, in each column of `sizes` [ranks, ...].

    The k largest are wild if a gap of a factor GAP * growth^(k - 1) lies below them, with at
    least k + `support` sizes other than 0 below that. So a heavy tail has no wild values, and
    nor has a signal that is 0 except for rare events.

    Args:
        sizes: Sorted from the largest down.
        growth: Above 1, what recurs often enough is ordinary at any size.
        floor: A size that is known to be ordinary.
    """
    k = np.arange(1, len(sizes)).reshape(-1, *[1] * (sizes.ndim - 1))
    has_gap = sizes[:-1] > GAP * growth ** (k - 1) * np.maximum(sizes[1:], floor)
    is_wild = has_gap & ((sizes > 0).sum(0) >= 2 * k + support)
    largest: np.ndarray = np.take_along_axis(sizes, (k * is_wild).max(0, initial=0)[None], 0)[0]
    return largest


def wild_entries(rows: np.ndarray) -> np.ndarray:
    """Mark the entries of [rows, features] that are far from the rest of their column."""
    columns, tail = rows.T.copy(), len(rows) // 4 + 1
    columns.sort()
    top, bottom = (end[:, :tail].T.astype(np.float64, "C") for end in (columns[:, ::-1], columns))
    low, high = bottom[-1], top[-1]
    above = largest_ordinary(top - low, growth=1, support=3)
    below = largest_ordinary(high - bottom, growth=1, support=3)
    if (top[0] - low <= above).all() and (high - bottom[0] <= below).all():  # nearly always
        return np.zeros(rows.shape, bool)
    wild: np.ndarray = (rows - low > above) | (high - rows > below)
    return wild
