"""From flags and config files to settings."""

import argparse
import inspect
import shlex
from pathlib import Path
from typing import Any, Literal, get_type_hints

from tdrl.algorithms.registry import ALGORITHMS, config_class, installed_class
from tdrl.cli.config_files import read_config_file
from tdrl.cli.settings_parser import SettingsParser, field_help
from tdrl.cli.values import read_value
from tdrl.config.origin import Origin, present_origin, tdrl_program
from tdrl.config.presets import defaults_of, preset_values, presets_of
from tdrl.config.record import CONFIG_FILE, RECORD_KEYS
from tdrl.config.rules import automatic_settings, rules_of
from tdrl.config.run_config import RunConfig
from tdrl.config.settings import AUTO, flag, settings_of, spelling, values_if_absent
from tdrl.config.trust import require_named
from tdrl.errors import TdrlError, printable, suggest
from tdrl.modules.saving.form import POLICY_FILE

_ALIASES = {"start_seed": "seed", "loggers": "logger", "wandb_group": "experiment"}
_OF_THE_COMMAND = {
    "config": (tuple[str, ...], "TOML, YAML or JSON files of settings. Flags win over them."),
    "seeds": (int, "Make a group of runs with this many seeds, as several names after --env do."),
    "jobs": (int, "The runs of a group that go at a time. Unset: as many as the cores allow."),
}


def read_settings(
    kind: Any, arguments: list[str], program: str, defaults: dict[str, Any]
) -> dict[str, Any]:
    """Return what the user has set by flags and config files. `--help` prints and exits.

    Args:
        kind: A dataclass. For a `RunConfig`, `env` comes back as a tuple, and there may also be
            `seeds` and `jobs`.
        program: The words before the flags, for the help.
        defaults: A script's own defaults, for the help.
    """
    is_run, hints, texts = issubclass(kind, RunConfig), setting_types(kind), {}
    if {"-h", "--help"} & set(arguments):
        preset = (peek(arguments, "--preset") or "").lower() or defaults.get("preset")
        texts = _help(kind, preset, defaults)
    if is_run:
        if taken := sorted(hints.keys() & _OF_THE_COMMAND):
            raise TdrlError(f"{flag(taken[0])} is a flag of the command: rename that setting.")
        hints = {name: hint for name, (hint, _) in _OF_THE_COMMAND.items()} | hints
        hints["env"] = tuple[str, ...] | None
        texts |= {name: text for name, (_, text) in _OF_THE_COMMAND.items()}
    about = inspect.cleandoc(kind.__doc__ or "")
    made_up = about.startswith(f"{kind.__name__}(")  # by dataclass, for a class without one
    parser = SettingsParser(program, "" if made_up else about, _owners)
    for name, hint in hints.items():
        aliases = [
            alias for alias, meant in _ALIASES.items() if meant == name and alias not in hints
        ]
        parser.add_setting(name, hint, texts.get(name, ""), aliases)
    given = parser.read(arguments)
    if not is_run:
        return given
    if given.get("config") == ():
        raise TdrlError("--config takes a file's name.")
    from_files: dict[str, Any] = {}
    for file in given.pop("config", ()):
        path = Path(file).expanduser()
        settings = _from_file(path, kind, hints, given.get("preset"))
        if _is_of_a_run(path):
            for env in settings.get("env") or [None]:
                own = given | ({"env": " ".join(given["env"] or ())} if "env" in given else {})
                require_named(path, settings | {"env": env}, own)
        from_files = _over(from_files, settings)
    return _over(from_files, given)


def make_config(kind: Any, given: dict[str, Any], defaults: dict[str, Any]) -> Any:
    """Make the config. `given` wins over a resumed run, or else over `defaults` and the preset."""
    if issubclass(kind, RunConfig) and given.get("resume") is not None:
        return kind.from_run(given["resume"], **given)
    if given.get("buffer") or given.get("init"):  # they say which env it is
        defaults = {name: value for name, value in defaults.items() if name != "env"}
    if missing := sorted(settings_of(kind).keys() - defaults_of(kind) - {*defaults, *given}):
        raise TdrlError(f"{flag(missing[0])} has no default, so it must be given.")
    return kind(**defaults | given)


def peek(arguments: list[str], name: str) -> str | None:
    """Return the value of the flag `name`, before it is known which other flags there are."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument(name, dest="value", nargs="?")
    value: str | None = parser.parse_known_args(arguments)[0].value
    return value


def setting_types(kind: Any) -> dict[str, Any]:
    """Return the type of each setting of a dataclass. That of `preset` lists its presets."""
    hints = get_type_hints(kind)
    if issubclass(kind, RunConfig):
        hints["preset"] = Literal[tuple(presets_of(kind))]
        for name in rules_of(kind).keys() - {n for n, hint in hints.items() if hint is bool}:
            hints[name] = Literal["auto"] | hints[name]
        for name in automatic_settings(kind):
            hints[name] |= None
    return {name: hints[name] for name in settings_of(kind)}


def class_in_files(arguments: list[str]) -> Any:
    """Return the config class that the files after `--config` name, or None if they name none.

    It must be built in or installed.
    """
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--config", nargs="*", action="extend", type=Path, default=[])
    paths = [path.expanduser() for path in parser.parse_known_args(arguments)[0].config]
    for path in reversed(paths):
        if "algorithm" in (table := read_config_file(path)):
            return _class_named(path, table, arguments)
    return None


def _help(kind: Any, preset: str | None, given: dict[str, Any]) -> dict[str, str]:
    """Each setting's text, which ends with the value that a run would use, or with auto."""
    texts, values = field_help(kind), defaults_of(kind, preset) | given
    ruled: set[str] = set()
    if issubclass(kind, RunConfig):
        ruled = rules_of(kind).keys() - preset_values(kind, values["preset"]).keys() - given.keys()
    for name, value in values.items():
        shown = "" if value is AUTO or value in (None, (), {}) else spelling(value)
        if name in ruled:
            shown, usual = "auto", f" Where no rule applies: {shown}." if shown else ""
            texts[name] = texts.get(name, "") + usual
        if shown:
            texts[name] = f"{texts.get(name, '')} (default: {shown})"
    return texts


def _class_named(path: Path, table: dict[str, Any], arguments: list[str]) -> Any:
    name, config = str(table["algorithm"]), _origin_in(path, table).config
    kind = installed_class(name)
    if kind is None and (config or ":" in name):
        words = [*tdrl_program(), "train", config.name if config else name, *arguments]
        raise TdrlError(
            f"{path} is for code outside tdrl, and a file's word is not enough to import that. "
            f"If you trust it, name it: {printable(shlex.join(words))}"
        )
    return kind or config_class(name)


def _origin_in(path: Path, table: dict[str, Any]) -> Origin:
    try:
        return Origin.from_json(table["made_by"]) if "made_by" in table else Origin()
    except ValueError as error:
        raise TdrlError(f"{path} is damaged: {error}.") from error


def _from_file(path: Path, kind: Any, hints: dict[str, Any], preset: str | None) -> dict[str, Any]:
    table = read_config_file(path)
    _check_algorithm(path, str(table.pop("algorithm", kind.algorithm)), kind)
    if table.get("format") == "tdrl run":  # a new run, not that one again
        if preset not in (None, table.get("preset")):
            raise TdrlError(
                f"{path} holds every setting of a run, so --preset {preset} would change none. "
                "Leave one of the two out."
            )
        origin, present = _origin_in(path, table), present_origin(kind)
        if origin and not (present or present.launcher):
            raise TdrlError(
                f"The run of {path} was made by {origin}, and this one would be plain "
                f"{kind.algorithm}. Give the file to that code; or, to train plain "
                f"{kind.algorithm} with its settings, take made_by out of a copy."
            )
        table = {k: v for k, v in table.items() if k not in (*RECORD_KEYS, "run_dir", "resume")}
        table = values_if_absent(kind) | table  # an older run lacks the newer settings
    settings = {}
    for key, value in table.items():
        name = key if key in hints else _ALIASES.get(key, key)
        name = next((known for known in hints if known.lower() == name), name)
        if name not in hints or name == "config":
            nearest = _owners(name) or suggest(name, hints.keys() - {"config"})
            raise TdrlError(f"{path} has an unknown key, {key!r:.60}.{nearest}")
        if name in settings:
            raise TdrlError(f"In {path}, {name} is set twice, once as {key}.")
        settings[name] = read_value(f"In {path}, {key}", hints[name], value)
    return settings


def _is_of_a_run(path: Path) -> bool:
    """Such a file came with a run, and the user has not written it."""
    in_run = path.name == CONFIG_FILE and path.with_name(POLICY_FILE).exists()
    return in_run or "format" in read_config_file(path)


def _check_algorithm(path: Path, named: str, kind: Any) -> None:
    """A file may be for the class or for one of its bases. Nothing that it names is imported."""
    names = {getattr(base, "algorithm", None) for base in kind.__mro__}
    if named in names or named.partition(":")[2] == kind.__qualname__:
        return
    if installed_class(named) not in kind.__mro__:
        raise TdrlError(f"{path} is for {printable(named):.60}, not for {kind.algorithm}.")


def _over(below: dict[str, Any], above: dict[str, Any]) -> dict[str, Any]:
    """A table such as `env_kwargs` is joined key by key, unless the one above is empty."""
    tables = (k for k, v in above.items() if v and isinstance(v, dict) and below.get(k))
    return below | above | {key: below[key] | above[key] for key in tables}


def _owners(name: str) -> str:
    owners = [algorithm for algorithm, kind in ALGORITHMS.items() if name in settings_of(kind)]
    return f" It is a setting of: {', '.join(owners)}." if owners else ""
