"""What a run says and draws at its end."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tdrl.config.run_config import RunConfig
from tdrl.modules.saving.form import BEST_POLICY_FILE, POLICY_FILE
from tdrl.objectives import Constraint
from tdrl.observers.costs import verdict
from tdrl.observers.evaluation import Evaluator
from tdrl.observers.metrics import MetricsLog, read_metrics
from tdrl.observers.plot import plot_curves
from tdrl.observers.video import VideoObserver
from tdrl.protocols import Observer
from tdrl.run.folder import RunFolder

if TYPE_CHECKING:
    from tdrl.run.run import Run


class Summary(Observer):
    """Draws the learning curves, and prints the result and where everything is."""

    def __init__(self, evaluator: Evaluator, video: VideoObserver) -> None:
        self._evaluator, self._video = evaluator, video

    def on_finish(self, run: "Run[Any]") -> None:
        if run.team.rank:
            return
        unit, best = run.source.unit, self._evaluator.best
        with run.signals.at_once():
            draw_curves(run.config, run.folder, unit)
        evaluated = self._evaluator.step == run.step
        print(headline(f"{run.step:,} {unit}", run.metrics, evaluated, run.constraint, best))
        print(*list_files(run.folder, best is not None, self._video.final), sep="\n")


def draw_curves(config: RunConfig, folder: RunFolder, unit: str) -> None:
    """Write the run's `curves.png`, with `unit` as the name of its steps."""
    title = f"{config.name or config.algorithm} on {config.env_name}, seed {config.seed}"
    plot_curves(read_metrics(folder.metrics), title, unit, folder.curves)


def list_files(folder: RunFolder, has_best: bool, video: Path | str | None) -> list[str]:
    """Return a line for each of a run's products. `video` is its file, or why there is none."""
    places = {
        "policy": folder.path / POLICY_FILE,
        "best": has_best and folder.path / BEST_POLICY_FILE,
        "curves": folder.curves,
        "metrics": folder.metrics,
        "buffer": folder.buffer.exists() and folder.buffer,
        "video": video,
    }
    return [f"  {name:8}{where}" for name, where in places.items() if where]


def headline(
    progress: str,
    metrics: MetricsLog,
    evaluated: bool,
    constraint: Constraint | None,
    best: Mapping[str, float] | None,
) -> str:
    """Return the sentences that say how long a run trained, and how well it did.

    Args:
        progress: Its steps and their unit.
        metrics: Its log.
        evaluated: Whether the log's latest evaluation is of the final policy.
        constraint: Its cost limits, if it has any.
        best: Its best evaluation within those limits, if it has one.
    """
    minutes, seconds = divmod(round(metrics.seconds), 60)
    text = f"Trained for {progress} in {minutes} min {seconds} s."
    if evaluated:
        final = {key[5:]: value for key, value in metrics.latest.items() if key.startswith("eval/")}
        text += f" Return {final['return']:.1f}, with standard deviation {final['return_std']:.1f}."
        if constraint is not None:
            text += "\n" + verdict(constraint, final, best)
        elif "cost" in final:
            text += f" Cost {final['cost']:.1f}."
    return text
