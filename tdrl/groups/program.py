"""The code that makes a group's runs, and trying its settings out before any run starts."""

import importlib
import json
import logging
import os
import shutil
import sys
import tempfile
import traceback
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from tdrl import system
from tdrl.children import Family
from tdrl.config.origin import Origin
from tdrl.config.run_config import RunConfig
from tdrl.config.stored import from_json
from tdrl.errors import StorageError, TdrlError, log
from tdrl.global_state import importing
from tdrl.protocols import Observer, RunView
from tdrl.secrecy import without_secrets
from tdrl.training import Interrupted, Run

Settings = Mapping[str, Any]


@dataclass(frozen=True)
class Program:
    """`tdrl train ALGO`, a call of `tdrl.train`, or a script that has called `launch`.

    Attributes:
        kind: The config class.
        make: Makes a config of it from settings.
        main: Makes the run of a config.
        command: The words before the flags that start it in a new process. It has none if it holds
            Python objects, and only forks can run it then.
        defaults: A script's, as far as a group can store them.
        wire: Builds the parts inside a `Run` and trains them, unless that is the script's secret.
    """

    kind: Any
    make: Callable[[dict[str, Any]], RunConfig]
    main: Callable[[Any], object]
    origin: Origin
    command: Sequence[str] = ()
    defaults: dict[str, Any] = field(default_factory=dict)
    wire: Callable[[Run[Any]], object] | None = None

    def config(self, settings: Settings) -> RunConfig:
        """Make a config from settings, which may be in their stored form."""
        if "resume" not in settings:  # a script's default may be idle, and a given value may not
            settings = {k: v for k, v in settings.items() if (k, v) not in self.defaults.items()}
        return self.make(from_json(self.kind, settings))

    @cached_property
    def can_fork(self) -> bool:
        """Whether a fork of this process can train. It cannot once autograd has seen a GPU."""
        if not system.current().forks_workers or (self.command and system.has_loaded_gl()):
            return False
        with importing():  # what each run would import, in more time than a tiny one takes
            for name in ("matplotlib.figure", "matplotlib.backends.backend_agg"):
                importlib.import_module(name)
            optimizer = torch.optim.Adam([weight := torch.zeros(1, requires_grad=True)])

        def learn() -> None:
            weight.sum().backward()
            optimizer.step()

        with Family() as family, Path(os.devnull).open("wb") as nowhere:
            return family.fork(learn, nowhere).wait() == 0

    def forks(self, device: object) -> bool:
        """Tell whether a run on `device` is made by a fork, which has nothing to import."""
        if self.command:  # even asking for a GPU can keep a process's forks from using it
            return device in (None, "cpu") and self.can_fork
        if not self.can_fork:
            raise TdrlError(
                "These runs hold Python objects, which only a fork of this process could use. That "
                "takes Linux and, on a machine with a GPU, a process that has not trained yet. Put "
                "the objects in a script that calls tdrl.cli.launch, or name them as module:name."
            )
        return True

    def run(self, settings: Settings) -> None:
        """Make a run as the command would: what goes wrong is printed, and ends the process."""
        try:
            self.main(self.config(settings))
        except Interrupted as stop:
            raise SystemExit(128 + stop.signal_number) from None
        except Exception as error:
            start = "error: " if isinstance(error, TdrlError) else ""
            print(start + _text_of(error), file=sys.stderr)
            raise SystemExit(1) from None

    def try_out(
        self,
        each: Sequence[Settings],
        path: Path,
        all_of_them: bool = False,
        measures: bool = False,
    ) -> list[Any]:
        """Take runs as far as their first step, in a folder that is then removed.

        Args:
            path: The group's folder. It is that disk which must have room for a buffer.
            measures: Whether to play the warm-up all the same, for the settings that it decides.

        Returns:
            For each, its resolved settings as JSON values, or the text of its refusal. They end
            with the first refusal, unless `all_of_them` are asked for.
        """
        try:
            near = next(filter(Path.is_dir, (path, *path.absolute().parents)))
            scratch = tempfile.TemporaryDirectory(prefix=".tdrl-check-", dir=near.absolute())
        except OSError as error:
            raise StorageError(f"Cannot use {path} for a group: {error.strerror}.") from error
        with scratch as name:
            folder = Path(name)

            def work() -> None:
                found: list[Any] = []
                for index, settings in enumerate(each):
                    run_dir = folder / str(index)
                    found.append(self._rehearse(settings, run_dir, measures))
                    shutil.rmtree(run_dir, ignore_errors=True)
                    if isinstance(found[-1], str) and not all_of_them:
                        break
                (folder / "found").write_text(json.dumps(found))

            log.addFilter(once := _EachWarningOnce())
            try:
                # In a fork, so that no env leaves threads or connections to the runs' forks.
                if all(self.forks(settings.get("device")) for settings in each):
                    with Family() as family:
                        status = family.fork(work).wait()
                    if not (folder / "found").exists():
                        raise TdrlError(
                            f"Setting up a run ended its process, with status {status}."
                        )
                else:
                    work()
            finally:
                log.removeFilter(once)
            return list(json.loads((folder / "found").read_text()))

    def _rehearse(self, settings: Settings, folder: Path, measures: bool) -> dict[str, Any] | str:
        try:
            config = self.config({**settings, "run_dir": str(folder)})
            run = Run(config, (), [_Gate()], origin=self.origin, measures=measures)
            with suppress(_ReadyError), run:
                # Starting a broker, or copying data, would take as long as in the run itself.
                if self.wire and not (config.distributed or config.buffers):
                    self.wire(run)
        except Exception as error:
            return _text_of(error)
        return run.config.as_json()


class _ReadyError(Exception):
    """The run would take its first step now."""


class _Gate(Observer):
    def on_start(self, run: RunView) -> None:
        raise _ReadyError


class _EachWarningOnce(logging.Filter):
    def __init__(self) -> None:
        self._seen: set[str] = set()

    def filter(self, record: logging.LogRecord) -> bool:
        is_new = record.getMessage() not in self._seen
        self._seen.add(record.getMessage())
        return is_new and record.levelno >= logging.WARNING


def _text_of(error: Exception) -> str:
    """A refusal's message, or for a fault in some code, the whole traceback."""
    if isinstance(error, TdrlError):
        return without_secrets(str(error))
    return without_secrets("".join(traceback.format_exception(error)).strip())
