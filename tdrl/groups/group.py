"""A group's runs and their settings, and `group.json`, which stores them."""

import json
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from tdrl.collectors.rabbitmq.address import PASSWORD_VARIABLE, Address
from tdrl.config.origin import Origin
from tdrl.config.record import CONFIG_FILE, GROUP_FILE, check_choices
from tdrl.config.settings import AUTO
from tdrl.config.stored import is_label, with_enum_names
from tdrl.envs.building.factory import name_of
from tdrl.errors import StorageError, TdrlError
from tdrl.files import check_format, write_atomically
from tdrl.groups.axes import OF_THE_CALL, applied, combination
from tdrl.secrecy import for_child, hidden

# Version 1 had no `made_by`. In version 2, runs differed only in their env and seed.
FORMAT, VERSION = "tdrl group", 3
LOCK_FILE = ".lock"
_NAME = re.compile(r"[\w-][\w.=+-]*")


@dataclass(frozen=True)
class Group:
    """Runs that share all settings but their own env, seed and swept values.

    Attributes:
        header: The other entries of group.json: its format, the algorithm and `made_by`; the values
            of each setting in `sweep`; and any options for `slurm` and state of a `search`.
        settings: Those that were given for all runs, with their secrets.
        runs: Each run's own settings, by the name of its folder.
        decided: For each combination, the settings of a run of it that has started.
        as_read: The group.json that all this was planned from, if there was one.
    """

    path: Path
    header: dict[str, Any]
    settings: dict[str, Any]
    runs: dict[str, dict[str, Any]]
    decided: dict[str, dict[str, Any]] = field(default_factory=dict)
    as_read: bytes | None = None

    def settings_for(self, own: Mapping[str, Any]) -> dict[str, Any]:
        """Return the settings of a new run. It takes what was decided for its first seed."""
        decided = self.decided.get(combination(own), {})
        taken = {k: v for k, v in decided.items() if self.settings.get(k) in (None, AUTO)}
        # An env that is an object is among the shared settings, or is the script's default.
        own = {k: v for k, v in own.items() if k != "env" or not (v is None or is_label(v))}
        return applied(self.settings | taken, own)

    def settings_of(self, name: str) -> dict[str, Any]:
        """Return the settings that start or resume one of the runs."""
        own, folder = self.runs[name], self.path / name
        if (folder / CONFIG_FILE).exists():
            undecided = Group(self.path, self.header, self.settings, self.runs)
            return undecided.settings_for(own) | {"resume": str(folder)}
        return self.settings_for(own) | {"run_dir": str(folder)}

    def environment(self) -> dict[str, str]:
        """Return the environment variables that hand the secrets to a run's process."""
        variables = for_child(self.settings)
        if broker := self.settings.get("broker"):
            variables[PASSWORD_VARIABLE] = Address.parse(broker).password
        return variables

    def write(self) -> None:
        """Write group.json."""
        document = {**self.header, "settings": as_stored(self.settings), "runs": self.runs}
        write_atomically(self.path / GROUP_FILE, json.dumps(document, indent=2).encode())

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Make the folder, and keep other commands out of it."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock = FileLock(self.path / LOCK_FILE, timeout=0).acquire()
        except Timeout:
            raise TdrlError(f"{self.path} is in use by a group that is still going.") from None
        except OSError as error:
            raise StorageError(f"Cannot use {self.path} for a group: {error.strerror}.") from error
        with lock:
            if group_bytes(self.path) != self.as_read:  # writing ours would drop its runs
                raise TdrlError(f"Another command has just changed {self.path}. Try again.")
            yield


def group_bytes(path: Path) -> bytes | None:
    """Return the group.json in the folder `path` as it is, or None if it cannot be read."""
    with suppress(OSError):
        return (path / GROUP_FILE).read_bytes()
    return None


def read_group(path: Path) -> dict[str, Any]:
    """Read the group.json in the folder `path`."""
    try:
        group: dict[str, Any] = json.loads((path / GROUP_FILE).read_bytes())
        check_format(path / GROUP_FILE, group, FORMAT, VERSION)
        if not {"algorithm", "settings", "runs"} <= group.keys():
            raise ValueError("it lacks an entry")
        sweep = group.setdefault("sweep", {})
        if not all(isinstance(v, list) and k not in OF_THE_CALL for k, v in sweep.items()):
            raise ValueError("its sweep is not a table of settings and their values")
        for name, own in group["runs"].items():
            is_whole = isinstance(own.get("env"), str) and isinstance(own.get("seed"), int)
            if not (is_whole and own.keys() <= {"env", "seed", *sweep} and _NAME.fullmatch(name)):
                raise ValueError("each run has a folder's name, an env, a seed and swept values")
            check_choices(applied(group["settings"], own))
        if not (group["runs"] and isinstance(group["settings"].get("steps"), int)):
            raise ValueError("it has no runs or no steps")
        if not isinstance(group.get("slurm", {}), dict):
            raise ValueError("its slurm is not a table")
        if group["version"] > 1 or "made_by" in group:
            Origin.from_json(group.get("made_by"))
    except (OSError, ValueError, TypeError, AttributeError, RecursionError) as error:
        raise StorageError(f"{path / GROUP_FILE} is damaged: {error}.") from error
    return group | {"settings": hidden(group["settings"])}


def as_plain(value: Any) -> Any:
    """Return a setting as a JSON value, with a label for whatever is an object."""

    def plain(part: Any) -> Any:
        if isinstance(part, os.PathLike):
            return os.fspath(part)
        return part.tolist() if hasattr(part, "tolist") else name_of(part)

    return json.loads(json.dumps(with_enum_names(value), default=plain))


def as_stored(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return settings as JSON values, without their secrets."""
    if settings.get("broker"):
        settings = {**settings, "broker": Address.parse(settings["broker"]).url}
    return dict(hidden({name: as_plain(value) for name, value in settings.items()}))
