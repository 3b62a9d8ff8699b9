"""Stopping at a clean point on Ctrl-C and SIGTERM."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

from tdrl import system


class Interrupted(KeyboardInterrupt):
    """The run in `run_dir` was stopped by a signal, and can resume."""

    def __init__(self, run_dir: Path, signal_number: int) -> None:
        super().__init__(f"The run in {run_dir} was stopped, and can resume.")
        self.run_dir = run_dir
        self.signal_number = signal_number


class StopSignals:
    """A context that notes a signal, for the run to act on between batches.

    A later one stops it at once.
    """

    def __init__(self, run_dir: Path) -> None:
        self.received: int | None = None
        self._run_dir = run_dir
        self._at_once = False
        self._received_at = 0.0
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in system.stop_signals():
                self._previous[number] = signal.signal(number, self._handle)
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    @contextmanager
    def at_once(self) -> Iterator[None]:
        """Stop at once on a signal inside, as suits long work just after a checkpoint."""
        self._at_once = True
        try:
            self.raise_if_received()
            yield
        finally:
            self._at_once = False

    def raise_if_received(self) -> None:
        """Raise `Interrupted` if a signal has come."""
        if self.received is not None:
            raise Interrupted(self._run_dir, self.received)

    def note(self, number: int) -> None:
        """Act as if the signal of this number had come, as it has to another rank."""
        if self.received is None:
            self.received, self._received_at = number, time.monotonic()

    def _handle(self, number: int, _: object) -> None:
        self.note(number)
        # Launchers such as `timeout` and `uv run` deliver one request twice.
        if self._at_once or time.monotonic() - self._received_at > 1:
            self.raise_if_received()
