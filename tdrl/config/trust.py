"""What the user has to give again, and a stored file cannot: code, its arguments, and secrets.

Each run leaves a mark in the user's home for the env and arguments that it was given. A file that
names the same again chooses nothing that the user has not chosen.
"""

import hashlib
import json
import os
import re
import shlex
import sys
from collections.abc import Mapping
from contextlib import suppress
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from tdrl.buffers.storage.origin import task_id
from tdrl.config.settings import flag
from tdrl.errors import TdrlError, printable
from tdrl.secrecy import HIDDEN, from_parent, hidden

_ENVS = ("env", "eval_env")
# With a colon, each names a module or a host.
_CHOICES = (*_ENVS, "controller", "termination", "broker")
_LABEL = "object:"


def remember(settings: Mapping[str, Any]) -> None:
    """Note that the user has chosen these settings, which are JSON values."""
    with suppress(OSError, RuntimeError):  # without a home, they have to be named each time
        for name in _CHOICES:
            if _is_reference(settings.get(name)) or (name in _ENVS and settings.get("env_kwargs")):
                mark = _mark(name, settings)
                mark.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                mark.touch()


def require_named(source: object, stored: Mapping[str, Any], given: Mapping[str, Any]) -> None:
    """Refuse stored settings that choose code, its arguments or a broker on the user's behalf.

    Args:
        source: What the message calls the file.
        stored: The settings in the file.
        given: The user's own, which replace those. Their `env_kwargs` join the stored ones.
    """
    own, words = given.get("env_kwargs") or {}, []
    for key, value in (stored.get("env_kwargs") or {}).items():
        if key not in own and _has(_LABEL, value):
            raise TdrlError(
                printable(
                    f"In {source}, the env's argument {key} was an object, which is not stored. "
                    f"Give it again, from Python: env_kwargs={{{key!r}: ...}}."
                )
            )
    for name in _CHOICES:
        value = stored.get(name) or ""
        if name not in given and _is_reference(value) and not _is_remembered(name, stored):
            words += [flag(name), value]
    if kwargs := unnamed_kwargs(stored, given):
        words += ["--env-kwargs", *(_spelled(key, value) for key, value in kwargs.items())]
    if words:
        raise TdrlError(
            printable(
                f"{source} chooses code to run, its arguments or a broker, and no run of yours "
                f"has used these here. If you trust them, pass: {shlex.join(words)}"
            )
        )


def unnamed_kwargs(stored: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """Return the stored arguments of an env that the user has neither given nor used before.

    A registered env may still take numbers and single words, since these name no file or code.
    """
    own = given.get("env_kwargs") or {}
    kwargs = {k: v for k, v in (stored.get("env_kwargs") or {}).items() if k not in own}
    if not kwargs or _is_remembered("env", stored):
        return {key: value for key, value in kwargs.items() if _has(_LABEL, value)}
    envs = (given.get(name, stored.get(name)) or "" for name in _ENVS)
    is_registered = all(isinstance(env, str) and ":" not in task_id(env) for env in envs)
    return {k: v for k, v in kwargs.items() if not (is_registered and _is_plain({k: v}))}


def with_secrets(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return `settings` with the secrets from a parent process, or ask for what was not stored."""
    handed, kwargs = from_parent(), dict(settings.get("env_kwargs") or {})
    own = {name: value for name, value in settings.items() if name != "env_kwargs"}
    for table, known in ((kwargs, handed.get("env_kwargs", {})), (own, handed)):
        table |= {key: known[key] for key in table if key in known and _has(HIDDEN, table[key])}
    words = [f"{flag(name)} ..." for name, value in own.items() if _has(HIDDEN, value)]
    if keys := [key for key, value in kwargs.items() if _has(HIDDEN, value)]:
        words += ["--env-kwargs", *(f"{key}=..." for key in keys)]
    if words:
        raise TdrlError(
            printable(f"Secrets are not stored, so give these again: {' '.join(words)}")
        )
    filled = {**settings, **own} | ({"env_kwargs": kwargs} if handed else {})
    hidden(filled)  # so that messages leave them out
    return filled


def _is_remembered(name: str, settings: Mapping[str, Any]) -> bool:
    with suppress(OSError, RuntimeError, ValueError):
        return _mark(name, settings).exists()
    return False


def _mark(name: str, settings: Mapping[str, Any]) -> Path:
    value = settings.get(name) or ""
    kwargs = hidden(settings.get("env_kwargs") or {}) if name in _ENVS else name
    place = _place(value.rpartition(":")[0]) if name != "broker" and _is_reference(value) else []
    digest = hashlib.sha256(
        json.dumps([value, place, kwargs], sort_keys=True, default=str).encode()
    )
    state = os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state"
    return Path(state, "tdrl", digest.hexdigest())


def _place(module: str) -> list[str]:
    """Where a module lies, found without importing: another folder's `boat.py` is other code."""
    if module.endswith(".py"):
        return [os.path.realpath(module)]
    spec = PathFinder.find_spec(module.partition(".")[0], [*sys.path, str(Path.cwd())])
    places = [] if spec is None else spec.submodule_search_locations or [spec.origin or ""]
    return sorted(set(map(os.path.realpath, places)))


def _is_reference(value: Any) -> bool:
    return isinstance(value, str) and ":" in value and not value.startswith(_LABEL)


def _is_plain(value: Any) -> bool:
    if isinstance(value, dict):
        return all(map(_is_plain, [*value, *value.values()]))
    if isinstance(value, list):
        return all(map(_is_plain, value))
    return not isinstance(value, str) or bool(re.fullmatch(r"[\w -]*", value.replace(HIDDEN, "")))


def _has(mark: str, value: Any) -> bool:
    if isinstance(value, dict | list | tuple):
        parts = value.values() if isinstance(value, dict) else value
        return any(_has(mark, part) for part in parts)
    return isinstance(value, str) and (mark in value if mark == HIDDEN else value.startswith(mark))


def _spelled(key: str, value: Any) -> str:
    if _has(HIDDEN, value):
        return f"{key}=..."
    if not key.isidentifier():
        return json.dumps({key: value})
    return f"{key}={json.dumps(value, separators=(',', ':'))}"
