"""Metrics over training: the mean of each experiment's seeds, and its interval."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from tdrl.errors import TdrlError
from tdrl.results.experiments import Experiment
from tdrl.results.panels import COLORS, color, label, panels
from tdrl.results.statistics import mean_curve

_MAX_PLACES = 500


class Band(NamedTuple):
    """An experiment's curves of a metric, at the same places for each seed."""

    places: np.ndarray  # [points]
    values: np.ndarray  # [seeds, points]
    of_training: bool


class _Line(NamedTuple):
    experiment: Experiment
    band: Band
    legend: str


def plot_experiments(
    group: list[Experiment], x: str = "frames", metrics: Sequence[str] = ("return", "cost")
) -> Figure:
    """Draw a panel for each env and each of the `metrics` that it has, against frames or minutes.

    A panel has no more lines than there are colours. The others go on in further panels with the
    same axes.
    """
    found: list[tuple[str, str, list[_Line]]] = []
    for env in dict.fromkeys(each.env for each in group):
        for what in metrics:
            lines = _lines([each for each in group if each.env == env], what, x)
            found += [(env, what, lines[n : n + COLORS]) for n in range(0, len(lines), COLORS)]
    if not found:
        raise TdrlError(f"These runs have logged no {metrics[0]} yet, so there is nothing to plot.")
    legends = [[line.legend for line in lines] for *_, lines in found]
    figure = panels([env for env, *_ in found], legends)
    labels = list(dict.fromkeys(each.label for each in group))
    first: dict[tuple[str, str], Axes] = {}
    for axes, (env, what, lines) in zip(figure.axes, found, strict=True):
        if (like := first.setdefault((env, what), axes)) is not axes:
            axes.sharex(like)
            axes.sharey(like)
        _draw(axes, lines, what, x, labels)
    return figure


def band(experiment: Experiment, what: str, x: str) -> Band | None:
    """Return an experiment's curves over the stretch that all of its seeds have covered.

    Args:
        what: A key of the log, or a key's part after `eval/` and `train/`. That stands for the
            evaluations, or for training if each run has at most one evaluation.
    """
    runs = experiment.scored or experiment.seeds
    exact, evaluations, episodes = (
        [run.outline.points(kind + what) for run in runs] for kind in ("", "eval/", "train/")
    )
    of_training = not any(exact) and max(map(len, evaluations)) < 2 and any(episodes)
    chosen = exact if any(exact) else episodes if of_training else evaluations
    against = 0 if x == "frames" else 1
    curves = [np.array(points, float).T[[against, 2]] for points in chosen if points]
    if not curves:
        return None
    first, last = max(curve[0, 0] for curve in curves), min(curve[0, -1] for curve in curves)
    places = np.unique(np.concatenate([curve[0] for curve in curves]).clip(first, max(first, last)))
    places = places[np.unique(np.linspace(0, len(places) - 1, _MAX_PLACES).round().astype(int))]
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
        lines.append(_Line(each, found, ", ".join(words)))
    return lines


def _draw(axes: Axes, lines: list[_Line], what: str, x: str, labels: list[str]) -> None:
    drawn = []
    for index, (each, (places, values, _), _) in enumerate(lines):
        own, (mean, low, high) = color(each.label, index, labels), mean_curve(values)
        axes.fill_between(places, low, high, alpha=0.2, lw=0, color=own)
        drawn += axes.plot(places, mean, marker="." if len(places) < 30 else "", color=own)
        if what.split("/")[-1] == "cost" and each.settings.get("cost_limit"):
            axes.axhline(sum(each.settings["cost_limit"]), color="gray", ls="--", lw=1)
    offline = all(_is_offline(line.experiment.runs[0].config) for line in lines)
    y = f"{what} in training" if all(line.band.of_training for line in lines) else what
    label(axes, "updates" if offline and x == "frames" else x, y, drawn, [n.legend for n in lines])
    if x == "frames":
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))


def _is_offline(config: dict[str, Any]) -> bool:
    in_version_1 = config["algorithm"] in ("iql", "td3bc")
    return bool(config.get("offline", in_version_1))
