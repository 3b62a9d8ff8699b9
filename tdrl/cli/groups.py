"""Several seeds and envs from one command: a folder of runs, each in a process of its own."""

import itertools
import json
import os
import re
import subprocess
import time
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from tdrl.children import Family, python_environment
from tdrl.collectors.rabbitmq.address import PASSWORD_VARIABLE, Address
from tdrl.config.origin import Origin, present_origin
from tdrl.config.record import CONFIG_FILE, check_choices
from tdrl.config.settings import spelling
from tdrl.config.trust import remember
from tdrl.errors import StorageError, TdrlError
from tdrl.files import check_format, write_atomically
from tdrl.observers.progress import Progress
from tdrl.secrecy import for_child, hidden
from tdrl.training import Interrupted
from tdrl.training.signals import StopSignals

GROUP_FILE = "group.json"
_FORMAT, _VERSION = "tdrl group", 2  # version 1 had no made_by


@dataclass
class _Member:
    folder: Path
    settings: dict[str, Any]
    process: "subprocess.Popen[bytes] | None" = None
    latest: dict[str, Any] = field(default_factory=dict)
    _read: int = 0

    @property
    def log(self) -> Path:
        return self.folder.with_name(f"{self.folder.name}.log")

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


def create_group(
    algorithm: str, envs: list[str], seeds: range, steps: int, given: dict[str, Any]
) -> Path:
    """Write a new group's folder, with a run for each env and seed, and return its path.

    Args:
        given: The settings that all runs share, with the folder as `run_dir` if it was chosen.
    """
    path = Path(
        given.pop("run_dir", None)
        or f"runs/{algorithm}_{time.strftime('%Y%m%d-%H%M%S')}_{os.getpid()}"
    )
    path = path.expanduser()
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise TdrlError(f"{path} is already in use. Choose another --run-dir, or --resume it.")
    names = [re.sub(r"[^\w-]+", "_", env)[-60:] for env in envs]
    names = [name + f"_{index}" * (names.count(name) > 1) for index, name in enumerate(names)]
    runs = {
        f"{name}_seed{seed}": {"env": env, "seed": seed}
        for seed, (name, env) in itertools.product(seeds, zip(names, envs, strict=True))
    }
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise StorageError(f"Cannot use {path} for a group: {error.strerror}.") from error
    experiment = os.environ.get("WANDB_RUN_GROUP") or path.absolute().name
    settings = {"experiment": experiment, **_without_password(given), "steps": steps}
    header = {"format": _FORMAT, "version": _VERSION, "algorithm": algorithm}
    _write(
        path, {**header, "made_by": asdict(present_origin()), "settings": settings, "runs": runs}
    )
    for own in runs.values():
        remember(plain(settings | own))
    return path


def read_group(path: Path) -> dict[str, Any]:
    """Read the group.json in the folder `path`."""
    try:
        group: dict[str, Any] = json.loads((path / GROUP_FILE).read_bytes())
        check_format(path / GROUP_FILE, group, _FORMAT, _VERSION)
        if not {"algorithm", "settings", "runs"} <= group.keys():
            raise ValueError("it lacks an entry")
        for name, own in group["runs"].items():
            if own.keys() != {"env", "seed"} or not re.fullmatch(r"[\w-]+", name):
                raise ValueError("each run has a folder's name, an env and a seed")
            check_choices(group["settings"] | own)
        if group["version"] > 1 or "made_by" in group:
            Origin.from_json(group.get("made_by"))
    except (OSError, ValueError, TypeError, AttributeError, RecursionError) as error:
        raise StorageError(f"{path / GROUP_FILE} is damaged: {error}.") from error
    return group | {"settings": hidden(group["settings"])}


def run_group(
    path: Path, command: list[str], changes: dict[str, Any], secrets: dict[str, Any], jobs: int
) -> None:
    """Start or resume every run, `jobs` at a time. A failure is reported when all have ended.

    Args:
        command: The words before the flags of the command that starts one run.
        changes: Settings that replace the group's from now on.
        secrets: The settings as they were given, whose secrets the runs get.
    """
    try:
        lock = FileLock(path / ".lock", timeout=0).acquire()
    except Timeout:
        raise TdrlError(f"{path} is in use by a group that is still going.") from None
    with lock:
        group, changes = read_group(path), _without_password(changes)
        group["settings"] |= changes
        _write(path, group)
        members = [_Member(path / name, own) for name, own in group["runs"].items()]
        print(f"{len(members)} runs in {path}, {min(jobs, len(members))} at a time.", flush=True)
        _supervise(path, members, command, group["settings"], for_child(secrets), jobs)
    failed = [member for member in members if member.process and member.process.returncode]
    for member in members:
        figures = [(key, member.latest.get(f"eval/{key}")) for key in ("return", "cost")]
        outcome = ", ".join(f"{key} {value:.1f}" for key, value in figures if value is not None)
        if member in failed:
            lines = member.log.read_text(errors="replace").strip().splitlines()
            causes = [line for line in lines[-4:] if line.startswith("error:")] or lines[-1:]
            outcome = f"FAILED, see {member.log}. {' '.join(causes[-1:])}"
        print(f"  {member.folder.name}: {outcome or 'done'}")
    if failed:
        raise TdrlError(
            f"{len(failed)} of {len(members)} runs failed. --resume {path} tries again."
        )


def plain(value: Any) -> Any:
    """Return a setting's value as JSON values."""
    return json.loads(json.dumps(value, default=spelling))


def _supervise(
    path: Path,
    members: list[_Member],
    command: list[str],
    settings: dict[str, Any],
    secrets: dict[str, str],
    jobs: int,
) -> None:
    steps, waiting, running = settings["steps"], list(members), dict[Any, Family]()
    for member in members:
        member.follow()

    def done() -> int:
        return sum(min(member.latest.get("step", 0), steps) for member in members)

    signals, progress = StopSignals(path), Progress(done(), steps * len(members))
    with ExitStack() as stack:  # a second Ctrl-C does not wait for their checkpoints
        stack.enter_context(signals)
        try:
            while (waiting or running) and not signals.received:
                while waiting and len(running) < jobs:
                    family = stack.enter_context(Family())
                    running[_start(waiting.pop(0), command, settings, secrets, family)] = family
                time.sleep(0.2)
                for process in [process for process in running if process.poll() is not None]:
                    running.pop(process).end()
                for member in members:
                    member.follow()
                progress.show(done(), _means(members))
        finally:
            progress.close()
            for family in running.values():
                family.ask_to_stop()
            for process in running:
                process.wait()
    if signals.received:
        raise Interrupted(path, signals.received)


def _start(
    member: _Member,
    command: list[str],
    settings: dict[str, Any],
    secrets: dict[str, str],
    family: Family,
) -> "subprocess.Popen[bytes]":
    place = "--resume" if (member.folder / CONFIG_FILE).exists() else "--run-dir"
    own = member.folder.with_name(f".{member.folder.name}.json")
    write_atomically(own, json.dumps(hidden(plain(settings | member.settings))).encode())
    with member.log.open("ab") as log:
        member.process = family.start(
            [*command, f"--config={own}", f"{place}={member.folder}"],
            stdout=log,
            stderr=log,
            env=python_environment() | secrets,
        )
    return member.process


def _means(members: list[_Member]) -> dict[str, float]:
    if len({member.settings["env"] for member in members}) > 1:  # their returns have no one scale
        return {}
    keys = ("train/return", "eval/return", "eval/cost")
    found = {key: [m.latest[key] for m in members if m.latest.get(key) is not None] for key in keys}
    return {key: sum(values) / len(values) for key, values in found.items() if values}


def _without_password(settings: dict[str, Any]) -> dict[str, Any]:
    """The runs get it through their environment."""
    if not settings.get("broker"):
        return settings
    address = Address.parse(settings["broker"])
    os.environ[PASSWORD_VARIABLE] = address.password
    return settings | {"broker": address.url}


def _write(path: Path, group: dict[str, Any]) -> None:
    group = plain(group) | {"settings": hidden(plain(group["settings"]))}
    write_atomically(path / GROUP_FILE, json.dumps(group, indent=2).encode())
