"""Return and cost over training: the mean of each experiment's seeds, and their range."""

import textwrap
from typing import Any, Literal, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from tdrl.errors import TdrlError
from tdrl.results.experiments import Experiment
from tdrl.results.labels import shortened

_MAX_COLUMNS, _COLORS = 3, 10
_LEGEND_WIDTH = 60  # characters
_PANEL_INCHES, _LEGEND_LINE_INCHES = (4.6, 3.2), 0.17


class Band(NamedTuple):
    """An experiment's curves, of its training episodes or else of its evaluations."""

    places: np.ndarray  # [points]
    values: np.ndarray  # [seeds, points]
    of_training: bool


class _Line(NamedTuple):
    experiment: Experiment
    band: Band
    legend: str


def plot_experiments(group: list[Experiment], x: Literal["frames", "minutes"] = "frames") -> Figure:
    """Draw each env's return against `x`, and its cost if it has any.

    A panel has its legend below it, and no more lines than there are colours. The others go on in
    further panels with the same axes.
    """
    panels: list[tuple[str, str, list[_Line]]] = []
    for env in dict.fromkeys(each.env for each in group):
        for what in ("return", "cost"):
            lines = _lines([each for each in group if each.env == env], what, x)
            panels += [(env, what, lines[n : n + _COLORS]) for n in range(0, len(lines), _COLORS)]
    if not panels:
        raise TdrlError("These runs have logged no return yet, so there is nothing to plot.")
    columns = 2 if len(panels) == 4 else min(len(panels), _MAX_COLUMNS)
    text_lines = [sum(line.legend.count("\n") + 1 for line in lines) for *_, lines in panels]
    heights = []
    for first in range(0, len(panels), columns):
        legend = _LEGEND_LINE_INCHES * (max(text_lines[first : first + columns]) + 1)
        heights.append(_PANEL_INCHES[1] + legend)
    figure = Figure(figsize=(_PANEL_INCHES[0] * columns, sum(heights)), dpi=110)
    labels = list(dict.fromkeys(each.label for each in group))
    shared: dict[tuple[str, str], Axes] = {}
    for index, (env, what, lines) in enumerate(panels):
        row, column = divmod(index, columns)
        width, height = figure.get_size_inches()
        left, top = column * _PANEL_INCHES[0], height - sum(heights[:row])
        place = ((left + 0.8) / width, (top - 2.7) / height, 3.6 / width, 2.35 / height)
        like = shared.get((env, what))
        axes = figure.add_axes(place, sharex=like, sharey=like)
        shared.setdefault((env, what), axes)
        axes.set_title(shortened(env, 40), parse_math=False)
        _draw(axes, lines, what, x, labels if len(labels) <= _COLORS else None)
    return figure


def band(experiment: Experiment, what: str, x: str) -> Band | None:
    """Return an experiment's curves over the stretch that all of its seeds have covered.

    They are of the evaluations, or of the training episodes if each run has at most one evaluation.
    """
    runs = experiment.scored or experiment.seeds
    evaluations, episodes = (
        [run.outline.points(f"{kind}/{what}") for run in runs] for kind in ("eval", "train")
    )
    of_training = max(map(len, evaluations)) < 2 and any(episodes)
    chosen, against = episodes if of_training else evaluations, 0 if x == "frames" else 1
    curves = [np.array(points, float).T[[against, 2]] for points in chosen if points]
    if not curves:
        return None
    first, last = max(curve[0, 0] for curve in curves), min(curve[0, -1] for curve in curves)
    places = np.unique(np.concatenate([curve[0] for curve in curves]).clip(first, max(first, last)))
    values = np.array([np.interp(places, *curve) for curve in curves])
    return Band(places / (1 if x == "frames" else 60), values, of_training)


def _lines(group: list[Experiment], what: str, x: str) -> list[_Line]:
    bands = [(each, found) for each in group if (found := band(each, what, x))]
    is_mixed = len({found.of_training for _, found in bands}) > 1
    lines = []
    for each, found in bands:
        count = len(found.values)
        words = [each.label, f"{count}\N{NO-BREAK SPACE}{'seed' if count == 1 else 'seeds'}"]
        if is_mixed and found.of_training:
            words.append("in training")
        lines.append(_Line(each, found, textwrap.fill(", ".join(words), _LEGEND_WIDTH)))
    return lines


def _draw(axes: Axes, lines: list[_Line], what: str, x: str, labels: list[str] | None) -> None:
    """With `labels`, each keeps its colour in all panels."""
    drawn = []
    for index, (each, (places, values, _), _) in enumerate(lines):
        color = f"C{labels.index(each.label) if labels else index}"
        axes.fill_between(places, values.min(0), values.max(0), alpha=0.2, lw=0, color=color)
        marker = "." if len(places) < 30 else ""
        drawn += axes.plot(places, values.mean(0), marker=marker, color=color)
        if what == "cost" and each.settings.get("cost_limit"):
            axes.axhline(sum(each.settings["cost_limit"]), color="gray", ls="--", lw=1)
    offline = all(_is_offline(line.experiment.runs[0].config) for line in lines)
    in_training = all(line.band.of_training for line in lines)
    axes.set_xlabel("updates" if offline and x == "frames" else x)
    axes.set_ylabel(f"{what} in training" if in_training else what)
    below: dict[str, Any] = {"loc": "upper left", "bbox_to_anchor": (-0.18, -0.2)}
    legend = axes.legend(drawn, ["."] * len(drawn), frameon=False, fontsize=8, **below)
    for text, line in zip(legend.get_texts(), lines, strict=True):
        text.set(text=line.legend, parse_math=False)
    if x == "frames":
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.grid(alpha=0.3)


def _is_offline(config: dict[str, Any]) -> bool:
    in_version_1 = config["algorithm"] in ("iql", "td3bc")
    return bool(config.get("offline", in_version_1))
