"""Claiming a run's folder."""

import itertools
import re
import shutil
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from filelock import FileLock, Timeout

from tdrl.config.record import CONFIG_FILE, read_config, restart_hint
from tdrl.config.run_config import RunConfig
from tdrl.config.settings import AUTO
from tdrl.errors import StorageError, TdrlError
from tdrl.training.checkpoint import read_checkpoint

Config = TypeVar("Config", bound=RunConfig)
_LOGS = (".log", ".out", ".err")  # Hydra and Slurm write theirs before the run starts
_LOCK_FILE = ".lock"
_IN_USE = "{} is in use by a run that is still going."
_STARTING_FILE = ".starting"  # marks a run that has no checkpoint yet


class RunFolder:
    """A folder that no other live run has. A new run gets only one that `is_free`.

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
                _require_free(self.path)
                self.path.mkdir(parents=True, exist_ok=True)
            self._lock = FileLock(self.path / _LOCK_FILE, timeout=0, thread_local=False)
            self._lock.acquire()
            if not (self.path / CONFIG_FILE).exists():  # on resume, that of a rank that was late
                (self.path / _STARTING_FILE).touch()
        except Timeout:
            raise TdrlError(_IN_USE.format(self.path)) from None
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
        if config.resume is None or not self._has_checkpoint():
            return None
        states = read_checkpoint(self.checkpoint)
        step, planned = states["run"]["step"], read_config(self.path)["steps"]
        if config.steps <= step and config.steps != planned:
            raise TdrlError(f"The run is already at step {step:,}: --steps must be larger.")
        if (before := states["run"].get("ranks", 1)) != ranks:
            raise TdrlError(f"The run had {before} ranks, and cannot resume with {ranks}.")
        return states

    def start_anew(self) -> None:
        """Clear away what was left by a run that was killed before its first step."""
        (self.path / _STARTING_FILE).touch()
        self.checkpoint.unlink(missing_ok=True)
        shutil.rmtree(self.buffer, ignore_errors=True)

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

    def _has_checkpoint(self) -> bool:
        if not (self.checkpoint.exists() or (self.path / _STARTING_FILE).exists()):
            raise StorageError(
                f"{self.checkpoint} is missing, so the run cannot resume. {restart_hint(self.path)}"
            )
        return self.checkpoint.exists()


def require_available(config: RunConfig) -> None:
    """Refuse a folder that `RunFolder` would, before a plant that another run steps is opened."""
    if config.resume:
        path = Path(config.resume).expanduser()
        try:
            with suppress(PermissionError), FileLock(path / _LOCK_FILE, timeout=0):
                pass
        except Timeout:
            raise TdrlError(_IN_USE.format(path)) from None
    elif config.run_dir and (path := Path(config.run_dir).expanduser()).is_dir():
        _require_free(path)


def _require_free(path: Path) -> None:
    if not is_free(path):
        is_run = (path / CONFIG_FILE).exists()
        raise TdrlError(
            f"{path} is already in use. Choose another --run-dir"
            + (f", or continue that run with --resume {path}." if is_run else ".")
        )


def is_free(path: Path) -> bool:
    """Tell whether a folder is missing, or holds only logs and hidden files, as Hydra leaves it."""
    entries = path.iterdir() if path.exists() else ()
    return all(entry.name.startswith(".") or entry.suffix in _LOGS for entry in entries)


def resumed_if_exists(config: Config) -> Config:
    """Return a config that resumes the run in its `run_dir`, if it asks to and there is one."""
    if not config.resume_if_exists or config.resume:
        return config
    if not config.run_dir:
        raise TdrlError("--resume-if-exists needs --run-dir, the folder in which to look.")
    has_run = (Path(config.run_dir).expanduser() / CONFIG_FILE).exists()
    return replace(config, resume=config.run_dir) if has_run else config


def is_finished(config: RunConfig, stored: dict[str, Any]) -> bool:
    """Tell whether the run of this config.json has come to the end that `config` sets."""
    has_same_steps = config.steps is AUTO or config.steps == stored["steps"]
    has_same_goal = config.stop_at_return == stored.get("stop_at_return")
    return bool(stored.get("has_finished")) and has_same_steps and has_same_goal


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
