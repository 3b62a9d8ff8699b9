"""Reading a setting's value as people type it."""

import ast
import json
import re
from contextlib import suppress
from decimal import Decimal
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

from tdrl.errors import TdrlError

_NUMBER = re.compile(r"([+-]?\d[\d_]{0,40}\.?\d{0,40}(?:e[+-]?\d{1,2})?)([km]?)", re.IGNORECASE)
_SWITCHES = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_NEEDS = {int: "a whole number", float: "a number", bool: "true or false", str: "text"}


def read_value(name: str, hint: Any, value: Any) -> Any:
    """`value`, which is text or what a config file held, as the type `hint`."""
    if get_origin(hint) in (Union, UnionType):
        only = value[0] if isinstance(value, list) and len(value) == 1 else value
        if only is None or (isinstance(only, str) and only.lower() in ("none", "null")):
            return None
        hint = next(option for option in get_args(hint) if option is not NoneType)
    if get_origin(hint) is dict:
        if not isinstance(value, dict | list):
            raise TdrlError(f"{name} takes a table of names and values, not {value!r:.60}.")
        return value if isinstance(value, dict) else read_kwargs(value)
    if get_origin(hint) is tuple:
        if isinstance(value, str) and get_args(hint)[0] is not str:  # "256, 256"
            value = re.split(r"[,\s]+", value.strip("()[] "))
        kinds, values = get_args(hint), value if isinstance(value, list | tuple) else [value]
        if kinds[-1] is not Ellipsis and len(values) != len(kinds):
            raise TdrlError(f"{name} takes {len(kinds)} values, not {len(values)}.")
        return tuple(read_value(name, kinds[0], each) for each in values)
    if isinstance(value, list):
        if len(value) != 1:
            raise TdrlError(f"{name} takes one value, not {len(value)}.")
        value = value[0]
    text = str(value).strip() if isinstance(value, str | int | float) else None
    if get_origin(hint) is Literal:
        if text is None or text.lower() not in get_args(hint):
            raise TdrlError(
                f"{name} must be one of {', '.join(get_args(hint))}; not {value!r:.60}."
            )
        return text.lower()
    with suppress(ValueError, KeyError):
        if text is not None:
            readers: dict[Any, Any] = {int: _whole, float: _real, bool: _switch, str: str}
            return readers[hint](value if hint is str else text)
    raise TdrlError(f"{name} takes {_NEEDS.get(hint, hint)}, not {value!r:.60}.")


def read_kwargs(words: list[str]) -> dict[str, Any]:
    """`KEY=VALUE` pairs, or a JSON object. A value is JSON or a Python literal, or else text."""
    kwargs: dict[str, Any] = {}
    for word in map(str, words):
        key, equals, text = word.partition("=")
        if isinstance(table := literal(word), dict):
            kwargs |= table
        elif equals and key.isidentifier():
            kwargs[key] = literal(text)
        else:
            raise TdrlError(f"--env-kwargs takes KEY=VALUE, not {word!r:.60}.")
    return kwargs


def literal(text: str) -> Any:
    for read in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return read(text)
    return text


def as_count(text: str) -> str:
    """`1e6`, `100k` or `1_000` in plain digits; anything else as it is."""
    with suppress(ValueError):
        return str(_whole(text))
    return text


def _exact(text: str) -> Decimal:
    match = _NUMBER.fullmatch(text)
    if match is None:
        raise ValueError(text)
    return Decimal(match[1].replace("_", "")) * {"": 1, "k": 10**3, "m": 10**6}[match[2].lower()]


def _whole(text: str) -> int:
    number = _exact(text)
    if number != int(number):
        raise ValueError(text)
    return int(number)


def _real(text: str) -> float:
    return float(_exact(text) if _NUMBER.fullmatch(text) else text)


def _switch(text: str) -> bool:
    return _SWITCHES[text.lower()]
