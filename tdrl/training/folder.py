"""Claiming a run's folder."""

import itertools
import re
import shutil
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from tdrl.config.record import CONFIG_FILE, read_config, restart_hint
from tdrl.config.run_config import RunConfig
from tdrl.errors import StorageError, TdrlError
from tdrl.training.checkpoint import read_checkpoint

_LOCK_FILE = ".lock"
_STARTING_FILE = ".starting"  # marks a run that has no checkpoint yet


class RunFolder:
    """A folder that no other live run has. A new run gets only one that is new or empty.

    Args:
        config: Names the folder, by `resume` or `run_dir`.
        start: What a relative name starts from; by default, the working folder.
    """

    def __init__(self, config: RunConfig, start: Path | None = None) -> None:
        start = start or Path.cwd()
        if config.resume and config.run_dir and Path(config.run_dir) != Path(config.resume):
            raise TdrlError("A resumed run stays in its folder: give --resume or --run-dir.")
        chosen = config.resume or config.run_dir
        try:
            self.path = start / Path(chosen).expanduser() if chosen else _new_folder(config, start)
            self._existed = bool(chosen) and self.path.exists()
            if not config.resume:
                self._require_empty()
                self.path.mkdir(parents=True, exist_ok=True)
            self._lock = FileLock(self.path / _LOCK_FILE, timeout=0, thread_local=False)
            self._lock.acquire()
            if not config.resume:
                (self.path / _STARTING_FILE).touch()
        except Timeout:
            raise TdrlError(f"{self.path} is in use by a run that is still going.") from None
        except OSError as error:
            raise StorageError(
                f"Cannot use {error.filename} for a run: {error.strerror}."
            ) from error
        self.buffer = self.path / "buffer"
        self.broker = self.path / "broker"
        self.checkpoint = self.path / "checkpoints" / "latest.safetensors"
        self.metrics = self.path / "metrics.jsonl"

    def read_checkpoint(self, config: RunConfig, ranks: int) -> dict[str, Any] | None:
        """Return the states to resume from, or None for a run that starts at step 0.

        Args:
            config: The run's settings, which must leave something to do.
            ranks: How many learners there are, which must be as many as before.
        """
        if config.resume is None or not self.has_checkpoint():
            return None
        states = read_checkpoint(self.checkpoint)
        step, planned = states["run"]["step"], read_config(self.path)["steps"]
        if config.steps <= step and config.steps != planned:
            raise TdrlError(f"The run is already at step {step:,}: --steps must be larger.")
        if (before := states["run"].get("ranks", 1)) != ranks:
            raise TdrlError(f"The run had {before} ranks, and cannot resume with {ranks}.")
        return states

    def has_checkpoint(self) -> bool:
        """Tell whether the run has begun. If it never has, what its set-up left is cleared away."""
        if self.checkpoint.exists():
            return True
        if not (self.path / _STARTING_FILE).exists():
            raise StorageError(
                f"{self.checkpoint} is missing, so the run cannot resume. {restart_hint(self.path)}"
            )
        shutil.rmtree(self.buffer, ignore_errors=True)
        return False

    def mark_started(self) -> None:
        """Note that the run has its first checkpoint."""
        self.metrics.touch()
        (self.path / _STARTING_FILE).unlink(missing_ok=True)

    def release(self) -> None:
        """Let another run have the folder."""
        self._lock.release()

    def abandon(self) -> None:
        """Take back what a new run wrote before it failed to start."""
        for made in (self.buffer, self.broker, self.checkpoint.parent):
            shutil.rmtree(made, ignore_errors=True)
        for name in (CONFIG_FILE, _STARTING_FILE):
            (self.path / name).unlink(missing_ok=True)
        self.release()
        (self.path / _LOCK_FILE).unlink(missing_ok=True)
        if not self._existed:
            with suppress(OSError):
                self.path.rmdir()

    def _require_empty(self) -> None:
        leftovers = {_LOCK_FILE, _STARTING_FILE, f".{CONFIG_FILE}.partial"}
        if self.path.exists() and {entry.name for entry in self.path.iterdir()} - leftovers:
            is_run = (self.path / CONFIG_FILE).exists()
            raise TdrlError(
                f"{self.path} is already in use. Choose another --run-dir"
                + (f", or continue that run with --resume {self.path}." if is_run else ".")
            )


def _new_folder(config: RunConfig, start: Path) -> Path:
    env = re.sub(r"[^\w-]+", "_", config.env_name)[-60:]
    name = f"{config.algorithm}_{env}_seed{config.seed}_{time.strftime('%Y%m%d-%H%M%S')}"
    for attempt in itertools.count(1):
        path = Path(start, "runs", name if attempt == 1 else f"{name}_{attempt}")
        path.parent.mkdir(exist_ok=True)
        with suppress(FileExistsError):
            path.mkdir()
            break
    return path
