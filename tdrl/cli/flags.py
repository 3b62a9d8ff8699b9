"""From flags to a config."""

import argparse
import re
from dataclasses import fields
from decimal import Decimal
from typing import Any, TypeVar

import tyro

from tdrl.errors import TdrlError, suggest
from tdrl.training import RunConfig
from tdrl.training.settings import flag

Config = TypeVar("Config")
_ALIASES = {"--start-seed": "--seed"}
_NUMBER = re.compile(r"(\d[\d_]*\.?\d*(?:e\+?\d{1,2})?)([km]?)", re.IGNORECASE)


def parse_config(
    kind: type[Config], arguments: list[str], program: str, defaults: dict[str, Any]
) -> Config:
    """Flags win over a resumed run's settings, or else over `defaults` and then the preset."""
    arguments = _tidy(kind, arguments)
    base = _base(kind, arguments, defaults) if issubclass(kind, RunConfig) else kind(**defaults)
    config: Config = tyro.cli(kind, args=arguments, default=base, prog=program)
    return config


def _base(kind: type[RunConfig], arguments: list[str], defaults: dict[str, Any]) -> Any:
    resume, preset = peek(arguments, "--resume"), peek(arguments, "--preset")
    if resume is not None:
        return kind.from_run(resume)
    if peek(arguments, "--buffer") is not None:  # its data says which env it is
        defaults = {name: value for name, value in defaults.items() if name != "env"}
    return kind(**{**defaults, **({"preset": preset} if preset else {})})


def peek(arguments: list[str], name: str) -> str | None:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument(name, dest="value", nargs="?")
    value: str | None = parser.parse_known_args(arguments)[0].value
    return value


def _tidy(kind: Any, arguments: list[str]) -> list[str]:
    """Accept underscores in flags, and counts such as 1e6 or 100k; refuse unknown flags briefly."""
    types = {flag(field.name): str(field.type) for field in fields(kind)}
    switches = [f"--no-{name[2:]}" for name, hint in types.items() if "bool" in hint]
    known = [*types, *switches, "--help"]
    tidy, counting = [], False
    for argument in arguments:
        values = [argument]
        if argument.startswith("--"):
            name, equals, value = argument.partition("=")
            name = name.replace("_", "-")
            name = _ALIASES.get(name, name)
            if name not in known:
                raise TdrlError(
                    f"Unknown flag {name}.{suggest(name, known)} --help lists them all."
                )
            counting = bool(re.search(r"\bint\b", types.get(name, "")))
            tidy.append(name)
            values = [value] if equals else []
        tidy += [as_count(value) if counting else value for value in values]
    return tidy


def as_count(text: str) -> str:
    match = _NUMBER.fullmatch(text)
    if match is None:
        return text
    scale = {"": 1, "k": 10**3, "m": 10**6}[match[2].lower()]
    number = Decimal(match[1].replace("_", "")) * scale
    return str(int(number)) if number == int(number) else text
