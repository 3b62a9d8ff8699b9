"""Return and cost over training: the mean of each experiment's seeds, and their range."""

from typing import Any, Literal

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from tdrl.errors import TdrlError
from tdrl.results.runs import Experiment

_MAX_COLUMNS = 3


def plot_experiments(group: list[Experiment], x: Literal["frames", "minutes"] = "frames") -> Figure:
    """Draw a panel for each env's return against `x`, and one for its cost if it has any."""
    panels = [
        (env, what)
        for env in dict.fromkeys(each.env for each in group)
        for what in ("return", "cost")
        if any(band(each, what, x) for each in group if each.env == env)
    ]
    if not panels:
        raise TdrlError("These runs have logged no return yet, so there is nothing to plot.")
    columns = 2 if len(panels) == 4 else min(len(panels), _MAX_COLUMNS)
    rows = -(-len(panels) // columns)
    figure = Figure(figsize=(4.6 * columns, 3.4 * rows), dpi=110, layout="constrained")
    colors = {label: f"C{n}" for n, label in enumerate(dict.fromkeys(each.label for each in group))}
    for index, (env, what) in enumerate(panels, 1):
        axes, own = figure.add_subplot(rows, columns, index), [e for e in group if e.env == env]
        lines = {}
        for each in own:
            if found := band(each, what, x):
                places, values = found
                style: dict[str, Any] = {"color": colors[each.label]}
                axes.fill_between(places, values.min(0), values.max(0), alpha=0.2, lw=0, **style)
                (line,) = axes.plot(
                    places, values.mean(0), marker="." * (len(places) < 30), **style
                )
                lines[f"{each.label}, {len(values)} seed{'s' * (len(values) > 1)}"] = line
                if what == "cost" and each.settings.get("cost_limit"):
                    axes.axhline(sum(each.settings["cost_limit"]), color="gray", ls="--", lw=1)
        offline = all(_is_offline(each.runs[0].config) for each in own)
        axes.set(xlabel="updates" if offline and x == "frames" else x, ylabel=what)
        axes.set_title(env, parse_math=False)
        for text in axes.legend(lines.values(), lines, frameon=False, fontsize=8).get_texts():
            text.set_parse_math(False)
        if x == "frames":
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.grid(alpha=0.3)
    return figure


def band(experiment: Experiment, what: str, x: str) -> tuple[np.ndarray, np.ndarray] | None:
    """Return an experiment's curves over the stretch that all of its seeds have covered.

    They are of the evaluations, or of the training episodes if each run has at most one evaluation.

    Args:
        what: "return" or "cost".
        x: "frames" or "minutes".

    Returns:
        The places, of shape [points], and the values there, of shape [seeds, points]; or None if
        nothing was logged.
    """
    runs, against = experiment.finished or experiment.runs, "step" if x == "frames" else "time"
    evaluations, episodes = (
        [run.curve(f"{kind}/{what}", against) for run in runs] for kind in ("eval", "train")
    )
    chosen = evaluations if max(map(len, evaluations)) > 1 or not any(episodes) else episodes
    curves = [np.array(points, float).T for points in chosen if points]
    if not curves:
        return None
    first, last = max(curve[0, 0] for curve in curves), min(curve[0, -1] for curve in curves)
    places = np.unique(np.concatenate([curve[0] for curve in curves]).clip(first, max(first, last)))
    values = np.array([np.interp(places, *curve) for curve in curves])
    return places / (1 if x == "frames" else 60), values


def _is_offline(config: dict[str, Any]) -> bool:
    return bool(
        config.get("offline", config["algorithm"] in ("iql", "td3bc"))
    )  # version 1 lacks it
