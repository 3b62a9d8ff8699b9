"""Starting a group's runs as processes, following their progress, and stopping them."""

import itertools
import json
import os
import subprocess
import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from tdrl.children import Family, python_environment
from tdrl.config.record import GROUP_FILE
from tdrl.config.run_config import RunConfig
from tdrl.config.trust import remember
from tdrl.errors import StorageError, TdrlError
from tdrl.files import write_atomically
from tdrl.groups.group import Group, as_stored
from tdrl.observers.progress import Progress
from tdrl.system import cores
from tdrl.training.signals import Interrupted, StopSignals


@dataclass
class _Member:
    folder: Path
    process: "subprocess.Popen[bytes] | None" = None
    latest: dict[str, Any] = field(default_factory=dict)
    _read: int = 0

    @property
    def log(self) -> Path:
        return self.folder.with_name(f"{self.folder.name}.log")

    @property
    def settings_file(self) -> Path:
        return self.folder.with_name(f".{self.folder.name}.json")

    @property
    def has_failed(self) -> bool:
        return bool(self.process and self.process.returncode)

    @property
    def was_refused(self) -> bool:
        """Whether it failed before its first step, which leaves no folder."""
        return self.has_failed and not self.folder.exists()

    @property
    def cause(self) -> str:
        lines = self.log.read_text(errors="replace").strip().splitlines()
        causes = [line for line in lines[-4:] if line.startswith("error:")] or lines[-1:]
        return " ".join(causes[-1:])

    def follow(self) -> None:
        """Take in the rows that it has logged since the last call."""
        with suppress(OSError), (self.folder / "metrics.jsonl").open("rb") as file:
            if os.fstat(file.fileno()).st_size < self._read:  # it has resumed
                self._read = 0
            file.seek(self._read)
            for line in itertools.takewhile(lambda line: line.endswith(b"\n"), file):
                self._read += len(line)
                with suppress(ValueError):
                    self.latest |= json.loads(line)

    def outcome(self) -> str:
        """Return its last evaluation, or why it failed."""
        if self.has_failed:
            return f"FAILED, see {self.log}. {self.cause}"
        figures = {key: self.latest.get(f"eval/{key}") for key in ("return", "cost")}
        return ", ".join(f"{k} {v:.1f}" for k, v in figures.items() if v is not None) or "done"


def default_jobs(config: RunConfig) -> int:
    """Return how many runs of a config the cores allow at a time."""
    return max(cores() // (config.thread_count + config.workers), 1)


def run_group(group: Group, command: list[str], jobs: int) -> None:
    """Store the group, and start or resume every run. A failure is reported when all have ended.

    Args:
        command: The words before the flags of the command that starts one run.
        jobs: How many go at a time.
    """
    path = group.path
    try:
        path.mkdir(parents=True, exist_ok=True)
        lock = FileLock(path / ".lock", timeout=0).acquire()
    except Timeout:
        raise TdrlError(f"{path} is in use by a group that is still going.") from None
    except OSError as error:
        raise StorageError(f"Cannot use {path} for a group: {error.strerror}.") from error
    members = [_Member(path / name) for name in group.runs]
    with lock:
        is_new = not (path / GROUP_FILE).exists()
        group.write()
        for name in group.runs:
            remember(as_stored(group.settings_of(name)))
        print(f"{len(members)} runs in {path}, {min(jobs, len(members))} at a time.", flush=True)
        _supervise(group, members, command, jobs)
    causes = {member.cause if member.was_refused else "" for member in members}
    if len(causes) == 1 and (cause := causes.pop()).startswith("error: "):
        if is_new:  # so that the corrected command finds the folder free
            files = [file for m in members for file in (m.log, m.settings_file)]
            for file in (*files, path / GROUP_FILE, path / ".lock"):
                file.unlink(missing_ok=True)
        raise TdrlError(cause.removeprefix("error: "))
    for member in members:
        print(f"  {member.folder.name}: {member.outcome()}")
    if failed := sum(member.has_failed for member in members):
        raise TdrlError(f"{failed} of {len(members)} runs failed. --resume {path} tries again.")


def _supervise(group: Group, members: list[_Member], command: list[str], jobs: int) -> None:
    steps, waiting, running = group.settings["steps"], list(members), dict[Any, Family]()
    has_one_scale = len({own["env"] for own in group.runs.values()}) == 1
    for member in members:
        member.follow()

    def done() -> int:
        return sum(min(member.latest.get("step", 0), steps) for member in members)

    signals, progress = StopSignals(group.path), Progress(done(), steps * len(members))
    with ExitStack() as stack:  # a second Ctrl-C does not wait for their checkpoints
        stack.enter_context(signals)
        try:
            while (waiting or running) and not signals.received:
                while waiting and len(running) < jobs:
                    family = stack.enter_context(Family())
                    running[_start(group, waiting.pop(0), command, family)] = family
                time.sleep(0.2)
                for process in [process for process in running if process.poll() is not None]:
                    running.pop(process).end()
                for member in members:
                    member.follow()
                progress.show(done(), _means(members) if has_one_scale else {})
        finally:
            progress.close()
            for family in running.values():
                family.ask_to_stop()
            for process in running:
                process.wait()
    if signals.received:
        raise Interrupted(group.path, signals.received)


def _start(
    group: Group, member: _Member, command: list[str], family: Family
) -> "subprocess.Popen[bytes]":
    name, file = member.folder.name, member.settings_file
    write_atomically(file, json.dumps(as_stored(group.settings_of(name))).encode())
    with member.log.open("ab") as log:
        member.process = family.start(
            [*command, f"--config={file}"],
            stdout=log,
            stderr=log,
            env=python_environment() | group.environment(),
        )
    return member.process


def _means(members: list[_Member]) -> dict[str, float]:
    keys = ("train/return", "eval/return", "eval/cost")
    found = {key: [m.latest[key] for m in members if m.latest.get(key) is not None] for key in keys}
    return {key: sum(values) / len(values) for key, values in found.items() if values}
