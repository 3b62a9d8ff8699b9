"""From flags and a config file to settings."""

import argparse
from dataclasses import fields
from pathlib import Path
from typing import Any, get_type_hints

import tyro

from tdrl.algorithms import ALGORITHMS, config_class
from tdrl.cli.config_files import read_config_file
from tdrl.cli.values import read_value
from tdrl.config.run_config import RECORD_KEYS, RunConfig
from tdrl.config.settings import flag
from tdrl.errors import TdrlError, suggest

_ALIASES = {"start_seed": "seed", "loggers": "logger"}
_OF_THE_COMMAND = {"config": str, "seeds": int, "jobs": int, "env": tuple[str, ...] | None}
_THEIR_HELP = """

--config FILE reads settings from TOML, YAML or JSON, and flags win over it. --seeds K, and several
names after --env, make a group of runs, of which --jobs N run at a time."""


def read_settings(
    kind: Any, arguments: list[str], program: str, defaults: dict[str, Any]
) -> dict[str, Any]:
    """What the user has set. For a run, `env` is a tuple, and there may be `seeds` and `jobs`."""
    is_run = issubclass(kind, RunConfig)
    if {"-h", "--help"} & set(arguments):
        preset = {"preset": peek(arguments, "--preset")} if peek(arguments, "--preset") else {}
        about = (kind.__doc__ or "") + _THEIR_HELP * is_run
        tyro.cli(
            kind,
            args=["--help"],
            default=kind(**defaults | preset),
            prog=program,
            description=about,
        )
    hints = setting_types(kind) | (_OF_THE_COMMAND if is_run else {})
    given = _from_flags(hints, arguments)
    if is_run and "config" in given:
        return _from_file(Path(given.pop("config")).expanduser(), kind.algorithm, hints) | given
    return given


def make_config(kind: Any, given: dict[str, Any], defaults: dict[str, Any]) -> Any:
    """`given` wins over a resumed run's settings, or else over `defaults` and then the preset."""
    if issubclass(kind, RunConfig) and given.get("resume") is not None:
        return kind.from_run(given["resume"], **given)
    if given.get("buffer") is not None:  # its data says which env it is
        defaults = {name: value for name, value in defaults.items() if name != "env"}
    return kind(**defaults | given)


def peek(arguments: list[str], name: str) -> str | None:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument(name, dest="value", nargs="?")
    value: str | None = parser.parse_known_args(arguments)[0].value
    return value


def setting_types(kind: Any) -> dict[str, Any]:
    hints = get_type_hints(kind)
    return {field.name: hints[field.name] for field in fields(kind)}


def _from_flags(hints: dict[str, Any], arguments: list[str]) -> dict[str, Any]:
    """tyro writes the help, but its errors run to a screenful, so the reading is ours."""
    texts: dict[str, list[str]] = {}
    values: list[str] | None = None
    for argument in arguments:
        if argument.startswith("--"):
            name, equals, value = argument[2:].partition("=")
            name, values = name.replace("-", "_"), [value] if equals else []
            name = _ALIASES.get(name, name)
            if name.startswith("no_") and hints.get(name[3:]) is bool:
                name, values = name[3:], ["false", *values]
            if name not in hints:
                switches = [f"no_{name}" for name, hint in hints.items() if hint is bool]
                nearest = _owners(name) or suggest(flag(name), map(flag, [*hints, *switches]))
                raise TdrlError(f"Unknown flag {flag(name)}.{nearest} --help lists the flags.")
            texts[name] = values
        elif values is None:
            raise TdrlError(f"{argument!r} belongs to no flag. --help lists the flags.")
        else:
            values.append(argument)
    return {
        name: read_value(flag(name), hints[name], given or (["true"] * (hints[name] is bool)))
        for name, given in texts.items()
    }


def _from_file(path: Path, algorithm: str, hints: dict[str, Any]) -> dict[str, Any]:
    table = read_config_file(path)
    if table.get("format") == "tdrl run":  # a new run, not that one again
        table = {k: v for k, v in table.items() if k not in (*RECORD_KEYS, "run_dir", "resume")}
    named = str(table.pop("algorithm", algorithm))
    if named != algorithm and config_class(named).algorithm != algorithm:
        raise TdrlError(f"{path} is for {named}, not for {algorithm}.")
    settings = {}
    for key, value in table.items():
        name = _ALIASES.get(key, key)
        if name not in hints or name == "config":
            nearest = _owners(name) or suggest(name, hints.keys() - {"config"})
            raise TdrlError(f"{path} has an unknown key, {key!r:.60}.{nearest}")
        settings[name] = read_value(f"In {path}, {key}", hints[name], value)
    return settings


def _owners(name: str) -> str:
    owners = [algorithm for algorithm, kind in ALGORITHMS.items() if name in setting_types(kind)]
    return f" It is a setting of: {', '.join(owners)}." if owners else ""
