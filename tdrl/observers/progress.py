"""What the user sees during a run: a bar on a terminal, plain lines elsewhere."""

import logging
import sys
import time
from collections import deque
from collections.abc import Mapping

from tqdm import tqdm

from tdrl.errors import log
from tdrl.protocols import Observer, RunView

_SECONDS_BETWEEN_LOOKS, _SECONDS_OF_SPEED, _SECONDS_BETWEEN_LINES = 0.5, 10, 15
_SHOWN = {
    "train/return": "train return {:.1f}",
    "train/length": "length {:,.0f}",
    "train/cost": "train cost {:.1f}",
    "eval/return": "eval return {:.1f}",
    "eval/cost": "eval cost {:.1f}",
}


class Notices(logging.Handler):
    """Prints the package's notices above the bar, unless the application handles logging itself."""

    def emit(self, record: logging.LogRecord) -> None:
        # tqdm's lock would start multiprocessing's resource tracker, a process of its own.
        tqdm.write(record.getMessage(), file=sys.stderr, nolock=True)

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
    """Shows the way from `step` to `total`, unless it is `silent`.

    The speed, and the time left, are those of the last ten seconds: a warm-up is much quicker.

    Attributes:
        note: Text to show before the speed.
    """

    def __init__(self, step: int, total: int, silent: bool = False) -> None:
        self._total, self._silent = total, silent
        self.note = ""
        self._last_line = step, time.monotonic()
        self._recent = deque([self._last_line])
        self._bar = None
        if sys.stdout.isatty() and not silent:
            self._bar = tqdm(
                total=total,
                initial=step,
                unit_scale=True,
                dynamic_ncols=True,
                bar_format="{l_bar}{bar}| {n_fmt}/{total_fmt} [{elapsed}{postfix}]",
                file=sys.stdout,
            )

    def show(self, step: int, latest: Mapping[str, float], important: bool = False) -> None:
        """Show `step` and the `latest` returns; without a bar, now and then or if important."""
        now, recent = time.monotonic(), self._recent
        if self._bar is not None:
            self._bar.n = min(step, self._total)
        if self._silent or not (important or now - recent[-1][1] >= _SECONDS_BETWEEN_LOOKS):
            return
        while len(recent) > 1 and now - recent[1][1] >= _SECONDS_OF_SPEED:
            recent.popleft()
        speed = max(step - recent[0][0], 0) / max(now - recent[0][1], 1e-9)
        recent.append((step, now))
        left = f"{tqdm.format_interval(max(self._total - step, 0) / speed)} left" if speed else ""
        parts = (self.note, f"{speed:,.0f} steps/s", left, _returns(latest))
        details = ", ".join(filter(None, parts))
        if self._bar is not None:
            self._bar.set_postfix_str(details)
        elif step != self._last_line[0] and (
            important or now - self._last_line[1] > _SECONDS_BETWEEN_LINES
        ):
            print(f"step {step:,} of {self._total:,}, {details}", flush=True)
            self._last_line = step, now

    def close(self) -> None:
        """Complete the bar's line."""
        if self._bar is not None:
            self._bar.close()


class ProgressObserver(Observer):
    """Shows a run's progress, and each of its evaluations."""

    def on_start(self, run: RunView) -> None:
        self._progress = Progress(run.step, run.config.steps, silent=run.rank > 0)

    def on_step(self, run: RunView) -> None:
        evaluated = run.due(run.config.eval_every) or run.done
        self._progress.show(run.step, run.metrics.latest, important=evaluated)

    def on_finish(self, run: RunView) -> None:
        self._progress.close()

    on_close = on_finish


def _returns(latest: Mapping[str, float]) -> str:
    return ", ".join(form.format(latest[key]) for key, form in _SHOWN.items() if key in latest)
