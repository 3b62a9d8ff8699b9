"""Estimates with 95% intervals."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

_RESAMPLES = 5_000


class Estimate(NamedTuple):
    """A value with its 95% interval. `low` and `high` are None if there was only one sample."""

    value: float
    low: float | None = None
    high: float | None = None

    def __str__(self) -> str:
        low, high = self.low, self.high
        interval = "" if low is None or high is None else f" ({number(low)} to {number(high)})"
        return number(self.value) + interval


def number(value: float) -> str:
    """Format a number for a table: whole from 100 up, and with three digits below."""
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def mean_with_interval(values: Sequence[float]) -> Estimate:
    """Return the mean of `values`, with its interval by Student's t."""
    from scipy import stats  # a second to import, which training should not wait for

    mean = float(np.mean(values))
    if len(values) < 2:
        return Estimate(mean)
    half = float(stats.t.ppf(0.975, len(values) - 1) * stats.sem(values))
    return Estimate(mean, mean - half, mean + half)


def interquartile_mean(tasks: Sequence[Sequence[float]]) -> Estimate:
    """Return the mean of the middle half of all scores (Agarwal et al. 2021).

    Args:
        tasks: For each task, the score of each run. The interval comes from a bootstrap that
            redraws the runs within each task.
    """
    from scipy import stats

    value = float(stats.trim_mean(np.concatenate(tasks), 0.25))
    if min(map(len, tasks)) < 2:
        return Estimate(value)
    generator = np.random.default_rng(0)
    ordered = sorted(map(sorted, tasks))  # so that the order of the runs changes nothing
    drawn = np.hstack([generator.choice(scores, (_RESAMPLES, len(scores))) for scores in ordered])
    return Estimate(
        value, *np.percentile(stats.trim_mean(drawn, 0.25, axis=1), [2.5, 97.5]).tolist()
    )
