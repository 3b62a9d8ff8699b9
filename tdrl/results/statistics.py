"""Estimates with 95% intervals. Those over tasks follow Agarwal et al. (2021).

`tasks` always holds, for each task, the score of each run. Tasks may have different numbers of
runs. A bootstrap redraws the runs within each task, and gives the same interval every time.
"""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

Tasks = Sequence[Sequence[float]]
_RESAMPLES, _RESAMPLES_OF_CURVES = 5_000, 2_000


class Number(str):
    """The text of a table's cell that holds figures. `values` has them with all of their digits."""

    values: tuple[float | None, ...]

    def __new__(cls, text: str, *values: float | None) -> Self:
        cell = super().__new__(cls, text)
        cell.values = values
        return cell


class Estimate(NamedTuple):
    """A value with its 95% interval. `low` and `high` are None if there was only one sample."""

    value: float
    low: float | None = None
    high: float | None = None

    def __str__(self) -> str:
        low, high = self.low, self.high
        interval = "" if low is None or high is None else f" ({number(low)} to {number(high)})"
        return f"{number(self.value)}{interval}"

    @property
    def cell(self) -> Number:
        """The estimate as a table holds it."""
        return Number(str(self), *self)


class Curve(NamedTuple):
    """Values with a 95% interval at each point. It has no width where there was only one run."""

    values: np.ndarray
    low: np.ndarray
    high: np.ndarray


def number(value: float) -> Number:
    """Format a number for a table: whole from 100 up, and with three digits below."""
    is_whole = abs(value) >= 100 or isinstance(value, int)
    return Number(f"{value:,.0f}" if is_whole else f"{value:.3g}", value)


def mean_with_interval(values: Sequence[float]) -> Estimate:
    """Return the mean of `values`, with its interval by Student's t."""
    from scipy.special import stdtrit  # slow to import, though a fraction of scipy.stats

    mean = float(np.mean(values))
    if len(values) < 2:
        return Estimate(mean)
    error = np.std(values, ddof=1) / np.sqrt(len(values))
    half = float(stdtrit(len(values) - 1, 0.975) * error)
    return Estimate(mean, mean - half, mean + half)


def mean_curve(values: np.ndarray) -> Curve:
    """Return the mean of several runs' curves, [runs, points], with a bootstrap interval."""
    weights = _weights(np.random.default_rng(0), len(values), _RESAMPLES_OF_CURVES)
    return Curve(values.mean(0), *_interval(weights @ values))


def interquartile_mean(tasks: Tasks) -> Estimate:
    """Return the mean of the middle half of all scores."""
    value = float(_middle_mean(np.concatenate(tasks)))
    if min(map(len, tasks)) < 2:
        return Estimate(value)
    generator = np.random.default_rng(0)
    ordered = sorted(map(sorted, tasks))  # so that the order of the runs changes nothing
    drawn = np.hstack([generator.choice(scores, (_RESAMPLES, len(scores))) for scores in ordered])
    return Estimate(value, *_interval(_middle_mean(drawn)).tolist())


def performance_profile(tasks: Tasks, thresholds: Sequence[float] | np.ndarray) -> Curve:
    """Return the share of runs that score above each threshold, averaged over the tasks."""
    generator = np.random.default_rng(0)
    above = [np.greater.outer(scores, thresholds) * 1.0 for scores in sorted(map(sorted, tasks))]
    drawn = np.zeros((_RESAMPLES_OF_CURVES, len(thresholds)))
    for each in above:
        drawn += _weights(generator, len(each), _RESAMPLES_OF_CURVES) @ each
    return Curve(np.mean([each.mean(0) for each in above], 0), *_interval(drawn / len(tasks)))


def probability_of_improvement(tasks: Tasks, others: Tasks) -> Estimate:
    """Return the chance that a run beats one of `others` on a random task. A tie counts half.

    Both list the same tasks in the same order. The tasks need no common scale.
    """
    pairs = sorted(zip(map(sorted, tasks), map(sorted, others), strict=True))
    wins = [(np.sign(np.subtract.outer(ours, theirs)) + 1) / 2 for ours, theirs in pairs]
    value = float(np.mean([each.mean() for each in wins]))
    if min(min(each.shape) for each in wins) < 2:
        return Estimate(value)
    generator, drawn = np.random.default_rng(0), np.zeros(_RESAMPLES)
    for each in wins:
        ours, theirs = (_weights(generator, runs, _RESAMPLES) for runs in each.shape)
        drawn += (ours @ each * theirs).sum(1) / len(wins)
    return Estimate(value, *_interval(drawn).round(12).tolist())


def _weights(generator: np.random.Generator, runs: int, resamples: int) -> np.ndarray:
    """Each run's share in each resample, [resamples, runs]."""
    return generator.multinomial(runs, np.full(runs, 1 / runs), resamples if runs > 1 else 1) / runs


def _interval(drawn: np.ndarray) -> np.ndarray:
    return np.percentile(drawn, [2.5, 97.5], axis=0)


def _middle_mean(scores: np.ndarray) -> np.ndarray:
    count = scores.shape[-1]
    return np.sort(scores)[..., count // 4 : count - count // 4].mean(-1)
