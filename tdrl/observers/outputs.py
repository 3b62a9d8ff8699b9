"""What a run says and draws at its end."""

from collections.abc import Callable
from typing import Any

from tdrl.modules.saving.form import BEST_POLICY_FILE, POLICY_FILE
from tdrl.objectives import Constraint
from tdrl.observers.costs import verdict
from tdrl.observers.evaluation import Evaluator
from tdrl.observers.metrics import read_metrics
from tdrl.observers.plot import plot_curves
from tdrl.observers.video import VideoObserver
from tdrl.protocols import Observer, RunView


class Summary(Observer):
    """Draws the learning curves, and prints the result and where everything is.

    Args:
        constraint: The run's cost limits, if it has any.
        interruptible: Gives a context in which a signal stops the run at once.
    """

    def __init__(
        self,
        evaluator: Evaluator,
        video: VideoObserver,
        constraint: Constraint | None,
        interruptible: Callable[[], Any],
    ) -> None:
        self._evaluator, self._video = evaluator, video
        self._constraint, self._interruptible = constraint, interruptible

    def on_finish(self, run: RunView) -> None:
        if run.rank:
            return
        config, unit = run.config, "updates" if run.config.offline else "frames"
        title = f"{config.name or config.algorithm} on {config.env_name}, seed {config.seed}"
        curves = run.path / "curves.png"
        with self._interruptible():
            plot_curves(read_metrics(run.metrics.path), title, unit, curves)
        print(_length(run, unit) + self._result(run))
        places = {
            "policy": run.path / POLICY_FILE,
            "best": self._evaluator.best and run.path / BEST_POLICY_FILE,
            "curves": curves,
            "metrics": run.metrics.path,
            "buffer": (run.path / "buffer").exists() and run.path / "buffer",
            "video": self._video.final,
        }
        print(*(f"  {name:8}{where}" for name, where in places.items() if where), sep="\n")

    def _result(self, run: RunView) -> str:
        if self._evaluator.step != run.step:
            return ""
        final = {k[5:]: value for k, value in run.metrics.latest.items() if k.startswith("eval/")}
        text = f" Return {final['return']:.1f}, with standard deviation {final['return_std']:.1f}."
        if self._constraint is not None:
            return f"{text}\n{verdict(self._constraint, final, self._evaluator.best)}"
        return f"{text} Cost {final['cost']:.1f}." if "cost" in final else text


def _length(run: RunView, unit: str) -> str:
    minutes, seconds = divmod(round(run.metrics.seconds), 60)
    length = f"{run.step:,} {unit} in {minutes} min {seconds} s"
    if run.agent is None or getattr(run.agent.learner, "updates", None) != 0:
        return f"Trained for {length}."
    cause = f"the warm-up is {run.agent.warmup:,} frames" if run.agent.warmup else "too few"
    return f"Collected {length}, and made no update: {cause}."
