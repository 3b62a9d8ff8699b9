"""Figures made of panels of one size, each with its legend below it."""

import textwrap
from collections.abc import Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from tdrl.results.labels import shortened

COLORS = 10
DPI = 110
_MAX_COLUMNS = 3
_LEGEND_WIDTH = 60  # characters
_PANEL_INCHES, _LEGEND_LINE_INCHES = (4.6, 3.2), 0.17


def panels(titles: Sequence[str], legends: Sequence[Sequence[str]]) -> Figure:
    """Return a figure with axes for each title, and with room for the legend of each."""
    columns = 2 if len(titles) == 4 else min(len(titles), _MAX_COLUMNS)
    text_lines = [sum(_wrapped(text).count("\n") + 1 for text in texts) for texts in legends]
    heights = []
    for first in range(0, len(titles), columns):
        legend = _LEGEND_LINE_INCHES * (max(text_lines[first : first + columns]) + 1)
        heights.append(_PANEL_INCHES[1] + legend)
    width, height = _PANEL_INCHES[0] * columns, sum(heights)
    figure = Figure(figsize=(width, height), dpi=DPI)
    for index, title in enumerate(titles):
        row, column = divmod(index, columns)
        left, top = column * _PANEL_INCHES[0], height - sum(heights[:row])
        place = ((left + 0.85) / width, (top - 2.7) / height, 3.55 / width, 2.35 / height)
        axes = figure.add_axes(place)
        axes.set_title(shortened(title, 40), parse_math=False)
        axes.grid(alpha=0.3)
    return figure


def label(axes: Axes, x: str, y: str, drawn: Sequence[Any], texts: Sequence[str]) -> None:
    """Name a panel's axes and what is drawn in it. No text is read as maths."""
    axes.set_xlabel(shortened(x, 45), parse_math=False)
    axes.set_ylabel(shortened(y, 32), parse_math=False)
    below: dict[str, Any] = {"loc": "upper left", "bbox_to_anchor": (-0.18, -0.2)}
    # A legend would drop the names that start with an underscore.
    legend = axes.legend(drawn, ["."] * len(drawn), frameon=False, fontsize=8, **below)
    for own, text in zip(legend.get_texts(), texts, strict=True):
        own.set(text=_wrapped(text), parse_math=False)


def color(name: str, index: int, names: Sequence[str]) -> str:
    """Return the colour of a panel's line. Each of a few `names` has its own in all figures."""
    return f"C{names.index(name) if len(names) <= COLORS else index}"


def _wrapped(text: str) -> str:
    return textwrap.fill(text, _LEGEND_WIDTH)
