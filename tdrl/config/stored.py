"""A config's settings as a run stores them, and what a resumed run may change of them."""

import json
from collections.abc import Collection, Mapping, Sequence
from enum import Enum
from functools import cache
from pathlib import Path
from typing import Any, get_args, get_origin, get_type_hints

from tdrl.config import record
from tdrl.config.origin import Origin
from tdrl.config.own_code import joined
from tdrl.config.presets import defaults_of
from tdrl.config.same_code import require_class, warn_code_changed
from tdrl.config.settings import AUTO, MayChange, flag, marks, settings_of, values_if_absent
from tdrl.config.trust import remember, require_named
from tdrl.envs.building.factory import name_of
from tdrl.envs.evaluation import MAX_DECISIONS
from tdrl.errors import TdrlError, log
from tdrl.secrecy import hidden, without_passwords

_ENVS = ("env", "eval_env")
_LABEL = "object:"
_hints = cache(get_type_hints)


def as_json(config: Any) -> dict[str, Any]:
    """Return a config's settings without secrets, and with a label for whatever is an object."""
    settings = {name: getattr(config, name) for name in settings_of(config.__class__)}
    settings |= {name: name_of(settings[name]) for name in _ENVS if settings[name] is not None}
    settings["broker"] = config.broker and without_passwords(config.broker, one_url=True)
    return {name: hidden(_to_json(value), name) for name, value in settings.items()}


def write(
    config: Any,
    origin: Origin,
    run_dir: Path,
    has_masks: bool,
    own: dict[str, list[str]],
    chosen: Collection[str] = (),
    behaviour: dict[str, Any] | None = None,
) -> None:
    """Write a run's config.json: its settings, and the running code and its versions.

    Args:
        has_masks: Whether the env gives action masks. If not, reports pool the run with those
            that are older than `action_masks`.
        own: What `own_code` has returned.
        chosen: The settings in which a new run departs from what it would do unasked.
        behaviour: What was measured of the env, with the settings that it has `decided`.
    """
    kind, settings = type(config), as_json(config)
    older = defaults_of(kind, config.preset) | values_if_absent(kind)
    older = _to_json({name: None if value is AUTO else value for name, value in older.items()})
    older["action_masks"] |= config.action_masks and not has_masks
    changed = [name for name, value in settings.items() if older.get(name) != value]
    before = record.read_config(run_dir) if (run_dir / record.CONFIG_FILE).exists() else {}
    own = joined(before.get("own_code", {}), own)
    first = before.get("was_chosen", sorted(chosen))
    record.write_config(run_dir, kind, settings, changed, origin, own, first, behaviour)
    remember(settings)


def settings_in(kind: type, document: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings of a config class as the run of this config.json was trained with."""
    hints, defaults = _hints(kind), defaults_of(kind)
    if document["algorithm"] == kind.algorithm:  # type: ignore[attr-defined]
        defaults = defaults_of(kind, document.get("preset"))
    names = settings_of(kind).keys() & document.keys()
    stored = {name: _from_json(hints[name], document[name], defaults.get(name)) for name in names}
    return values_if_absent(kind) | stored


def from_json(kind: type, settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return some settings of a config class with their own types, if they were JSON values."""
    hints = _hints(kind)
    return {name: _from_json(hints.get(name), value, None) for name, value in settings.items()}


def to_resume(kind: type, run_dir: Path, changes: Mapping[str, Any]) -> dict[str, Any]:
    """Return a run's settings with `changes`, or refuse a run that this class cannot resume."""
    document = record.read_config(run_dir)
    require_class(run_dir, document, kind)
    require_named(run_dir, document, changes)
    stored = settings_in(kind, document)
    kwargs = {**(stored.get("env_kwargs") or {}), **(changes.get("env_kwargs") or {})}
    of_the_call = {"run_dir": None, "resume_if_exists": False}
    settings = {**stored, **of_the_call, **changes, "env_kwargs": kwargs}
    for name, value in settings.items():
        if is_label(value) and name not in _ENVS:
            raise TdrlError(
                f"The run's {name} was an object, {value.removeprefix(_LABEL):.60}. Give it again, "
                f"from Python: from_run(folder, {name}=...)."
            )
    return settings


def check_resumes(config: Any, origin: Origin, run_dir: Path, imports: Sequence[str] = ()) -> None:
    """Refuse to go on with a run if this resolved config would change its course.

    `imports` has the hash of the user's modules as they are now, if the run uses any.
    """
    kind, document = type(config), record.read_config(run_dir)
    require_class(run_dir, document, kind)
    saved, hint = kind(**settings_in(kind, document)), record.restart_hint(run_dir)
    if saved.distributed != config.distributed:
        raise TdrlError(
            f"{run_dir} was started {'with' if saved.distributed else 'without'} workers, and "
            f"resuming cannot change that. {hint}"
        )
    free = may_change(kind, saved.max_episode_steps, config.max_episode_steps)
    ours, theirs = as_json(config), as_json(saved)
    for name in sorted(ours.keys() - free):
        before = getattr(saved, name)
        if before is not AUTO and ours[name] != theirs[name] and getattr(config, name) != before:
            raise TdrlError(
                f"{run_dir} was started with {flag(name)} {before}, and resuming cannot change "
                f"that. {hint}"
            )
    if "max_episode_steps" in free:
        log.warning(
            f"From here on, episodes end after {config.max_episode_steps:,} frames. The earlier "
            f"returns of {run_dir} are of episodes without that limit."
        )
    warn_code_changed(run_dir, document, origin, imports)


def may_change(kind: type, old_limit: int | None, new_limit: int | None) -> set[str]:
    """Return the settings that a resumed run may change.

    `max_episode_steps` is one of them if the run had no limit that could end an evaluation.
    """
    was_endless = old_limit is None or old_limit >= MAX_DECISIONS
    is_first_limit = was_endless and new_limit and (old_limit is None or new_limit < old_limit)
    return {*marks(kind, MayChange), *(["max_episode_steps"] if is_first_limit else [])}


def _to_json(value: Any) -> Any:
    def label(part: Any) -> str:
        return part.name if isinstance(part, Enum) else name_of(part)

    return json.loads(json.dumps(with_enum_names(value), default=label))


def with_enum_names(value: Any) -> Any:
    """Return a setting with names for its Enums. JSON would write an IntEnum as its number."""
    if isinstance(value, tuple | list):
        return [with_enum_names(each) for each in value]
    return value.name if isinstance(value, Enum) and value is not AUTO else value


def _from_json(hint: Any, value: Any, default: Any) -> Any:
    """An Enum is stored by its name, and an object by a label that only the default can fill."""
    if is_label(value) and _to_json(default) == value:
        return default
    if isinstance(value, list):
        is_nested = sum(get_origin(part) is tuple for part in _parts(hint)) > 1
        return tuple(
            each if isinstance(each, list) and not is_nested else _from_json(hint, each, None)
            for each in value
        )
    for kind in _parts(hint):
        if isinstance(kind, type) and issubclass(kind, Enum) and isinstance(value, str):
            return kind.__members__.get(value, value)
    return value


def _parts(hint: Any) -> list[Any]:
    return [hint, *(part for argument in get_args(hint) for part in _parts(argument))]


def is_label(value: Any) -> bool:
    """Tell whether a stored value stands for an object, which is not stored."""
    return isinstance(value, str) and value.startswith(_LABEL)
