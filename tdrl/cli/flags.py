"""The flags of a dataclass: one for each field."""

import re
import shlex
from collections import defaultdict
from typing import Any, Literal, get_args, get_type_hints

from tdrl.algorithms.registry import ALGORITHMS
from tdrl.cli.reporting import warn_of_repeat
from tdrl.cli.values import SeveralValuesError, adds_up, read_value
from tdrl.config.presets import presets_of
from tdrl.config.rules import automatic_settings, rules_of
from tdrl.config.run_config import RunConfig
from tdrl.config.settings import AUTO, flag, settings_of
from tdrl.errors import TdrlError, printable, suggest
from tdrl.secrecy import is_secret

ALIASES = {"start_seed": "seed", "loggers": "logger", "wandb_group": "experiment"}
Flags = dict[str, tuple[Any, str]]
"""The flags of a command that are not settings, each with its type and its help."""
OF_THE_COMMAND: Flags = {
    "config": (tuple[str, ...], "TOML, YAML or JSON files of settings. Flags win over them."),
    "seeds": (int, "Make a group of runs with this many seeds, as several names after --env do."),
    "sweep": (
        tuple[str, ...],
        "KEY=A,B,C ...: make a group with every combination of these settings or env arguments.",
    ),
    "jobs": (int, "The runs of a group that go at a time. Unset: as many as the cores allow."),
    "launcher": (Literal["local", "slurm"], "Make the runs on this machine, or as Slurm jobs."),
    "slurm": (dict[str, Any], "Options of sbatch, such as partition=gpu time=120 mem=8G."),
}
OF_A_SEARCH: Flags = {
    "minutes": (float, "The budget of wall time. Unset: 10, unless --trials is given."),
    "trials": (int, "The budget of trials, of which the first is the preset's."),
    "space": (
        tuple[str, ...],
        "KEY=A,B,C or KEY=LOW..HIGH ...: what to search. Unset: what the algorithm declares.",
    ),
    **{name: each for name, each in OF_THE_COMMAND.items() if name != "sweep"},
    "seeds": (int, "The fresh seeds that measure the gain. Unset: 5, or 3 to 12 as time allows."),
}


def flag_types(kind: Any, of_command: Flags = OF_THE_COMMAND) -> dict[str, Any]:
    """Return each flag's type. A `RunConfig` also has the command's, and takes several envs."""
    hints = get_type_hints(kind)
    types = {name: hints[name] for name in settings_of(kind)}
    if not issubclass(kind, RunConfig):
        return types
    if taken := sorted(types.keys() & of_command):
        raise TdrlError(f"{flag(taken[0])} is a flag of the command: rename that setting.")
    for name, field in settings_of(kind).items():
        if name in rules_of(kind) or field.default is AUTO:
            types[name] = Literal["auto"] | types[name]
        if name in automatic_settings(kind):
            types[name] |= None
    types |= {"preset": Literal[tuple(presets_of(kind))], "env": tuple[str, ...] | None}
    return {name: hint for name, (hint, _) in of_command.items()} | types


def spellings(types: dict[str, Any]) -> dict[str, str]:
    """Return the setting that each flag's name stands for: its own, an alias, or `no_` and it."""
    aliases = {alias: name for alias, name in ALIASES.items() if name in types}
    offs = {f"no_{name}": name for name, hint in types.items() if _is_switch(hint)}
    own = {name: name for name in types}
    return own | aliases | offs | own


def read_flags(arguments: list[str], types: dict[str, Any]) -> dict[str, Any]:
    """Return the settings that `arguments` give, and no others."""
    names, uses = spellings(types), defaultdict[str, list[list[str]]](list)
    for typed, words in _split(arguments):
        if typed is None:
            raise TdrlError(f"{words[0]!r} belongs to no flag. --help lists the flags.")
        if typed not in names:
            if typed == "sweep" and "space" in types:
                raise TdrlError("A search takes the values to choose from after --space.")
            advice = owners_of(typed) or suggest(flag(typed), [flag(name) for name in names])
            raise TdrlError(f"Unknown flag {flag(typed)}.{advice} --help lists the flags.")
        name = names[typed]
        if _is_switch(types[name]):
            words = ["false", *words] if typed == f"no_{name}" else words or ["true"]
        uses[name].append(words)
    given = {}
    for name, each in uses.items():
        try:
            given[name] = _value(name, types[name], each)
        except SeveralValuesError as error:
            raise pointing_to_sweeps(error, name, each[-1], types) from None
    return given


def pointing_to_sweeps(
    error: TdrlError, name: str, values: Any, types: dict[str, Any]
) -> TdrlError:
    """Return the refusal of several values for one setting, with the way to try each, if any."""
    way = next((way for way in ("sweep", "space") if way in types), None)
    name = "seed" if (name, way) == ("seeds", "sweep") else name
    if not way or name in OF_A_SEARCH or name == "broker" or is_secret(name, values):
        return error
    text = ",".join(map(str, values if isinstance(values, list) else [values]))
    words = shlex.quote(f"{name}={re.sub(', *,?', ',', text)}")
    return TdrlError(printable(f"{error} To try each: {flag(way)} {words:.200}"))


def words_after(arguments: list[str], name: str) -> list[str]:
    """Return the words that follow one flag, before it is known which other flags there are."""
    flags = _split([word for word in arguments if word != "-h"])
    return [word for typed, words in flags if typed == name for word in words]


def owners_of(name: str) -> str:
    """Return a sentence that names the algorithms with this setting, or "" if none has it."""
    owners = [algorithm for algorithm, kind in ALGORITHMS.items() if name in settings_of(kind)]
    return f" It is a setting of: {', '.join(owners)}." if owners else ""


def _split(arguments: list[str]) -> list[tuple[str | None, list[str]]]:
    """Each flag's name with its words. Only `--` starts a flag, so `-1k` and `-inf` are values."""
    flags: list[tuple[str | None, list[str]]] = []
    for word in arguments:
        if word.startswith("--") and word != "--":
            name, equals, value = word[2:].partition("=")
            flags.append((name.replace("-", "_"), [value] if equals else []))
        elif flags:
            flags[-1][1].append(word)
        else:
            flags.append((None, [word]))
    return flags


def _value(name: str, hint: Any, uses: list[list[str]]) -> Any:
    if adds_up(hint):
        return read_value(flag(name), hint, [word for words in uses for word in words])
    *earlier, last = (read_value(flag(name), hint, words) for words in uses)
    if any(value != last for value in earlier):
        warn_of_repeat(flag(name), last)
    return last


def _is_switch(hint: Any) -> bool:
    return hint is bool or get_args(hint)[:2] == (Literal["auto"], bool)
