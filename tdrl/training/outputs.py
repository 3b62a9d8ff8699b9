"""Forwards to `tdrl.observers`."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from tdrl.config.provenance import keep_source
from tdrl.config.run_config import RunConfig
from tdrl.observers.loggers import open_logger
from tdrl.observers.metrics import Callback
from tdrl.observers.outputs import draw_curves, headline, list_files
from tdrl.observers.plot import plot_curves
from tdrl.observers.video import VideoObserver
from tdrl.run.folder import RunFolder

__all__ = ["Callback", "Outputs", "headline", "plot_curves"]


class Outputs:
    """A run's loggers, videos and plot, for a program that has no `Run` to observe."""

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
        self._video = VideoObserver(folder.path, video_seed)
        cleanup.callback(self._video.recorder.close)
        keep_source(folder.path / "source", step)
        self._feeds = [open_logger(name, config, folder.path) for name in set(config.logger)]
        for feed in self._feeds:
            cleanup.callback(feed.logger.close)

    def add_row(self, row: Mapping[str, Any]) -> bool:
        """Log a row, and tell whether a callback wants the run to end."""
        for feed in self._feeds:
            feed.add(row)
        return sum(bool(callback(row)) for callback in self._callbacks) > 0

    def record_video(self, step: int, final: bool = False) -> Path | None:
        """Film the policy as it was last saved, and return the file if there is one."""
        if path := self._video.record(self._config, "final" if final else f"step_{step}"):
            for feed in self._feeds:
                feed.logger.log_video(step, path)
        return path

    def finish(self, step: int, unit: str, has_best: bool) -> list[str]:
        """Write the plot and the video, and return the lines that say where everything is."""
        draw_curves(self._config, self._folder, unit)
        video = self.record_video(step, final=True) if self._config.video else None
        problem = self._video.recorder.problem
        return list_files(self._folder, has_best, f"none: {problem}" if problem else video)
