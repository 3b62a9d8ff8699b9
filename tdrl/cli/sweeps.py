"""Reading the values of `--sweep` and `--space`, from flags and from config files."""

import math
import re
from typing import Any

from tdrl.cli.values import literal, read_value
from tdrl.errors import TdrlError
from tdrl.groups.axes import ENV_ARGUMENT, axis_name

_RANGE = re.compile(r"([+-]?\.?\d[\w.+-]*?)\s*\.\.\s*([+-]?\.?\d[\w.+-]*)")
_VALUES_IN_A_RANGE = 9


def read_sweep(flag: str, given: Any, kind: type, types: dict[str, Any]) -> dict[str, list[Any]]:
    """Return the values of each setting, of its own type.

    Args:
        flag: What the errors call it. Only for a search may values be a range, `LOW..HIGH`.
        given: Words such as `lr=1e-3,3e-4`, or a config file's table.
    """
    axes: dict[str, list[Any]] = {}
    for key, values in _pairs(flag, given):
        name = axis_name(kind, key)
        hint = str if name == "env" else types.get(name, Any)
        label = f"{name} in {flag}"
        if isinstance(values, str):
            is_range = flag.endswith("space") and _RANGE.fullmatch(values.strip())
            text = _without_brackets(values.strip(), hint)
            values = _spread(label, hint, is_range) if is_range else _split(label, text)
            if hint is Any:
                values, hint = list(map(literal, values)), None
        values = values if isinstance(values, list | tuple) else [values]
        if hint not in (None, Any):
            values = [read_value(label, hint, value) for value in values]
        axes.setdefault(name, []).extend(values)
    return axes


def read_env_sweep(words: list[str]) -> tuple[str, list[Any]]:
    """Return the one argument of an env that `tdrl eval --sweep` names, and its values."""
    (key, text), *others = _pairs("--sweep", words)
    key = key.replace("-", "_").removeprefix(ENV_ARGUMENT)
    if others or not key.isidentifier():
        raise TdrlError("Here --sweep takes one argument of the env, as KEY=A,B,C.")
    parts = _split(f"{key} in --sweep", text)
    if len(parts) == 1 and isinstance(listed := literal(parts[0]), list) and listed:
        return key, listed
    return key, list(map(literal, parts))


def _pairs(flag: str, given: Any) -> list[tuple[str, Any]]:
    if isinstance(given, dict):
        arguments = given.get("env_kwargs")
        if not isinstance(arguments, dict):
            return list(given.items())
        others = [(key, values) for key, values in given.items() if key != "env_kwargs"]
        return [*others, *((ENV_ARGUMENT + key, values) for key, values in arguments.items())]
    pairs: list[tuple[str, Any]] = []
    for word in map(str, given if isinstance(given, list | tuple) else [given]):
        key, equals, text = word.partition("=")
        if pairs and not equals and "," in (pairs[-1][1][-1:], word[:1]):  # "lr=1e-3, 3e-4"
            pairs[-1] = pairs[-1][0], pairs[-1][1] + word
        elif equals and key:
            pairs.append((key, text))
        else:
            raise TdrlError(
                f"{flag} takes KEY=A,B,C, not {word!r:.60}. Put commas between the values, as in "
                "lr=1e-3,3e-4 or hidden=64x64,256x256."
            )
    if not pairs:
        raise TdrlError(f"{flag} takes KEY=A,B,C.")
    return pairs


def _without_brackets(text: str, hint: Any) -> str:
    """`lr=[1e-3,3e-4]` lists values, while `hidden=[64,64]` is one."""
    if re.fullmatch(r"\[(?:[^][]|\[[^][]*\])*\]", text):
        try:
            read_value("", hint, text)
        except TdrlError:
            return text[1:-1]
    return text


def _split(label: str, text: str) -> list[str]:
    """At the commas outside brackets and quotes."""
    parts, depth = [""], 0
    for token in re.findall(r"""(?s)"(?:\\.|[^"\\])*"|'[^']*'|.""", text.strip().rstrip(",")):
        depth += (token in ("(", "[", "{")) - (token in (")", "]", "}"))
        if token == "," and not depth:
            parts.append("")
        else:
            parts[-1] += token
    if depth or not all(map(str.strip, parts)):
        raise TdrlError(f"{label} takes values with commas between them, not {text!r:.60}.")
    if any(re.fullmatch(r"0\d\d", part) for part in parts[1:]):  # 10,000 is not 10 and 0
        raise TdrlError(f"{label} is {text!r:.60}: write its numbers without commas.")
    return [part.strip() for part in parts]


def _spread(label: str, hint: Any, ends: re.Match[str]) -> list[str]:
    """Evenly over a range, or over its logarithm if it spans a factor of ten."""
    low, high = (read_value(label, float, end) for end in ends.groups())
    if not (low < high and math.isfinite(high - low)):
        raise TdrlError(f"{label} takes LOW..HIGH with the lower number first.")
    shares = [index / (_VALUES_IN_A_RANGE - 1) for index in range(_VALUES_IN_A_RANGE)]
    is_wide = low > 0 and high >= 10 * low
    values = [low * (high / low) ** s if is_wide else low + (high - low) * s for s in shares]
    try:
        read_value(label, hint, "0.5")
    except TdrlError:
        return [str(round(value)) for value in values]
    return [f"{value:.{2 if is_wide else 4}g}" for value in values]
