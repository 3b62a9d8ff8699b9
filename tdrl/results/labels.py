"""The few settings by which a reader tells experiments apart."""

from collections import Counter
from typing import Any

_MAX_SETTINGS, _MAX_VALUE_LENGTH = 4, 24
_STAND_FOR_OTHERS = ("algorithm", "preset")
# They follow from others, or have a column of their own.
SHOWN_LAST = ("steps", "init", "catch_up", "capacity", "anneal_steps")


def distinguishing_words(envs: list[str], settings: list[dict[str, Any]]) -> list[list[str]]:
    """Return for each experiment the `key=value` words that tell it from the others on its env.

    A last word such as `(+2)` counts the settings that differ too. Those whose values go by the env
    are avoided, so that a method has one label on all envs.
    """
    tables = [flat(each) for each in settings]
    keys = dict.fromkeys(key for table in tables for key in table)
    columns = {key: [repr(table.get(key)) for table in tables] for key in keys}

    def distinct(*names: str, by_env: bool = True) -> int:
        parts = [envs if by_env else [""] * len(envs), *(columns[name] for name in names)]
        return len(set(zip(*parts, strict=True)))

    def rank(key: str) -> tuple[int, int]:
        missing_values = distinct(key, by_env=False) * distinct() - distinct(key)
        return missing_values, SHOWN_LAST.index(key) if key in SHOWN_LAST else -1

    needed = [key for key in _STAND_FOR_OTHERS if key in keys and distinct(key) > distinct()]
    differing = [key for key in keys if distinct(*needed, key) > distinct(*needed)]
    differing = [*needed, *sorted(differing, key=rank)]
    for key in differing:  # without these, two labels would be equal
        if distinct(*needed, key) > distinct(*needed):
            needed.append(key)
    labels = distinct(*needed, by_env=False)
    steady = [key for key in differing if distinct(*needed, key, by_env=False) == labels]
    usual = dict.fromkeys(differing, "")
    if len(differing) > _MAX_SETTINGS:  # a label then omits the values that most have
        for key in differing:
            value, count = Counter(columns[key]).most_common(1)[0]
            usual[key] = value if 2 * count > len(envs) else ""

    def words(table: dict[str, Any]) -> list[str]:
        own = [key for key in steady if repr(table.get(key)) != usual[key]]
        first = sorted(own, key=lambda key: key not in needed)
        shown = first[: max(_MAX_SETTINGS, len(set(own) & set(needed)))]
        hidden = len(own) - len(shown) + len(differing) - len(steady)
        pairs = [
            f"{k}={spelled(table.get(k))}" for k in own if k in shown and (k in table or usual[k])
        ]
        return [*pairs, f"(+{hidden})"] if hidden else pairs

    return [words(table) for table in tables]


def shortened(text: str, length: int) -> str:
    """Return at most `length` characters of a text: its end, since paths differ there."""
    return text if len(text) <= length else f"...{text[3 - length :]}"


def flat(settings: dict[str, Any]) -> dict[str, Any]:
    """Return the settings with an entry for each of the env's arguments."""
    kwargs = settings.get("env_kwargs")
    own = {f"env.{k}": value for k, value in kwargs.items()} if isinstance(kwargs, dict) else {}
    return own | {key: value for key, value in settings.items() if key != "env_kwargs"}


def spelled(value: Any) -> str:
    """Return a setting's value as a label has it."""
    parts = value if isinstance(value, list) and value else [value]
    text = ",".join(f"{part:g}" if isinstance(part, float) else str(part) for part in parts)
    return shortened(text, _MAX_VALUE_LENGTH)
