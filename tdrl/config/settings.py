"""What a setting declares beside its type: its range, and its value in older runs."""

import inspect
import math
from dataclasses import dataclass, fields
from typing import Annotated, Any, Literal, get_args, get_origin, get_type_hints

from tdrl.errors import TdrlError


@dataclass(frozen=True)
class Range:
    """The finite values that a setting may have, as in `Annotated[int, Range(1)]`."""

    low: float = -math.inf
    high: float = math.inf
    open_below: bool = False

    def holds(self, value: float) -> bool:
        """Tell whether `value` is in the range."""
        above = value > self.low if self.open_below else value >= self.low
        return above and value <= self.high and math.isfinite(value)

    def __str__(self) -> str:
        low = f"above {self.low}" if self.open_below else f"at least {self.low}"
        limits = [low] * (self.low > -math.inf) + [f"at most {self.high}"] * (self.high < math.inf)
        return " and ".join(limits) or "finite"


@dataclass(frozen=True)
class IfAbsent:
    """The value that a setting has in a stored run that is older than the setting.

    Declare it beside the field, where the default would change how such a run goes on:
    `overlap: Annotated[bool, IfAbsent(False)] = True`. Subclasses inherit it. Without it, an older
    run gets the default.
    """

    value: Any


Count = Annotated[int, Range(1)]
CountOrZero = Annotated[int, Range(0)]
OptionalCount = Annotated[int | None, Range(1)]
OptionalCountOrZero = Annotated[int | None, Range(0)]
Widths = Annotated[tuple[int, ...] | None, Range(1)]
Positive = Annotated[float, Range(0, open_below=True)]
NotNegative = Annotated[float, Range(0)]
Fraction = Annotated[float, Range(0, 1)]
OptionalNumber = Annotated[float | None, Range()]


def flag(name: str) -> str:
    """Return the flag of a setting: `--batch-size` for `batch_size`."""
    return "--" + name.replace("_", "-")


def counts(kind: type, name: str) -> bool:
    """Tell whether a setting of a config class holds whole numbers."""
    hint = get_type_hints(kind)[name]
    return int in (hint, *get_args(hint))


def values_if_absent(kind: type) -> dict[str, Any]:
    """Return the `IfAbsent` value of each setting of a config class that declares one."""
    return {
        name: mark.value
        for base in reversed(kind.__mro__)  # a subclass that changes a default drops the mark
        for name, hint in inspect.get_annotations(base, eval_str=True).items()
        for mark in getattr(hint, "__metadata__", ())
        if isinstance(mark, IfAbsent)
    }


def check_ranges(config: Any) -> None:
    """Refuse a config with a setting outside its `Range`, or not among its `Literal`'s values."""
    hints = get_type_hints(type(config), include_extras=True)
    for field in fields(config):
        value, hint = getattr(config, field.name), hints[field.name]
        optional = type(None) in get_args(hint) and len(get_args(hint)) == 2
        if optional and value:
            hint = next(kind for kind in get_args(hint) if kind is not type(None))
        if get_origin(hint) is Literal and value not in get_args(hint):
            choices = ", ".join(map(str, get_args(hint)))
            raise TdrlError(f"{flag(field.name)} must be one of {choices}; not {value!r}.")
        for limit in getattr(hint, "__metadata__", ()):
            if isinstance(limit, Range) and value is not None:
                for number in value if isinstance(value, tuple | list) else (value,):
                    if not limit.holds(number):
                        raise TdrlError(f"{flag(field.name)} must be {limit}, not {number}.")
