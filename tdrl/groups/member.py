"""One run of a group, as its files show it from outside."""

import itertools
import json
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from tdrl.config.record import CONFIG_FILE, read_config
from tdrl.config.run_config import RunConfig
from tdrl.config.settings import AUTO, MayChange, marks
from tdrl.errors import StorageError, printable
from tdrl.files import write_atomically
from tdrl.groups.group import Group, as_stored
from tdrl.groups.program import Program
from tdrl.observers.diagnosis import NOT_LEARNING


@dataclass(eq=False)
class Member:
    """A run that may be waiting, going or over.

    Attributes:
        latest: The last value of each metric that `follow` has seen.
        returns: Likewise, the return of each evaluation, by its step.
    """

    group: Group
    program: Program
    name: str
    has_failed: bool = False
    latest: dict[str, Any] = field(default_factory=dict)
    returns: dict[int, float] = field(default_factory=dict)
    _read: int = 0
    _warm: tuple[int, float] | None = None  # the step and the time of a row past the start

    @property
    def folder(self) -> Path:
        """The run's."""
        return self.group.path / self.name

    @property
    def log(self) -> Path:
        """The file with all that the run has printed."""
        return self.group.path / f"{self.name}.log"

    @property
    def settings_file(self) -> Path:
        """What the run's command reads its settings from."""
        return self.group.path / f".{self.name}.json"

    @property
    def own(self) -> dict[str, Any]:
        """Its env, its seed and its swept values."""
        return self.group.runs[self.name]

    @property
    def config(self) -> RunConfig:
        """Its config, with the auto settings undecided."""
        return self.program.config(self.group.settings_for(self.own))

    @property
    def steps(self) -> int:
        """How long it is to be."""
        return int((self.group.settings | self.own)["steps"])

    @property
    def whole_seconds(self) -> float:
        """How long all of it takes, at its pace since its warm-up and compiling; or as yet 0."""
        step, seconds = self.latest.get("step", 0), self.latest.get("time", 0.0)
        if step >= self.steps:
            return float(seconds)
        if self._warm is None or step <= self._warm[0] or seconds < self._warm[1] + 1:
            return 0.0
        pace = (seconds - self._warm[1]) / (step - self._warm[0])
        return float(seconds + pace * (self.steps - step))

    @cached_property
    def cost_limits(self) -> Sequence[float]:
        """Those of a run that has started, if its algorithm has any."""
        return tuple(read_config(self.folder).get("cost_limit") or ())

    @property
    def cause(self) -> str:
        """Why it failed: the last error in its log, or else the last line."""
        lines = self._log_lines()
        causes = [line for line in lines[-4:] if line.startswith("error:")] or lines[-1:]
        return printable(" ".join(causes[-1:]))

    @property
    def diagnosis(self) -> str:
        """Why it does not learn, if it has said so in its log."""
        lines = []
        if any(name.startswith("diagnosis/") for name in self.latest):
            lines = [line for line in self._log_lines() if NOT_LEARNING in line]
        return printable(" ".join(lines[-1:]))

    def _log_lines(self) -> list[str]:
        with suppress(OSError):
            return self.log.read_text(errors="replace").strip().splitlines()
        return []

    def is_finished(self) -> bool:
        """Tell whether it has come to its end, with the settings that the group has now."""
        try:
            stored = read_config(self.folder)
        except StorageError:
            return False
        asked, given = self.config.as_json(), {*self.group.settings, *self.own} - {"device"}
        names = marks(self.program.kind, MayChange).keys() & given
        is_same = all(asked[name] in (AUTO, None, stored.get(name)) for name in names)
        return bool(stored.get("has_finished")) and is_same

    def command(self) -> list[str]:
        """Write its settings file, and return the command that starts it or goes on with it."""
        settings = self.group.settings_of(self.name)
        write_atomically(self.settings_file, json.dumps(as_stored(settings)).encode())
        return [*self.program.command, f"--config={self.settings_file}"]

    def follow(self) -> None:
        """Take in the rows that it has logged since the last call."""
        with suppress(OSError), (self.folder / "metrics.jsonl").open("rb") as file:
            if os.fstat(file.fileno()).st_size < self._read:  # it has resumed
                self._read = 0
            file.seek(self._read)
            for line in itertools.takewhile(lambda line: line.endswith(b"\n"), file):
                self._read += len(line)
                with suppress(ValueError, TypeError, KeyError):
                    self.latest |= (row := json.loads(line))
                    if not self._warm and (row["step"] > self.steps / 6 or row["time"] > 60):
                        self._warm = row["step"], row["time"]
                    if row.get("eval/return") is not None:
                        self.returns[row["step"]] = row["eval/return"]

    @property
    def has_started(self) -> bool:
        """Whether it got past its set-up, where a refusal leaves no folder."""
        return (self.folder / CONFIG_FILE).exists()


def cores_of(config: RunConfig) -> int:
    """Return how many cores a run keeps busy."""
    return config.thread_count + config.workers
