"""From flags and config files to a config."""

import shlex
from pathlib import Path
from typing import Any

from tdrl.algorithms.registry import config_class, installed_class
from tdrl.cli.config_files import read_config_file
from tdrl.cli.flags import (
    ALIASES,
    OF_THE_COMMAND,
    Flags,
    flag_types,
    owners_of,
    pointing_to_sweeps,
    read_flags,
    words_after,
)
from tdrl.cli.sweeps import read_sweep
from tdrl.cli.values import SeveralValuesError, read_value
from tdrl.config.origin import Code, Origin
from tdrl.config.presets import defaults_of
from tdrl.config.record import CONFIG_FILE, RECORD_KEYS, origin_of
from tdrl.config.run_config import RunConfig
from tdrl.config.same_code import tdrl_program
from tdrl.config.settings import flag, settings_of, values_if_absent
from tdrl.config.trust import require_named
from tdrl.errors import TdrlError, printable, suggest
from tdrl.groups.axes import ENV_ARGUMENT, flattened
from tdrl.modules.saving.form import POLICY_FILE

_AXES = ("sweep", "space")


def read_settings(
    kind: Any, arguments: list[str], own_parts: bool = False, of_command: Flags = OF_THE_COMMAND
) -> dict[str, Any]:
    """Return what the user has set by flags and config files.

    Args:
        kind: A dataclass. For a `RunConfig`, `env` comes back as a tuple, and there may also be
            the flags `of_command`.
        own_parts: Whether a script's own function gets the config, in place of `tdrl.train`.
    """
    types = flag_types(kind, of_command)
    given = read_flags(arguments, types)
    if not issubclass(kind, RunConfig):
        return given
    given |= {
        n: read_sweep(flag(n), given[n], kind, types)
        for n in _AXES
        if n in of_command.keys() & given
    }
    if given.get("config") == ():
        raise TdrlError("--config takes a file's name.")
    from_files: dict[str, Any] = {}
    for file in given.pop("config", ()):
        path = Path(file).expanduser()
        table = read_config_file(path)
        _require_algorithm(path, str(table.pop("algorithm", kind.algorithm)), kind)
        came_with_a_run = "format" in table or _lies_in_a_run(path)
        if table.get("format") == "tdrl run":
            if not own_parts:
                _require_no_other_code(path, table, kind)
            table = _for_a_new_run(path, table, kind, given.get("preset"))
        settings = _read_table(path, table, kind, types)
        if came_with_a_run:
            if chooses := sorted(settings.keys() & {*_AXES, "slurm"} & of_command.keys()):
                raise TdrlError(f"{path} came with a run, and no run's config has {chooses[0]}.")
            for env in settings.get("env") or [None]:
                own = given | ({"env": " ".join(given["env"] or ())} if "env" in given else {})
                require_named(path, settings | {"env": env}, own)
        from_files = _joined(from_files, settings)
    return _joined(from_files, given)


def make_config(kind: Any, given: dict[str, Any], defaults: dict[str, Any]) -> Any:
    """Make the config. `given` wins over a resumed run, or else over `defaults` and the preset."""
    if issubclass(kind, RunConfig) and given.get("resume") is not None:
        return kind.from_run(given["resume"], **given)
    if given.get("buffer") or given.get("init"):  # they say which env it is
        defaults = {name: value for name, value in defaults.items() if name != "env"}
    if missing := sorted(settings_of(kind).keys() - defaults_of(kind) - {*defaults, *given}):
        raise TdrlError(f"{flag(missing[0])} has no default, so it must be given.")
    if issubclass(kind, RunConfig):
        given = given | {"_of_script": tuple(sorted(defaults.keys() - given.keys()))}
    return kind(**defaults | given)


def class_in_files(arguments: list[str]) -> Any:
    """Return the built-in or installed config class that the files of `--config` name, if any."""
    for file in reversed(words_after(arguments, "config")):
        path = Path(file).expanduser()
        if "algorithm" in (table := read_config_file(path)):
            name, own = str(table["algorithm"]), _origin_in(path, table).config
            kind = installed_class(name)
            if kind is None and (own or ":" in name):
                words = [*tdrl_program(), "train", own.name if own else name, *arguments]
                raise TdrlError(
                    f"{path} is for an algorithm outside tdrl. To import it, name it: "
                    f"{printable(shlex.join(words))}"
                )
            return kind or config_class(name)
    return None


def _read_table(
    path: Path, table: dict[str, Any], kind: type, types: dict[str, Any]
) -> dict[str, Any]:
    names = ALIASES | {name.lower(): name for name in types if name != "config"}
    settings = {}
    for key, value in table.items():
        if (name := names.get(key)) is None:
            nearest = owners_of(key) or suggest(key, types.keys() - {"config"})
            raise TdrlError(f"{path} has an unknown key, {key!r:.60}.{nearest}")
        if name in settings:
            raise TdrlError(f"In {path}, {name} is set twice, once as {key}.")
        if name in _AXES and name not in settings_of(kind):
            settings[name] = read_sweep(f"{path}'s {name}", value, kind, types)
            continue
        try:
            settings[name] = read_value(f"In {path}, {key}", types[name], value)
        except SeveralValuesError as error:
            raise pointing_to_sweeps(error, name, value, types) from None
    return settings


def _for_a_new_run(
    path: Path, table: dict[str, Any], kind: type, preset: str | None
) -> dict[str, Any]:
    """The settings in a run's config.json. An older run lacks the newer ones."""
    if preset not in (None, table.get("preset")):
        raise TdrlError(
            f"{path} holds every setting of a run, so --preset {preset} would change none. "
            "Leave one of the two out."
        )
    left_out = (*RECORD_KEYS, "run_dir", "resume", "resume_if_exists")
    settings = {k: v for k, v in table.items() if k not in left_out}
    return {name.lower(): value for name, value in values_if_absent(kind).items()} | settings


def _require_no_other_code(path: Path, table: dict[str, Any], kind: Any) -> None:
    origin = _origin_in(path, table)
    if origin.wiring or origin.networks or (origin.config and not Code.of_class(kind)):
        raise TdrlError(
            f"The run of {path} was made by {origin}, and this one would be plain "
            f"{kind.algorithm}. Give the file to that code. To train plain {kind.algorithm} with "
            "its settings, copy the file to another folder, without its made_by."
        )


def _require_algorithm(path: Path, named: str, kind: Any) -> None:
    """A file may be for the class or for one of its bases. Nothing that it names is imported."""
    names = {getattr(base, "algorithm", None) for base in kind.__mro__}
    if named in names or named.partition(":")[2] == kind.__qualname__:
        return
    if installed_class(named) not in kind.__mro__:
        raise TdrlError(f"{path} is for {printable(named):.60}, not for {kind.algorithm}.")


def _origin_in(path: Path, table: dict[str, Any]) -> Origin:
    is_version_1 = table.get("format") == "tdrl run" and str(table.get("version")) == "1"
    try:
        return origin_of(path.parent, table) if "made_by" in table or is_version_1 else Origin()
    except ValueError as error:
        raise TdrlError(f"{path} is damaged: {error}.") from error


def _lies_in_a_run(path: Path) -> bool:
    return path.name == CONFIG_FILE and path.with_name(POLICY_FILE).exists()


def _joined(below: dict[str, Any], above: dict[str, Any]) -> dict[str, Any]:
    """A table such as `env_kwargs` is joined key by key, unless the one above is empty.

    Of one value and a sweep of the same setting, the one above counts.
    """
    for way in (way for way in _AXES if isinstance(below.get(way) or above.get(way), dict)):
        varied, single = above.get(way, {}), flattened(above)
        arguments = (below.get("env_kwargs") or {}).items()
        below = {name: value for name, value in below.items() if name not in varied}
        if arguments:
            below["env_kwargs"] = {k: v for k, v in arguments if ENV_ARGUMENT + k not in varied}
        if way in below:
            below[way] = {name: each for name, each in below[way].items() if name not in single}
    tables = (k for k, v in above.items() if v and isinstance(v, dict) and below.get(k))
    return below | above | {key: below[key] | above[key] for key in tables}
