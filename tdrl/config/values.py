"""A setting's value as Python's own types, checked against what its field declares."""

import os
from collections.abc import Mapping, Sequence
from functools import cache
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin, get_type_hints

import numpy as np

from tdrl.config.settings import AUTO, Range, flag, settings_of
from tdrl.errors import TdrlError


def checked_values(config: Any) -> dict[str, Any]:
    """Return a config's settings as plain values, or refuse one that its field does not allow.

    NumPy's numbers and arrays, Hydra's containers and paths become Python's numbers, tuples, dicts
    and text. One value stands for a tuple of one.
    """
    hints, values = _hints(config.__class__), {}
    for name in settings_of(config.__class__):
        value = getattr(config, name)
        values[name] = value if value is AUTO else _checked(name, value, hints[name])
    return values


@cache
def _hints(kind: type) -> dict[str, Any]:
    return get_type_hints(kind, include_extras=True)


def _checked(name: str, value: Any, hint: Any) -> Any:
    marks = hint.__metadata__ if get_origin(hint) is Annotated else ()
    kind = get_args(hint)[0] if marks else hint
    if get_origin(kind) in (Union, UnionType):
        kinds = [each for each in get_args(kind) if each is not NoneType]
        if value is None and NoneType in get_args(kind):
            return None
        kind = kinds[0] if len(kinds) == 1 else Any
    if get_origin(kind) is Annotated:  # as in `Positive | None`
        return _checked(name, value, kind)
    ranges = [mark for mark in marks if isinstance(mark, Range)]
    if get_origin(kind) is tuple and value is not None:
        value = _plain(value.tolist() if hasattr(value, "tolist") else value)
        member = get_args(kind)[0] if len({*get_args(kind)} - {...}) == 1 else Any
        members = value if isinstance(value, list | tuple) else [value]
        return tuple(_single(name, each, member, ranges) for each in members)
    value = _plain(value)
    if get_origin(kind) is dict and isinstance(value, Mapping):
        return {key: _plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple) and kind not in (int, float):
        members = tuple(_single(name, each, Any, ranges) for each in value)
        return value if hasattr(value, "_fields") else members
    return _single(name, value, kind, ranges)


def _single(name: str, value: Any, kind: Any, ranges: list[Range]) -> Any:
    value = os.fspath(value) if isinstance(value, os.PathLike) else _plain(value)
    if get_origin(kind) is Literal and value not in get_args(kind):
        choices = ", ".join(map(str, get_args(kind)))
        raise TdrlError(f"{flag(name)} must be one of {choices}; not {value!r:.60}.")
    if kind in (int, float) and getattr(value, "shape", None) == ():
        value = value.item()
    if kind is int and isinstance(value, float) and value.is_integer():
        value = int(value)  # steps=1e6
    for limit in ranges:
        if not isinstance(value, int if kind is int else int | float):
            needed = "a whole number" if kind is int else "a number"
            raise TdrlError(f"{flag(name)} must be {needed}, not {value!r:.60}.")
        if not limit.holds(value):
            raise TdrlError(f"{flag(name)} must be {limit}, not {value}.")
    return value


def _plain(value: Any) -> Any:
    """Containers of Python's own keep their identity, since an env may write to its arguments."""
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, Mapping) and _is_hydras(value):
        return {key: _plain(each) for key, each in value.items()}
    if isinstance(value, Sequence) and _is_hydras(value):
        return [_plain(each) for each in value]
    return value


def _is_hydras(value: Any) -> bool:
    return type(value).__module__.startswith("omegaconf")
