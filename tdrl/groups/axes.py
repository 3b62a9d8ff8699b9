"""What the runs of a group differ in: the env, the seed, and each swept setting."""

import difflib
import itertools
import json
import math
import re
from collections.abc import Container, Iterable, Mapping
from typing import Any

from tdrl.algorithms.registry import ALGORITHMS
from tdrl.config.settings import flag, settings_of, spelling
from tdrl.errors import TdrlError, printable
from tdrl.secrecy import hidden

MAX_RUNS = 10_000
ENV_ARGUMENT = "env_kwargs."
OF_THE_CALL = ("resume", "resume_if_exists", "run_dir", "print_config")
"""The settings that a group does not store."""
Axes = dict[str, list[Any]]


def axis_name(kind: type, key: str) -> str:
    """Return the setting that a user's key stands for, or `env_kwargs.KEY` for an env argument."""
    key = str(key).strip()
    name, settings = key.lstrip("-").replace("-", "_"), settings_of(kind)
    if name.lower().startswith(ENV_ARGUMENT) and name[len(ENV_ARGUMENT) :]:
        return ENV_ARGUMENT + key.partition(".")[2]
    name = name.lower() if name not in settings and name.lower() in settings else name
    if name in (*OF_THE_CALL, "broker", "env_kwargs", "algorithm", "seeds", "jobs"):
        advice = {
            "env_kwargs": "Name one of them, as env_kwargs.KEY.",
            "algorithm": "Make a group for each, and give all of their folders to `tdrl report`.",
        }
        raise TdrlError(f"{name} cannot vary within a group. {advice.get(name, '')}".strip())
    if name in settings:
        return name
    nearest = difflib.get_close_matches(name.lower(), settings, n=1, cutoff=0.8)
    is_anothers = any(name in settings_of(other) for other in ALGORITHMS.values())
    if nearest or is_anothers or not name.isidentifier():
        raise TdrlError(
            f"{kind.algorithm} has no setting {key!r:.60}."  # type: ignore[attr-defined]
            + "".join(f" Did you mean {each}?" for each in nearest)
            + printable(f" For an argument of the env, write {ENV_ARGUMENT}{key:.60}.")
        )
    return ENV_ARGUMENT + name


def check_values(name: str, values: list[Any]) -> None:
    """Refuse values, in their stored form, that a folder of runs could not record."""
    if not values:
        raise TdrlError(f"The sweep of {name} has no values.")
    if name == "seed" and not all(type(value) is int and value >= 0 for value in values):
        raise TdrlError("Seeds are whole numbers, from 0 up.")
    if name == "env" and not all(isinstance(value, str) for value in values):
        raise TdrlError("Give each of several envs by its name, or as 'module:factory'.")
    if '"object:' in json.dumps(values):
        raise TdrlError(
            f"The values of {name} must be numbers, text or lists of them, which a group stores."
        )
    if any(hidden(value, name.removeprefix(ENV_ARGUMENT)) != value for value in values):
        raise TdrlError(f"{name} is a secret, which is not stored. Make a group for each value.")


def identity(value: Any) -> str:
    """Return text that is the same for equal stored values, such as 1 and 1.0."""

    def number(text: str) -> float:
        return int(real) if (real := float(text)).is_integer() else real

    return json.dumps(json.loads(json.dumps(value), parse_float=number), sort_keys=True)


def distinct(values: Iterable[Any]) -> list[Any]:
    """Return stored values without their repeats, in order."""
    found: dict[str, Any] = {}
    for value in values:
        found.setdefault(identity(value), value)
    return list(found.values())


def combination(own: Mapping[str, Any]) -> str:
    """Return what a run's own settings have in common with those of its other seeds."""
    return identity({name: value for name, value in own.items() if name != "seed"})


def grid(axes: Axes, seeds: int) -> list[dict[str, Any]]:
    """Return every combination of the values. Each is to be run with this many `seeds`."""
    if (count := math.prod(map(len, axes.values())) * seeds) > MAX_RUNS:
        raise TdrlError(
            f"That makes {count:,} runs, and a group may have {MAX_RUNS:,}. Give fewer values, or "
            "let `tdrl tune` search them."
        )
    return [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]


def applied(settings: Mapping[str, Any], own: Mapping[str, Any]) -> dict[str, Any]:
    """Return shared settings with a run's own in their place, and its env arguments joined."""
    plain = {name: value for name, value in own.items() if not name.startswith(ENV_ARGUMENT)}
    arguments = {name.removeprefix(ENV_ARGUMENT): own[name] for name in own if name not in plain}
    if arguments:
        plain["env_kwargs"] = {**(settings.get("env_kwargs") or {}), **arguments}
    return {**settings, **plain}


def flattened(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return settings with an entry for each env argument too, under its name in a sweep."""
    arguments = settings.get("env_kwargs") or {}
    return {**settings, **{ENV_ARGUMENT + key: value for key, value in arguments.items()}}


def described(own: Mapping[str, Any]) -> str:
    """Return some settings for a message: `lr=0.001, hidden=64 64`."""
    pairs = (f"{name.removeprefix(ENV_ARGUMENT)}={spelling(value)}" for name, value in own.items())
    return printable(", ".join(pairs))


def folder_name(own: Mapping[str, Any], taken: Container[str]) -> str:
    """Return a name such as `Hopper-v5_lr=0.001_seed0`. `taken` has others, in lower case."""
    parts = [re.sub(r"[^\w-]+", "_", own["env"])[-60:]]
    for name, value in own.items():
        if name not in ("env", "seed"):
            spelled = spelling(value).replace(" ", "x" if isinstance(value, list) else "_")
            text = f"{name.removeprefix(ENV_ARGUMENT)}={spelled[-24:]}"
            parts.append(re.sub(r"[^\w.=+-]+", "_", text))
    stem = "_".join(parts).encode()[:160].decode(errors="ignore")
    stems = itertools.chain([stem], (f"{stem}_{number}" for number in itertools.count(1)))
    names = (f"{each}_seed{own['seed']}" for each in stems)
    return next(name for name in names if name.lower() not in taken)


def given_twice(name: str) -> TdrlError:
    """Return the refusal of a setting that has one value and several."""
    what = f"--env-kwargs {name.partition('.')[2]}" if "." in name else flag(name)
    return TdrlError(
        printable(f"{what} varies within the group, so it cannot also have one value.")
    )
