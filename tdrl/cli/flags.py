"""From flags to a config."""

import argparse
from dataclasses import fields
from typing import Any, TypeVar, get_type_hints

import tyro

from tdrl.algorithms import ALGORITHMS
from tdrl.cli.values import read_value
from tdrl.errors import TdrlError, suggest
from tdrl.training import RunConfig
from tdrl.training.settings import flag

Config = TypeVar("Config")
_ALIASES = {"start_seed": "seed"}


def parse_config(
    kind: type[Config], arguments: list[str], program: str, defaults: dict[str, Any]
) -> Config:
    """Flags win over a resumed run's settings, or else over `defaults` and then the preset."""
    if {"-h", "--help"} & set(arguments):
        preset = {"preset": peek(arguments, "--preset")} if peek(arguments, "--preset") else {}
        tyro.cli(kind, args=["--help"], default=kind(**defaults | preset), prog=program)
    given = read_flags(kind, arguments)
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


def read_flags(kind: Any, arguments: list[str]) -> dict[str, Any]:
    """The settings that the flags give. tyro's own errors run to a screenful, so they are ours."""
    hints, texts = setting_types(kind), dict[str, list[str]]()
    values: list[str] | None = None
    for argument in arguments:
        if argument.startswith("--"):
            name, equals, value = argument[2:].partition("=")
            name, values = name.replace("-", "_"), [value] if equals else []
            name = _ALIASES.get(name, name)
            if name.startswith("no_") and hints.get(name[3:]) is bool:
                name, values = name[3:], ["false", *values]
            if name not in hints:
                raise TdrlError(f"Unknown flag {flag(name)}.{_advice(name, hints)}")
            texts[name] = values
        elif values is None:
            raise TdrlError(f"{argument!r} belongs to no flag. --help lists the flags.")
        else:
            values.append(argument)
    return {
        name: read_value(flag(name), hints[name], given or (["true"] * (hints[name] is bool)))
        for name, given in texts.items()
    }


def setting_types(kind: Any) -> dict[str, Any]:
    hints = get_type_hints(kind)
    return {field.name: hints[field.name] for field in fields(kind)}


def _advice(name: str, hints: dict[str, Any]) -> str:
    owners = [algorithm for algorithm, kind in ALGORITHMS.items() if name in setting_types(kind)]
    if owners:
        return f" It is a flag of: {', '.join(owners)}."
    switches = [f"no_{name}" for name, hint in hints.items() if hint is bool]
    return f"{suggest(flag(name), map(flag, [*hints, *switches]))} --help lists them all."
