"""What the user sees during a run: a bar on a terminal, plain lines elsewhere."""

import logging
import sys
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from tqdm import tqdm

from tdrl.errors import log
from tdrl.protocols import Observer

if TYPE_CHECKING:
    from tdrl.run.run import Run

_SECONDS_BETWEEN_LINES = 15


class Notices(logging.Handler):
    """Prints the package's notices above the bar, unless the application handles logging itself."""

    def emit(self, record: logging.LogRecord) -> None:
        tqdm.write(record.getMessage(), file=sys.stderr)

    def install(self, level: int) -> None:
        """Print the notices of `level` and above from now on."""
        self._level = log.level
        if not log.hasHandlers():
            log.addHandler(self)
            log.setLevel(level)
            log.propagate = False  # dm_control's logging gives the root logger a handler later

    def uninstall(self) -> None:
        """Leave the package's logger as `install` found it."""
        if self in log.handlers:
            log.removeHandler(self)
            log.setLevel(self._level)
            log.propagate = True


class Progress:
    """Shows the way from `step` to `total`, unless it is `silent`."""

    def __init__(self, step: int, total: int, silent: bool = False) -> None:
        self._total, self._silent = total, silent
        self._last = step, time.monotonic()
        self._speed = 0.0
        self._bar = None
        if sys.stdout.isatty() and not silent:
            self._bar = tqdm(
                total=total,
                initial=step,
                unit="step",
                unit_scale=True,
                dynamic_ncols=True,
                mininterval=0.5,
                file=sys.stdout,
            )

    def show(self, step: int, latest: Mapping[str, float], important: bool = False) -> None:
        """Show `step` and the `latest` returns; without a bar, now and then or if important."""
        if self._bar is not None:
            self._bar.set_postfix_str(_returns(latest), refresh=False)
            self._bar.update(min(step, self._total) - self._bar.n)
            return
        now = time.monotonic()
        steps, seconds = step - self._last[0], now - self._last[1]
        if steps and not self._silent and (important or seconds > _SECONDS_BETWEEN_LINES):
            if (
                seconds > _SECONDS_BETWEEN_LINES / 2 or not self._speed
            ):  # too brief to tell otherwise
                self._speed = steps / max(seconds, 1e-9)
            speed = self._speed
            left = tqdm.format_interval(max(self._total - step, 0) / speed)
            parts = f"step {step:,} of {self._total:,}", f"{speed:,.0f} steps/s", f"{left} left"
            print(", ".join(filter(None, (*parts, _returns(latest)))), flush=True)
            self._last = step, now

    def close(self) -> None:
        """Complete the bar's line."""
        if self._bar is not None:
            self._bar.close()


class ProgressObserver(Observer):
    """Shows a run's progress, and each of its evaluations."""

    def on_start(self, run: "Run[Any]") -> None:
        self._progress = Progress(run.step, run.config.steps, silent=run.team.rank > 0)

    def on_step(self, run: "Run[Any]") -> None:
        evaluated = run.due(run.config.eval_every) or run.done
        self._progress.show(run.step, run.metrics.latest, important=evaluated)

    def on_finish(self, run: "Run[Any]") -> None:
        self._progress.close()

    on_close = on_finish


def _returns(latest: Mapping[str, float]) -> str:
    keys = ("train/return", "train/cost", "eval/return", "eval/cost")
    return ", ".join(f"{key.replace('/', ' ')} {latest[key]:.1f}" for key in keys if key in latest)
