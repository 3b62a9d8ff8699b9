"""Figures of final scores: estimates side by side, performance profiles, and sweeps."""

import json
import textwrap
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from tdrl.results.comparisons import Improvement, Scores
from tdrl.results.labels import shortened, spelled
from tdrl.results.panels import DPI, color, label, panels
from tdrl.results.statistics import Estimate, performance_profile
from tdrl.results.sweeps import MAX_VALUES, Sweep, order

_THRESHOLDS, _MAX_TICKS = 400, 8
_LOG_AXIS_RATIO = 20


def plot_estimates(rows: Sequence[tuple[str, Estimate]], what: str) -> Figure:
    """Draw each named estimate with its interval."""
    names = [textwrap.fill(shortened(name, 120), 60) for name, _ in rows]
    lines = max(name.count("\n") + 1 for name in names)
    longest = max(len(line) for name in names for line in name.split("\n"))
    size = 3.8 + 0.075 * longest, 0.8 + len(rows) * (0.12 + 0.14 * lines)
    figure = Figure(figsize=size, dpi=DPI, layout="constrained")
    axes = figure.add_subplot(ylim=(len(rows) - 0.5, -0.5))
    axes.set_xlabel(textwrap.fill(what, 45), parse_math=False)
    values, errors = _with_errors([estimate for _, estimate in rows])
    axes.errorbar(values, range(len(rows)), xerr=errors, fmt="o", ms=5, capsize=3)
    axes.set_yticks(range(len(rows)), names, fontsize=8, parse_math=False)
    axes.grid(alpha=0.3)
    return figure


def plot_improvements(pairs: Sequence[Improvement]) -> Figure:
    """Draw the probability of improvement of each pair. A label that all have names the axis."""
    first, names = pairs[0], [f"{each.label} > {each.other}" for each in pairs]
    what = "probability of improvement"
    if len(pairs) > 1 and all(each.other == first.other for each in pairs):
        names, what = [each.label for each in pairs], f"probability of beating {first.other}"
    elif len(pairs) > 1 and all(each.label == first.label for each in pairs):
        names, what = [each.other for each in pairs], f"probability of losing to {first.label}"
    figure = plot_estimates(list(zip(names, (e.probability for e in pairs), strict=True)), what)
    figure.axes[0].axvline(0.5, color="gray", ls="--", lw=1)
    figure.axes[0].set_xlim(-0.03, 1.03)
    return figure


def plot_profiles(scores: Scores, what: str, labels: Sequence[str]) -> Figure:
    """Draw each label's share of runs above a threshold. All `labels` decide the colours."""
    every = np.concatenate([runs for own in scores.values() for runs in own.values()])
    margin = 0.03 * (np.ptp(every) or 1)
    thresholds = np.linspace(every.min() - margin, every.max() + margin, _THRESHOLDS)
    envs = list(next(iter(scores.values())))
    figure = panels([envs[0] if len(envs) == 1 else f"{len(envs)} envs"], [list(scores)])
    axes, drawn = figure.axes[0], []
    for index, (name, tasks) in enumerate(scores.items()):
        shares, low, high = performance_profile(list(tasks.values()), thresholds)
        own = color(name, index, labels)
        axes.fill_between(
            thresholds, low, high, alpha=min(0.15, 0.6 / len(scores)), lw=0, color=own
        )
        drawn += axes.plot(thresholds, shares, color=own)
    label(axes, f"{what} τ", "share of runs above τ", drawn, list(scores))
    return figure


def plot_sweeps(found: Sequence[Sweep]) -> Figure:
    """Draw the score against one setting, with a panel for each env and a line for each method."""
    by_env = {s.env: [each for each in found if each.env == s.env] for s in found}
    figure = panels(list(by_env), [[each.method for each in own] for own in by_env.values()])
    methods = list(dict.fromkeys(each.method for each in found))
    for axes, own in zip(figure.axes, by_env.values(), strict=True):
        places, drawn = _places(axes, [value for each in own for value in each.values]), []
        for index, sweep in enumerate(own):
            x = [places[json.dumps(value)] for value in sweep.values]
            at = zip(x, sweep.experiments, strict=True)
            dots = np.array([(place, each.score.value) for place, same in at for each in same])
            shade = color(sweep.method, index, methods)
            drawn += axes.plot(*dots.T, ".", color=shade, alpha=0.4)
            if len(x) <= MAX_VALUES:
                y, errors = _with_errors([best.score for best, *_ in sweep.experiments])
                drawn[-1] = axes.errorbar(x, y, errors, fmt="o-", ms=4, capsize=3, color=shade)[0]
        label(axes, own[0].setting, "return", drawn, [each.method for each in own])
    return figure


def _places(axes: Axes, values: list[Any]) -> dict[str, float]:
    """Set up the axis for a setting's values, and return the place of each by its JSON."""
    distinct = {json.dumps(value): value for value in sorted(values, key=order)}
    values = list(distinct.values())
    is_numeric = all(type(value) in (int, float) and np.isfinite(value) for value in values)
    places = values if is_numeric else list(range(len(values)))
    if is_numeric and 0 < values[0] <= values[-1] / _LOG_AXIS_RATIO:
        axes.set_xscale("log")
    gaps = np.diff(axes.xaxis.get_transform().transform(np.array(places, float)))
    if is_numeric and len(values) <= _MAX_TICKS and gaps.min() < gaps.sum() / _MAX_TICKS:
        axes.set_xscale("linear")  # such as 0.9, 0.99 and 0.999, which would fall on each other
        places, is_numeric = list(range(len(values))), False
    if not is_numeric or len(values) <= _MAX_TICKS:
        width = max(48 // len(values), 4)
        names = [textwrap.fill(shortened(spelled(value), 2 * width), width) for value in values]
        axes.set_xticks(places, names, fontsize=8, parse_math=False)
        axes.set_xticks([], minor=True)
    return dict(zip(distinct, places, strict=True))


def _with_errors(estimates: Sequence[Estimate]) -> tuple[np.ndarray, np.ndarray]:
    """The values, and how far their intervals reach below and above them; or NaN without one."""
    values, low, high = np.array(estimates, float).T
    return values, np.array([values - low, high - values]).clip(0)
