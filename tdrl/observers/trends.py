"""A run's metrics so far, in a summary whose size grows with the logarithm of its steps."""

import math
import statistics
from collections.abc import Iterable, Mapping
from itertools import pairwise
from typing import Any

_SPAN_GROWTH = 1.1


class Trends:
    """The mean of each metric over spans of steps, which each end a tenth later than the last.

    Attributes:
        step: That of the latest row.
    """

    def __init__(self, rows: Iterable[Mapping[str, Any]] = ()) -> None:
        self.step = 0
        self._sums: dict[str, dict[int, list[float]]] = {}
        for row in rows:
            self.add(row["step"], row)

    def __contains__(self, name: str) -> bool:
        return name in self._sums

    def add(self, step: int, values: Mapping[str, Any]) -> bool:
        """Take in a row, and tell whether it begins a span."""
        span, before, self.step = _span(step), _span(self.step), step
        for name, value in values.items():
            if isinstance(value, int | float) and math.isfinite(value):
                entry = self._sums.setdefault(name, {}).setdefault(span, [0.0, 0])
                entry[0] += value
                entry[1] += 1
        return span > before

    def series(self, name: str, since: float = 0.0, until: float = 1.0) -> list[float]:
        """Return a metric's mean in each span between these shares of the steps so far."""
        first, last = _span(since * self.step), _span(until * self.step)
        spans = self._sums.get(name, {}).items()
        return [total / count for span, (total, count) in spans if first <= span <= last]

    def table(self, *names: str, since: float = 0.0, until: float = 1.0) -> list[list[float]]:
        """Return the means of these metrics for each such span that has them all."""
        columns = [self._sums.get(name, {}) for name in names]
        spans = range(_span(since * self.step), _span(until * self.step) + 1)
        whole = (span for span in spans if all(span in column for column in columns))
        return [[column[span][0] / column[span][1] for column in columns] for span in whole]

    def latest(self, name: str, default: float = math.nan) -> float:
        """Return a metric's mean in the last span that has it."""
        return [default, *self.series(name)][-1]

    def has_risen(self, name: str) -> bool:
        """Tell whether a metric has gained more than its noise, and has kept half of its gain."""
        if len(values := self.series(name)) < 2:
            return False
        steps = [abs(after - before) for before, after in pairwise(values)]
        noise = statistics.median_low(steps) if len(steps) > 3 else 0.1 * abs(values[0])
        gain = statistics.fmean(self.series(name, since=0.8) or values[-1:]) - values[0]
        return gain > max(3 * noise, (max(values) - values[0]) / 2)


def _span(step: float) -> int:
    return int(math.log(max(step, 1), _SPAN_GROWTH))
