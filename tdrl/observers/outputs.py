"""Where a run's rows go besides metrics.jsonl, and its videos, plot and summary."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from tdrl.config.provenance import keep_source
from tdrl.config.run_config import RunConfig
from tdrl.errors import log
from tdrl.modules.policy import BEST_POLICY_FILE, POLICY_FILE
from tdrl.objectives import Constraint
from tdrl.observers.costs import verdict
from tdrl.observers.loggers import Mirror
from tdrl.observers.metrics import MetricsLog, read_metrics
from tdrl.observers.plot import plot_curves
from tdrl.observers.video import Recorder
from tdrl.run.folder import RunFolder

Callback = Callable[[Mapping[str, Any]], object]
"""Gets each row of metrics.jsonl. If it returns true, the run ends early, in good order."""


class Outputs:
    def __init__(
        self,
        config: RunConfig,
        folder: RunFolder,
        step: int,
        video_seed: int,
        callbacks: Sequence[Callback],
        cleanup: ExitStack,
    ) -> None:
        self._config, self._folder, self._callbacks = config, folder, callbacks
        self._recorder = Recorder(folder.path, video_seed)
        cleanup.callback(self._recorder.close)
        keep_source(folder.path / "source", step)
        group = config.experiment or f"{config.algorithm}_{config.env_name}"
        settings = {"algorithm": config.algorithm, **config.as_json()}
        self._mirrors: list[Mirror] = []
        for kind in dict.fromkeys(config.logger):
            self._mirrors.append(mirror := Mirror(kind, folder.path, group, settings))
            cleanup.callback(mirror.logger.close)
            for row in read_metrics(folder.metrics):  # of a logger that was added on resuming
                mirror.add(row)

    def add_row(self, row: Mapping[str, Any]) -> bool:
        """Tells whether a callback wants the run to end."""
        for mirror in self._mirrors:
            mirror.add(row)
        return any([callback(row) for callback in self._callbacks])  # noqa: C419  all are called

    def record_video(self, step: int, final: bool = False) -> Path | None:
        """Of the policy as it was last saved."""
        config, known = self._config, self._recorder.problem
        path = self._folder.videos / f"{'final' if final else f'step_{step}'}.{config.video_format}"
        if self._recorder.record(path, config.video_episodes, config.video_seconds):
            for mirror in self._mirrors:
                mirror.logger.log_video(step, path)
            return path
        if not (known or final):
            log.warning(f"There will be no videos: {self._recorder.problem}")
        return None

    def finish(self, step: int, unit: str, has_best: bool) -> list[str]:
        """Write the plot and the video, and return the lines that say where everything is."""
        config, folder = self._config, self._folder
        title = f"{config.algorithm} on {config.env_name}, seed {config.seed}"
        plot_curves(read_metrics(folder.metrics), title, unit, folder.curves)
        places: dict[str, str | Path] = {"policy": folder.path / POLICY_FILE}
        places |= {"best": folder.path / BEST_POLICY_FILE} if has_best else {}
        places |= {"curves": folder.curves, "metrics": folder.metrics}
        places |= {"buffer": folder.buffer} if folder.buffer.exists() else {}
        if config.video:
            places["video"] = (
                self.record_video(step, final=True) or f"none: {self._recorder.problem}"
            )
        return [f"  {name:8}{where}" for name, where in places.items()]


def headline(
    progress: str,
    metrics: MetricsLog,
    evaluated: bool,
    constraint: Constraint | None,
    best: Mapping[str, float] | None,
) -> str:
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
