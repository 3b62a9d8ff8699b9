"""Reading a setting's value as people type it."""

import ast
import json
import re
from collections.abc import Sequence
from contextlib import suppress
from decimal import Decimal
from enum import Enum
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

from tdrl.cli.reporting import warn_of_repeat
from tdrl.errors import TdrlError

_NUMBER = re.compile(r"([+-]?\d[\d_]{0,40}\.?\d{0,40}(?:e[+-]?\d{1,2})?)([km]?)", re.IGNORECASE)
_THOUSANDS = re.compile(r",0\d\d\b|\b\d,\d{3}\b")  # 1,024 is not 1 and 24
_SWITCHES = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_NEEDS = {
    int: "a whole number",
    float: "a number",
    bool: "true or false",
    str: "text",
    Path: "a path",
}
_SEQUENCES = (tuple, list, Sequence)


class SeveralValuesError(TdrlError):
    """A setting that takes one value has been given several."""


def read_value(name: str, hint: Any, value: Any) -> Any:
    """Read a value as the type `hint`.

    Args:
        name: What the errors call the setting.
        value: Text, the list of words after a flag, or what a config file held.
    """
    if get_origin(hint) in (Union, UnionType):
        return _read_union(name, get_args(hint), value)
    container = get_origin(hint) or hint
    if container is dict:
        if not isinstance(value, dict | list):
            raise TdrlError(f"{name} takes a table of names and values, not {value!r:.60}.")
        return value if isinstance(value, dict) else read_kwargs(value, name)
    if container in _SEQUENCES:
        kinds = _members(hint)
        if isinstance(value, str) and kinds[0] not in (str, Path):  # "256, 256" or "256x256"
            if _THOUSANDS.search(value):
                raise TdrlError(f"{name} is {value!r:.60}: write its numbers without commas.")
            value = re.split(r"[,\s]+|(?<=\d)x(?=\d)", value.strip("()[] "))
        values = value if isinstance(value, list | tuple) else [value]
        kinds = kinds[:1] * len(values) if kinds[-1] is Ellipsis else kinds
        if len(values) != len(kinds):
            raise TdrlError(f"{name} takes {len(kinds)} values, not {len(values)}.")
        read = (read_value(name, *pair) for pair in zip(kinds, values, strict=True))
        return list(read) if container is list else tuple(read)
    if isinstance(value, list):
        if len(value) != 1:
            refusal = SeveralValuesError if value else TdrlError
            raise refusal(f"{name} takes one value, not {len(value)}.")
        value = value[0]
    text = str(value).strip() if isinstance(value, str | int | float) else None
    if choices := _choices(hint):
        for word, choice in choices.items():
            if text == word or (text not in choices and (text or "").lower() == word.lower()):
                return choice
        raise TdrlError(f"{name} must be one of {', '.join(choices)}; not {value!r:.60}.")
    if hint is Any:
        return literal(value) if isinstance(value, str) else value
    if hint not in _NEEDS:
        raise TdrlError(f"{name} is of a type that only Python can give: {hint}.")
    with suppress(ValueError, KeyError):
        if text is not None:
            if hint is bool:
                return _SWITCHES[text.lower()]
            readers: dict[Any, Any] = {int: _whole, float: _real}
            return readers[hint](text) if hint in readers else hint(str(value))
    refusal = SeveralValuesError if text and _is_a_list(text, hint) else TdrlError
    raise refusal(f"{name} takes {_NEEDS[hint]}, not {value!r:.60}.")


def adds_up(hint: Any) -> bool:
    """Tell whether a repeated flag of this type adds to its value, as names and tables do."""
    container = get_origin(hint) or hint
    if container in (Union, UnionType):
        return any(map(adds_up, get_args(hint)))
    if container in _SEQUENCES:
        return _members(hint)[-1] is Ellipsis and _members(hint)[0] not in (int, float)
    return container is dict


def placeholder(hint: Any) -> str:
    """Return what stands for a value of this type in the help."""
    container = get_origin(hint) or hint
    if container in (Union, UnionType):
        return placeholder([option for option in get_args(hint) if option is not NoneType][-1])
    if container in _SEQUENCES:
        return " ".join("..." if each is ... else placeholder(each) for each in _members(hint))
    words: dict[Any, str] = {int: "N", float: "X", bool: "", Path: "PATH", dict: "KEY=VALUE ..."}
    return "|".join(_choices(hint)) or words.get(container, "TEXT")


def read_kwargs(words: list[str], name: str = "--env-kwargs") -> dict[str, Any]:
    """Read `KEY=VALUE` pairs or JSON objects. A value is JSON, a Python literal, or else text."""
    kwargs: dict[str, Any] = {}
    for word in map(str, words):
        key, equals, text = word.partition("=")
        if not isinstance(table := literal(word), dict):
            key = key.replace("-", "_") if key[:1] != "-" else key
            if not (equals and key.isidentifier()):
                raise TdrlError(f"{name} takes KEY=VALUE, not {word!r:.60}.")
            table = {key: literal(text)}
        for key, value in table.items():
            if kwargs.get(key, value) != value:
                warn_of_repeat(f"{key} in {name}", value)
        kwargs |= table
    return kwargs


def literal(text: str) -> Any:
    """Read text as JSON or as a Python literal. Other text comes back as it is."""
    for read in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return read(text)
    return text


def _read_union(name: str, options: tuple[Any, ...], value: Any) -> Any:
    """As the first option that fits, where text comes last because it always does."""
    only = value[0] if isinstance(value, list) and len(value) == 1 else value
    if NoneType in options and str(only).lower() in ("none", "null"):
        return None
    kinds = [option for option in options if option is not NoneType]
    *others, last = sorted(kinds, key=lambda kind: (adds_up(kind), kind is str))
    for kind in others:
        with suppress(TdrlError):
            return read_value(name, kind, value)
    return read_value(name, last, value)


def _is_a_list(text: str, hint: Any) -> bool:
    """Whether commas part values here. They may also be in one number, such as 10,000 or 0,99."""
    is_decimal = hint is float and re.fullmatch(r"-?\d+,\d+(e-?\d+)?", text)
    return "," in text and not (is_decimal or _THOUSANDS.search(text))


def _members(hint: Any) -> tuple[Any, ...]:
    """A sequence's types, as a tuple states them."""
    kinds = get_args(hint)
    return kinds if kinds and get_origin(hint) is tuple else (*(kinds or [Any]), ...)


def _choices(hint: Any) -> dict[str, Any]:
    if isinstance(hint, type) and issubclass(hint, Enum):
        return dict(hint.__members__)
    return {str(each): each for each in get_args(hint)} if get_origin(hint) is Literal else {}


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
    text = re.sub(r"(?i)\.(inf|nan)$", r"\1", text)  # as YAML spells them
    return float(_exact(text) if _NUMBER.fullmatch(text) else text)
