"""A policy and a controller over the values of an env's argument."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from tdrl.controllers import ControllerSource
from tdrl.errors import TdrlError
from tdrl.pictures import check_picture, plain_text, save_picture
from tdrl.results.evaluating import Comparison, compare
from tdrl.results.labels import shortened
from tdrl.results.panels import label, panels
from tdrl.results.runs import Result
from tdrl.secrecy import hidden, without_paths

Sweep = list[tuple[Any, Comparison]]
"""Each value of an argument, with what it gave."""
_COLORS = {"policy": "C0", "controller": "C1", "difference": "C2"}
_PLOTTED = "return", "cost", "success"


def sweep_env(
    run: Result | None,
    key: str,
    values: Sequence[Any],
    controller: ControllerSource = None,
    episodes: int = 20,
    **options: Any,
) -> Sweep:
    """Call `compare`, with its `options`, for each value of the env's argument `key`."""
    kwargs = dict(options.pop("env_kwargs", None) or {})
    if key in kwargs:
        raise TdrlError(f"{key} is both in --sweep and in --env-kwargs. Leave one of them out.")
    if not len(values):
        raise TdrlError(f"--sweep has no values for {key}.")
    return [
        (value, compare(run, controller, episodes, env_kwargs=kwargs | {key: value}, **options))
        for value in values
    ]


def plot_sweep(sweeps: Mapping[str, Sweep], key: str, path: str | os.PathLike[str]) -> Figure:
    """Draw the return, and any cost, success and paired difference, of each sweep by its title.

    The figure is saved to `path`, which ends in .png, .svg or .pdf.
    """
    check_picture(Path(path))
    found: list[tuple[str, str, list[str]]] = []
    for title, sweep in sweeps.items():
        for what in _PLOTTED:
            sides = [s for s in _COLORS if all(what in getattr(each, s) for _, each in sweep)]
            found += [(title, what, sides[:2])] if sides else []
            found += [(title, what, sides[2:])] if sides[2:] and what == "return" else []
    with plain_text():
        titles = [without_paths(title) for title, *_ in found]
        figure = panels(titles, [sides for *_, sides in found])
        for axes, (title, what, sides) in zip(figure.axes, found, strict=True):
            _draw(axes, sweeps[title], key, what, sides)
        save_picture(figure, Path(path))
    return figure


def _draw(axes: Axes, sweep: Sweep, key: str, what: str, sides: list[str]) -> None:
    values = [without_paths(hidden(value, key)) for value, _ in sweep]
    are_numbers = all(isinstance(v, int | float) and not isinstance(v, bool) for v in values)
    places = values if are_numbers else list(range(len(values)))
    if not are_numbers:
        axes.set_xticks(places, [shortened(str(value), 14) for value in values], parse_math=False)
    elif min(values) > 0 and max(values) >= 50 * min(values):
        axes.set_xscale("log")
    order, drawn = sorted(range(len(places)), key=places.__getitem__), []
    for side in sides:
        means = [getattr(sweep[index][1], side)[what] for index in order]
        errors = [0 if mean.high is None else mean.high - mean.value for mean in means]
        style: dict[str, Any] = {"fmt": "o-" if are_numbers else "o", "color": _COLORS[side]}
        x, y = [places[index] for index in order], [mean.value for mean in means]
        drawn.append(axes.errorbar(x, y, errors, capsize=3, markersize=4, **style))
    if sides == ["difference"]:
        axes.axhline(0, color="gray", ls="--", lw=1)
        sides = ["the policy less the controller"]
    label(axes, key, what, drawn, sides)
