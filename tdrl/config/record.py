"""`config.json`: a run's settings, and the record of the code that it was made with."""

import json
import platform
import sys
from dataclasses import asdict
from importlib import metadata
from pathlib import Path
from typing import Any

from tdrl.config import version1
from tdrl.config.origin import (
    Origin,
    OtherCodeError,
    present_origin,
    require_same_code,
    tell_changes,
)
from tdrl.config.provenance import git
from tdrl.config.settings import settings_of
from tdrl.errors import StorageError, TdrlError, log, printable
from tdrl.files import check_format, write_atomically
from tdrl.secrecy import hidden, hidden_words

CONFIG_FILE = "config.json"
RECORD_KEYS = (
    *("format", "version", "packages", "git_commit", "command"),
    *("made_by", "own_code", "not_default", "offline", "stopped_at", "not_applied"),
)
"""What config.json holds beside the algorithm and its settings."""
# Version 1 had no `made_by`, and its readers drop the settings that they do not know.
# Version 2 had no `own_code`, `stopped_at` or `not_applied`.
_FORMAT, _VERSION = "tdrl run", 3
_PACKAGES = ("tdrl", "torch", "torchrl", "tensordict", "numpy", "gymnasium", "dm-control", "mujoco")


def write_config(
    run_dir: Path, kind: Any, settings: dict[str, Any], changed: list[str], own_code: dict[str, Any]
) -> None:
    """Write config.json.

    Args:
        kind: The config's class.
        settings: All of its settings, as JSON values.
        changed: Those that differ from what an older run, which lacks them, was trained with.
        own_code: What `own_code` has returned.
    """
    for name in sorted(settings.keys() & {"algorithm", *RECORD_KEYS}):
        raise TdrlError(f"{CONFIG_FILE} needs the name {name!r} for itself: rename that setting.")
    versions = {"python": platform.python_version()} | {p: _version(p) for p in _PACKAGES}
    commit = git("rev-parse", "HEAD")
    document = {
        "format": _FORMAT,
        "version": _VERSION,
        "algorithm": kind.algorithm,
        **settings,
        "not_default": changed,
        "offline": kind.offline,
        "made_by": asdict(present_origin(kind)),
        "own_code": own_code,
        "packages": versions,
        "git_commit": commit and commit.decode().strip(),
        "command": hidden_words(sys.orig_argv),
    }
    write_atomically(run_dir / CONFIG_FILE, json.dumps(document, indent=2).encode())


def add_to_config(run_dir: Path, **entries: Any) -> None:
    """Record in config.json what became known during the run. Resuming drops these entries."""
    document = read_config(run_dir) | entries
    write_atomically(run_dir / CONFIG_FILE, json.dumps(document, indent=2).encode())


def read_config(run_dir: Path) -> dict[str, Any]:
    """Read a run's config.json, of any version up to the present one."""
    path = run_dir / CONFIG_FILE
    if not path.is_file():
        raise StorageError(f"{run_dir} is not a run: it has no {CONFIG_FILE}.")
    try:
        return check_config(path, json.loads(path.read_bytes()))
    except (OSError, ValueError, RecursionError) as error:
        raise StorageError(f"{path} is damaged: {error}.") from error


def check_config(path: Path, document: dict[str, Any]) -> dict[str, Any]:
    """Return a run's config without secrets, which older ones hold. `path` is for the errors."""
    check_format(path, document, _FORMAT, _VERSION)
    kinds: dict[str, type] = {"algorithm": str, "env": str, "steps": int, "seed": int}
    kinds |= {"made_by": dict, "not_default": list} if document["version"] > 1 else {}
    for key, kind in kinds.items():
        if not isinstance(document.get(key), kind):
            raise StorageError(f"{path} is damaged: it has no {key}.")
    if "made_by" in document:
        Origin.from_json(document["made_by"])
    own = document.get("own_code", {})
    if not (isinstance(own, dict) and all(isinstance(part, list) for part in own.values())):
        raise StorageError(f"{path} is damaged: its own_code is unreadable.")
    check_choices(document)
    return dict(hidden(document))


def check_choices(settings: dict[str, Any]) -> None:
    """Raise ValueError unless the stored settings that choose code have their plain form."""
    kinds = dict.fromkeys(("env", "eval_env", "broker"), str) | {"env_kwargs": dict}
    for name, kind in kinds.items():
        if settings.get(name) is not None and not isinstance(settings[name], kind):
            raise ValueError(f"its {name} is not valid")


def origin_of(folder: Path, document: dict[str, Any]) -> Origin:
    """Return what made the run or group that `document` describes. For version 1 it is a guess."""
    if "made_by" in document:
        return Origin.from_json(document["made_by"])
    if document["format"] == _FORMAT:
        return version1.guess_origin(folder, document)
    runs = started_runs(folder)
    return version1.guess_origin(runs[0], read_config(runs[0])) if runs else Origin()


def started_runs(group: Path) -> list[Path]:
    """Return the folders of those runs of a group that have started."""
    return sorted(config.parent for config in group.glob(f"*/{CONFIG_FILE}"))


def restart_hint(run_dir: Path) -> str:
    """Return the sentence that says what a new run can take from this one, or "" if nothing."""
    ways = {
        "policy.safetensors": "its networks with --init",
        "buffer": "its data with --buffer, if it is off-policy",
    }
    found = [way for name, way in ways.items() if (run_dir / name).exists()]
    return f"A new run can start from {', and from '.join(found)}." if found else ""


def require_class(folder: Path, document: dict[str, Any], kind: Any) -> None:
    """Refuse a config class that is not that of a stored run or group, or lacks a setting of it."""
    algorithm, stored, own = (
        document["algorithm"],
        origin_of(folder, document),
        present_origin(kind),
    )
    is_group = document["format"] != _FORMAT
    # In version 1, a subclass went by the name of its base.
    family = kind.__mro__ if document["version"] == 1 else [kind]
    if not stored.config and algorithm not in (getattr(base, "algorithm", "") for base in family):
        if own.config or stored:
            raise OtherCodeError.about(folder, stored, algorithm)
        raise TdrlError(
            f"{folder} is a {'group' if is_group else 'run'} of {algorithm}, not of "
            f"{kind.algorithm}. {restart_hint(folder)}".strip()
        )
    if document["version"] > 1:
        same_rest = Origin(own.config, stored.wiring, stored.networks)
        require_same_code(folder, stored, same_rest, algorithm)
    names = document["settings"].keys() if is_group else document.keys() - RECORD_KEYS
    if unknown := sorted(names - {"algorithm", *settings_of(kind)}):
        if stored and not own.config and document["version"] == 1:
            raise OtherCodeError.about(folder, stored, algorithm)
        script = version1.script_of(document)
        raise TdrlError(
            printable(
                f"{folder} has settings that {kind.algorithm} lacks: {', '.join(unknown):.200}. "
                "Resume it with the config class and the version of tdrl that made it"
                + (f", in {script}." if script else ".")
            )
        )


def require_origin(folder: Path, document: dict[str, Any], present: Origin) -> None:
    """Refuse to go on with other code than made a run or group, where its record can tell."""
    if document["version"] > 1:
        require_same_code(folder, origin_of(folder, document), present, document["algorithm"])


def tell_other_code(folder: Path, document: dict[str, Any], present: Origin) -> None:
    """Warn if a run that is about to go on may have been made by other code than the present."""
    if document["version"] > 1:
        return tell_changes(folder, origin_of(folder, document), present)
    then, now = version1.script_of(document), version1.script_of({"command": sys.orig_argv})
    if present.launcher:
        now = present.launcher[-1]
    if Path(then or "").name != Path(now or "").name and (then or present):
        log.warning(
            printable(
                f"{folder} was started by {then or 'tdrl train'}, before runs recorded their code. "
                f"It goes on with {present}."
            )
        )


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None
