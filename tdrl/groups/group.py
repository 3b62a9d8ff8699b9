"""A group's runs and their settings, and `group.json`, which stores them."""

import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tdrl.collectors.rabbitmq.address import PASSWORD_VARIABLE, Address
from tdrl.config.origin import Origin
from tdrl.config.record import CONFIG_FILE, GROUP_FILE, check_choices
from tdrl.config.settings import AUTO, spelling
from tdrl.config.stored import with_enum_names
from tdrl.errors import StorageError
from tdrl.files import check_format, write_atomically
from tdrl.secrecy import for_child, hidden

FORMAT, VERSION = "tdrl group", 2  # version 1 had no made_by


@dataclass(frozen=True)
class Group:
    """Runs that share all settings but their own env and seed.

    Attributes:
        header: The other entries of group.json: its format, the algorithm and `made_by`.
        settings: Those that were given for all runs, with their secrets.
        runs: Each run's own settings, by the name of its folder.
        decided: For each env, the settings of a run that has started on it.
    """

    path: Path
    header: dict[str, Any]
    settings: dict[str, Any]
    runs: dict[str, dict[str, Any]]
    decided: dict[str, dict[str, Any]] = field(default_factory=dict)

    def settings_of(self, name: str) -> dict[str, Any]:
        """Return the settings that start or resume a run.

        One that has yet to start takes what was decided for the first one on its env.
        """
        own, folder = self.runs[name], self.path / name
        if (folder / CONFIG_FILE).exists():
            return self.settings | own | {"resume": str(folder)}
        decided = self.decided.get(own["env"], {})
        taken = {k: v for k, v in decided.items() if self.settings.get(k) in (None, AUTO)}
        return self.settings | taken | own | {"run_dir": str(folder)}

    def first_of_each_env(self) -> list[dict[str, Any]]:
        """Return the settings of one run on each env."""
        names: dict[str, str] = {}
        for name, own in self.runs.items():
            names.setdefault(own["env"], name)
        return [self.settings_of(name) for name in names.values()]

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


def read_group(path: Path) -> dict[str, Any]:
    """Read the group.json in the folder `path`."""
    try:
        group: dict[str, Any] = json.loads((path / GROUP_FILE).read_bytes())
        check_format(path / GROUP_FILE, group, FORMAT, VERSION)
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


def as_stored(settings: dict[str, Any]) -> dict[str, Any]:
    """Return settings as JSON values, without their secrets."""
    if settings.get("broker"):
        settings = settings | {"broker": Address.parse(settings["broker"]).url}
    settings = {name: with_enum_names(value) for name, value in settings.items()}
    return dict(hidden(json.loads(json.dumps(settings, default=spelling))))
