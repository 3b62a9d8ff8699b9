"""What a run says and draws at its end."""

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from tdrl.envs.probes.costs import costs_in
from tdrl.global_state import importing
from tdrl.modules.saving.form import BEST_POLICY_FILE, POLICY_FILE
from tdrl.objectives import Constraint
from tdrl.observers.evaluation import Evaluator
from tdrl.observers.metrics import Outline, read_metrics
from tdrl.observers.video import VideoObserver
from tdrl.pictures import save_picture
from tdrl.protocols import Observer, RunView

_PANELS = {
    "Return": {"train/return": "training", "eval/return": "evaluation"},
    "Cost": {"train/cost": "training", "eval/cost": "evaluation"},
    "Value": {"eval/value_estimate": "critic", "eval/value_monte_carlo": "Monte Carlo"},
    "Critic loss": {"train/loss_qvalue": "critic", "train/loss_critic": "critic"},
}


class Summary(Observer):
    """Draws the learning curves, and prints the result and where everything is.

    Args:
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
        if config.action_repeat > 1:
            held = "action" if config.controller is None else "correction"
            print(f"The policy was trained to hold each {held} for {config.action_repeat} frames.")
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
            return f"{text}\n{_verdict(self._constraint, final, self._evaluator.best)}"
        return f"{text} Cost {final['cost']:.1f}." if "cost" in final else text


def plot_curves(rows: Iterable[Mapping[str, Any]], title: str, unit: str, path: Path) -> None:
    """Draw the rows of a log to `path`, against steps that are labelled `unit`."""
    with importing():  # it is slow, and needed only at the end
        from matplotlib.figure import Figure
        from matplotlib.ticker import EngFormatter

    outline = Outline(rows)
    panels = {name: lines for name, lines in _PANELS.items() if lines.keys() & outline.names}
    panels = panels or {"Return": {}}
    figure = Figure(figsize=(4.2 * len(panels), 3.4), dpi=120)
    # Fixed margins, since a layout engine would draw the figure twice.
    inch = 1 / figure.get_figwidth()
    figure.subplots_adjust(0.9 * inch, 0.15, 1 - 0.25 * inch, 0.84, wspace=0.3)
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
    save_picture(figure, path)


def _verdict(
    constraint: Constraint, final: Mapping[str, float], best: Mapping[str, float] | None
) -> str:
    """Say whether the `final` evaluation held the limits, and which was the `best` that did."""

    def listed(values: Iterable[float]) -> str:
        return ", ".join(f"{value:.4g}" for value in values)

    count = len(constraint.limits)
    costs = costs_in(final, "cost", count)
    held = "was held" if constraint.holds(costs) else "was NOT held"
    text = f"The cost limit of {listed(constraint.limits)} {held}: the cost is {listed(costs)}."
    if best is None:
        return f"{text} No evaluation held it, so there is no best policy."
    return (
        f"{text} The best policy that held it is from step {best['step']:,.0f}, with return "
        f"{best['return']:.1f} at cost {listed(costs_in(best, 'cost', count))}."
    )


def _length(run: RunView, unit: str) -> str:
    minutes, seconds = divmod(round(run.metrics.seconds), 60)
    length = f"{run.step:,} {unit} in {minutes} min {seconds} s"
    if run.agent is None or getattr(run.agent.learner, "updates", None) != 0:
        return f"Trained for {length}."
    cause = f"the warm-up is {run.agent.warmup:,} frames" if run.agent.warmup else "too few"
    return f"Collected {length}, and made no update: {cause}."
