"""`curves.png`."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from tdrl.observers.metrics import Outline
from tdrl.pictures import save_picture

_PANELS = {
    "Return": {"train/return": "training", "eval/return": "evaluation"},
    "Cost": {"train/cost": "training", "eval/cost": "evaluation"},
    "Value": {"eval/value_estimate": "critic", "eval/value_monte_carlo": "Monte Carlo"},
    "Critic loss": {"train/loss_qvalue": "critic", "train/loss_critic": "critic"},
}


def plot_curves(rows: Iterable[Mapping[str, Any]], title: str, unit: str, path: Path) -> None:
    """Draw the rows of a log to `path`, against steps that are labelled `unit`."""
    from matplotlib.figure import Figure  # slow to import, and needed only at the end
    from matplotlib.ticker import EngFormatter

    outline = Outline(rows)
    panels = {name: lines for name, lines in _PANELS.items() if lines.keys() & outline.names}
    panels = panels or {"Return": {}}
    figure = Figure(figsize=(4.2 * len(panels), 3.4), dpi=120, layout="constrained")
    figure.suptitle(title, parse_math=False)
    for index, (name, lines) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(1, len(panels), index, title=name, xlabel=unit)
        for key, label in lines.items():
            points = [(step, value) for step, _, value in outline.points(key)]
            if points:
                marker = "." if len(points) < 40 else None
                axes.plot(*zip(*points, strict=True), label=label, marker=marker)
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.grid(alpha=0.3)
        if len(axes.lines) > 1:
            axes.legend(frameon=False)
    save_picture(figure, Path(path))
