"""`config.json`: a run's settings, and the record of the code that it was made with."""

import json
import platform
import subprocess
import sys
from contextlib import suppress
from dataclasses import asdict, replace
from importlib import metadata
from pathlib import Path
from typing import Any

from tdrl.config.origin import Code, Origin
from tdrl.errors import StorageError, TdrlError
from tdrl.files import check_format, write_atomically
from tdrl.secrecy import hidden, hidden_words

CONFIG_FILE, GROUP_FILE = "config.json", "group.json"
RECORD_KEYS = (
    *("format", "version", "packages", "git_commit", "command"),
    *("made_by", "own_code", "not_default", "offline", "stopped_at", "not_applied"),
    *("was_chosen", "has_finished", "measured_behaviour"),
)
"""What config.json holds beside the algorithm and its settings."""
# Version 1 had no `made_by`, and its readers drop the settings that they do not know.
# Version 2 had no `own_code`, `stopped_at`, `not_applied`, `was_chosen`, `has_finished` or
# `measured_behaviour`.
_FORMAT, _VERSION = "tdrl run", 3
_PACKAGES = ("tdrl", "torch", "torchrl", "tensordict", "numpy", "gymnasium", "dm-control", "mujoco")
_RECIPES_OF_VERSION_1 = """
    c488daa6f0493906 4e8d9bb76364d33b 44516d1f4b7588f4 15c55ac997939a6e 58ab4bab8155fcc7
    5b673d8f32fdb45d 5283f56a40e49517 1b99462c950bedde 66e128478077af08 d0ea4897d7dc49d6
    8ce55babd52c0dea 3e401b0b2b84b120 883444a0135c0363 b3afb8e30479604e 8e115289f957f41f
    cb15169278010986 6cececaa0415b5fe 32914e8f608eed2a
"""
"""The digests of those recipes whose runs equal the runs of `tdrl train`."""


def write_config(
    run_dir: Path,
    kind: Any,
    settings: dict[str, Any],
    changed: list[str],
    origin: Origin,
    own_code: dict[str, Any],
    chosen: list[str],
    behaviour: dict[str, Any] | None,
) -> None:
    """Write config.json.

    Args:
        kind: The config's class.
        settings: All of its settings, as JSON values.
        changed: Those that differ from what an older run, which lacks them, was trained with.
        own_code: What `own_code` has returned.
        chosen: The settings in which the run's first call departed from what it would do unasked.
        behaviour: What was measured of the env, if anything, with the settings that it `decided`.
    """
    if taken := sorted(settings.keys() & {"algorithm", *RECORD_KEYS}):
        raise TdrlError(f"{CONFIG_FILE} needs the name {taken[0]!r}: rename that setting.")
    versions = {"python": platform.python_version()} | {p: _version(p) for p in _PACKAGES}
    commit = git("rev-parse", "HEAD")
    document = {
        "format": _FORMAT,
        "version": _VERSION,
        "algorithm": kind.algorithm,
        **settings,
        "not_default": changed,
        "was_chosen": chosen,
        **({"measured_behaviour": behaviour} if behaviour else {}),
        "offline": kind.offline,
        "made_by": asdict(origin),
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
    if not isinstance(document.get("was_chosen", []), list):
        raise StorageError(f"{path} is damaged: its was_chosen is unreadable.")
    if not _is_behaviour(document.get("measured_behaviour", {"decided": []})):
        raise StorageError(f"{path} is damaged: its measured_behaviour is unreadable.")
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
    """Return what made the run or group that `document` describes.

    Version 1 recorded only its command. Any script that it kept a copy of counts as its wiring.
    """
    if "made_by" in document:
        return Origin.from_json(document["made_by"])
    if document["format"] != _FORMAT:
        runs = started_runs(folder)
        return origin_of(runs[0], read_config(runs[0])) if runs else Origin()
    script = started_by(document) or ""
    is_file = script.endswith(".py")
    copy = folder / "source" / (Path(script).name if is_file else f"{script.split('.')[-1]}.py")
    with suppress(OSError, ValueError):
        takes_flags, code = b"launch(" in copy.read_bytes(), Code.of_script(copy)
        if code.digest not in _RECIPES_OF_VERSION_1.split():
            launcher = (script,) if is_file else ("-m", script)
            wiring = replace(code, file=script)
            return Origin(wiring=wiring, launcher=launcher if takes_flags else ())
    return Origin()


def started_by(document: dict[str, Any]) -> str | None:
    """Return the file or module in a run's command, unless that was tdrl's own."""
    command = document.get("command")
    words = [str(word) for word in command[:4]] if isinstance(command, list) else ["tdrl"]
    if any(Path(word).stem == "tdrl" for word in words):
        return None
    if "-m" in words[:-1]:
        return words[words.index("-m") + 1]
    return next((word for word in words if word.endswith(".py")), "an interactive session")


def started_runs(group: Path) -> list[Path]:
    """Return the folders of those runs of a group that have started."""
    return sorted(config.parent for config in group.glob(f"*/{CONFIG_FILE}"))


def group_of(run_dir: Path) -> Path | None:
    """Return the folder of the group that a run belongs to, if any."""
    folder = run_dir.expanduser().resolve()
    with suppress(OSError, ValueError, LookupError, TypeError, RecursionError):
        if folder.name in json.loads((folder.parent / GROUP_FILE).read_bytes())["runs"]:
            return folder.parent
    return None


def run_of(file: Path) -> Path | None:
    """Return the folder of the run that a policy or a checkpoint lies in, if any."""
    folder = file.parent.parent if file.parent.name == "checkpoints" else file.parent
    return folder if (folder / CONFIG_FILE).is_file() else None


def config_near(path: Path) -> dict[str, Any]:
    """Return the config of the run that a path is or lies in, or {} if there is none."""
    with suppress(StorageError):  # the file may be another program's
        if folder := path if (path / CONFIG_FILE).is_file() else run_of(path):
            return read_config(folder)
    return {}


def restart_hint(run_dir: Path) -> str:
    """Return the sentence that says what a new run can take from this one, or "" if nothing."""
    ways = {
        "policy.safetensors": "its networks with --init",
        "buffer": "its data with --buffer, if it is off-policy",
    }
    found = [way for name, way in ways.items() if (run_dir / name).exists()]
    return f"A new run can start from {', and from '.join(found)}." if found else ""


def git(*arguments: str) -> bytes | None:
    """Return the output of git in the working folder, or None if that is in no repository."""
    try:
        result = subprocess.run(["git", *arguments], capture_output=True)
    except OSError:
        return None
    return result.stdout if result.returncode == 0 else None


def _is_behaviour(entry: Any) -> bool:
    if not (isinstance(entry, dict) and isinstance(names := entry.get("decided"), list)):
        return False
    are_counts = all(isinstance(v, int | None) for k, v in entry.items() if k != "decided")
    return are_counts and all(isinstance(name, str) for name in names)


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None
