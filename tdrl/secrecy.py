"""Keeping passwords, tokens and keys out of files, logs and command lines.

A secret is known by its name, such as `api_token`, or by its place in a URL.
"""

import hashlib
import json
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import PurePosixPath, PureWindowsPath
from typing import Any

HIDDEN = "<secret>"
"""What stands in a secret's place."""
SECRETS_VARIABLE = "TDRL_SECRETS"
"""Hands secrets to a child process."""

_PASSWORD = r"pass(word|wd|phrase|code|key)s?|(^|_)(pass|pwd?|pin|psk)$"
_TOKEN = (
    r"(token|secrets?|credentials?|cookies?|bearer|authorization|(^|_)o?auth|(^|_)jwt)(_|\d|$)"
    r"|(api|access|private|licen[cs]e|ssh|auth|client|session|signing|encryption|account)_?keys?"
)
_ABOUT_A_SECRET = (
    r"_(file|path|dir|env|var|variable|name|id|type|mode|method|url|length|size)$"
    r"|(^|_)(bos|eos|pad|unk|sep|mask|stop)_token"
)
_URL = re.compile(r"""(?<=\w)(://[^\s:/'"]*+:)(?!\d+/)([^\s'"]{1,500})(?=@)""")
_URL_TOKEN = re.compile(r"(?:(?<=https://)[\w-]{20,}(?=@)|(?<=[?&]sig=)[\w%+/=-]+)")
_NAME = r"""(?<![\w-])(?P<name>[\w-]++)(?:\\?["']\]?)?"""
_QUOTED = r"""(?P<quote>\\?["'])(?P<value>(?:(?!(?P=quote)).)++)"""
_IN_CODE = re.compile(rf"{_NAME}(?:: *str)? *[:=] *{_QUOTED}")
_IN_TEXT = re.compile(
    rf"""(?={_NAME}(?:=|: *(?=Bearer |Basic ))(?P<value>(?:Bearer |Basic )?[^\s&;'"]+))"""
)
_seen: set[str] = set()


def is_secret(name: str, value: Any) -> bool:
    """Tell whether a value of that name is a secret. Switches, counts and fractions are not."""
    name = re.sub(r"(?<=[a-z])(?=[A-Z])|\W", "_", name).lower()
    if isinstance(value, dict | list | tuple):
        return any(is_secret(name, part) for part in _parts(value))
    text = str(value)
    if (
        not (isinstance(value, str) or type(value) is int)
        or not text
        or re.search(_ABOUT_A_SECRET, name)
    ):
        return False
    if re.search(_PASSWORD, name):
        return True
    if re.search(_TOKEN, name):
        return isinstance(value, str) or len(text) > 5
    # `goal_key="desired_goal"` names an entry, and `openai_key="sk-4f9a"` does not.
    return bool(re.search(r"(^|_)key$", name) and len(text) > 5 and re.search(r"\d\d|[A-Z-]", text))


def hidden(value: Any, name: str = "") -> Any:
    """Return a copy of a setting, or of a table of settings, with `HIDDEN` for each secret."""
    if is_secret(name, value):
        _note(value)
        return HIDDEN
    if isinstance(value, dict):
        return {key: hidden(part, str(key)) for key, part in value.items()}
    if isinstance(value, list | tuple):
        # In a command, a value follows its flag.
        names = ["", *(x if _names_next(x) else "" for x in value)]
        return [hidden(part, name) for name, part in zip(names, value, strict=False)]
    return _hide(_IN_TEXT, _hide_urls(_hide(_IN_CODE, value))) if isinstance(value, str) else value


def hidden_words(words: list[str]) -> list[str]:
    """Return a command line without the secrets in its `KEY=VALUE` and `--flag VALUE` pairs."""
    shown = []
    for before, word in zip(["", *words], words, strict=False):
        is_value = re.fullmatch(r"--[\w-]+", before) and not word.startswith("--")
        if is_value and is_secret(before, _typed(word)):
            shown.append(hidden(word, before))
            continue
        names = re.findall(r"^(?:[\w-]+=){0,2}", word)[0]
        text, name = word[len(names) :], names[:-1].rpartition("=")[2]
        if not is_secret(name, _typed(text)):
            name = ""
        shown.append(hidden(names + hidden(without_passwords(text, one_url=True), name)))
    return shown


def without_secrets(text: str) -> str:
    """Return a message or source code without the secrets that it spells out, or that were seen."""
    text = _hide_urls(_hide(_IN_CODE, without_passwords(text)))
    for secret in sorted(_seen, key=len, reverse=True):
        text = re.sub(rf"(?<!\w){re.escape(secret)}(?!\w)", HIDDEN, text)
    return text


def without_passwords(text: str, one_url: bool = False) -> str:
    """Return `text` without the passwords of its AMQP URLs, which stay usable.

    In prose a URL ends at a space. If the text is `one_url`, its password may have spaces too.
    """
    password = ".*" if one_url else r"\S*"
    return re.sub(rf"(?is)(amqps?://[^:/]*):{password}@", r"\1@", text)


def without_paths(value: Any) -> Any:
    """Return JSON values to publish, in which a hash stands for the folders of an absolute path."""
    if isinstance(value, dict):
        return {key: without_paths(part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return [without_paths(part) for part in value]
    for path in (PurePosixPath(value), PureWindowsPath(value)) if isinstance(value, str) else ():
        if path.is_absolute() and len(path.parts) > 2:
            folder = hashlib.sha256(str(path.parent).encode(errors="replace")).hexdigest()[:8]
            return f"#{folder}/{path.name}"
    return value


def for_child(settings: Mapping[str, Any]) -> dict[str, str]:
    """Return the environment variable that gives a child process the secrets among `settings`."""

    def secrets(table: Mapping[str, Any]) -> dict[str, Any]:
        return {k: v for k, v in table.items() if HIDDEN in repr(hidden(v, k))}

    found = secrets(settings) | {"env_kwargs": secrets(settings.get("env_kwargs") or {})}
    return {SECRETS_VARIABLE: json.dumps(found, default=str)}


def from_parent() -> dict[str, Any]:
    """Return the settings that `for_child` has handed to this process."""
    return dict(json.loads(os.environ.get(SECRETS_VARIABLE) or "{}"))


def _names_next(part: Any) -> bool:
    return isinstance(part, str) and part.startswith("--") and "=" not in part


def _hide(pattern: re.Pattern[str], text: str) -> str:
    shown, end = "", 0
    for match in pattern.finditer(text):
        if match.start("value") >= end and is_secret(match["name"], _typed(match["value"])):
            _note(match["value"])
            shown, end = shown + text[end : match.start("value")] + HIDDEN, match.end("value")
    return shown + text[end:]


def _hide_urls(text: str) -> str:
    _note([match[2] for match in _URL.finditer(text)])
    _note(_URL_TOKEN.findall(text))
    return _URL_TOKEN.sub(HIDDEN, _URL.sub(rf"\1{HIDDEN}", text))


def _note(value: Any) -> None:
    """Keep a secret in mind for `without_secrets`. A very short one would match common words."""
    if isinstance(value, dict | list | tuple):
        for part in _parts(value):
            _note(part)
    elif isinstance(value, str | int) and len(str(value)) > 5 and value != HIDDEN:
        _seen.add(str(value))


def _typed(text: str) -> Any:
    """A number, a switch or a list as the command line reads it, and else the text."""
    with suppress(ValueError, RecursionError):
        return json.loads(text.lower())
    return None if text.lower() == "none" else text


def _parts(value: Any) -> Any:
    return value.values() if isinstance(value, dict) else value
