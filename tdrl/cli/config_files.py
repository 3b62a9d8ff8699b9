"""Settings from a TOML, YAML or JSON file."""

import math
import re
import tomllib
from pathlib import Path
from typing import Any

import yaml

from tdrl.cli.values import literal
from tdrl.errors import TdrlError
from tdrl.files import read_text

MAX_BYTES, MAX_DEPTH = 2**16, 16
_STRING_OR_COMMENT = re.compile(
    r'"""(?:\\.|[^\\])*?(?:"{3,5}|\\?\Z)|"(?:\\.|[^"\\\n])*"?'
    r"|'{3}.*?(?:'{3,5}|\Z)|'[^'\n]*'?|#[^\n]*",
    re.DOTALL,
)
_BARE_COUNT = re.compile(
    rf"{_STRING_OR_COMMENT.pattern}|(?<=[\s=\[,])(\d[\d_.]*[kKmM])(?=[ \t\r]*(?:[,\]}}#\n]|\Z))",
    re.DOTALL,
)
_LONG_KEY = re.compile(rf"(?:\.[\w \t-]*+){{{MAX_DEPTH}}}")
_WORDS = {
    **dict.fromkeys(("", "~", "null")),
    **dict.fromkeys(("true", "yes", "on"), True),
    **dict.fromkeys(("false", "no", "off"), False),
    **{".inf": math.inf, "+.inf": math.inf, "-.inf": -math.inf, ".nan": math.nan},
}


def read_config_file(path: Path) -> dict[str, Any]:
    """Read a file of settings. Its keys get lower case and underscores; values may stay text."""
    suffix = path.suffix.lower()
    if suffix not in (".toml", ".yaml", ".yml", ".json"):
        raise TdrlError(f"{path} must end in .toml, .yaml, .yml or .json.")
    text = read_text(path, MAX_BYTES)
    try:
        # JSON is YAML too, and YAML's parser also takes the 100k that people put in it.
        table = _toml(text) if suffix == ".toml" else _yaml(text, is_json=suffix == ".json")
        if not table or not isinstance(table, dict):
            raise ValueError("it must hold names and their values")
        return _unique(
            [(key.strip().lower().lstrip("-").replace("-", "_"), v) for key, v in table.items()]
        )
    except (ValueError, yaml.YAMLError) as error:
        raise TdrlError(f"Cannot read {path}: {' '.join(str(error).split())[:300]}.") from error


def _toml(text: str) -> Any:
    # The parser's memory grows with the square of a dotted key's length.
    if _LONG_KEY.search(_STRING_OR_COMMENT.sub("", text)):
        raise _too_deep()
    try:
        table = tomllib.loads(_BARE_COUNT.sub(lambda m: f'"{m[1]}"' if m[1] else m[0], text))
    except RecursionError:
        raise _too_deep() from None
    level: list[Any] = [table]
    for _ in range(MAX_DEPTH):
        inner = (each.values() if isinstance(each, dict) else each for each in level)
        level = [value for values in inner for value in values if isinstance(value, dict | list)]
    if level:
        raise _too_deep()
    return table


def _yaml(text: str, is_json: bool) -> Any:
    """Built from the parser's events, so that no tag runs code and no alias multiplies."""
    stack: list[list[Any]] = [[]]
    in_table = [False]
    for event in yaml.parse(text.replace("\t", " ") if is_json else text, yaml.BaseLoader):
        if isinstance(event, yaml.AliasEvent):
            line = getattr(event.start_mark, "line", 0) + 1
            raise ValueError(f"line {line} has an alias; write its value out")
        if isinstance(event, yaml.CollectionStartEvent):
            stack.append([])
            in_table.append(isinstance(event, yaml.MappingStartEvent))
            if len(stack) > MAX_DEPTH + 1:
                raise _too_deep()
        elif isinstance(event, yaml.CollectionEndEvent):
            items, is_table = stack.pop(), in_table.pop()
            pairs = list(zip(map(str, items[::2]), items[1::2], strict=False))
            stack[-1].append(_unique(pairs) if is_table else items)
        elif isinstance(event, yaml.ScalarEvent):
            value = event.value
            if is_json:  # JSON writes a character past U+FFFF as two escapes
                value = value.encode("utf-16", "surrogatepass").decode("utf-16")
            is_setting = len(stack) == 2 and value not in ("", "~", "null")  # its type is known
            is_key = in_table[-1] and len(stack[-1]) % 2 == 0
            stack[-1].append(value if event.style or is_setting or is_key else _plain(value))
    if len(stack[0]) > 1:
        raise ValueError("it has several documents")
    return stack[0][0] if stack[0] else {}


def _plain(text: str) -> Any:
    """An unquoted value, with YAML's words for nothing, truth and infinity."""
    return _WORDS[text.lower()] if text.lower() in _WORDS else literal(text)


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    table: dict[str, Any] = {}
    for key, value in pairs:
        if key in table:
            raise ValueError(f"{key} is set twice")
        table[key] = value
    return table


def _too_deep() -> ValueError:
    return ValueError(f"a config file may nest {MAX_DEPTH} levels deep at most")
