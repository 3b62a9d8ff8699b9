"""What a setting declares beside its type, as in `Annotated[int, Range(1), IfAbsent(4)]`.

A subclass that gives a setting another default keeps these marks, except `Range` and `Needs`.
"""

import inspect
import math
from collections.abc import Callable
from dataclasses import Field, dataclass, fields
from enum import Enum, StrEnum, auto
from functools import cache
from typing import Annotated, Any, NoReturn, TypeVar

Mark = TypeVar("Mark")


class Auto(StrEnum):
    """The type of `AUTO`."""

    AUTO = "auto"

    def __bool__(self) -> bool:
        return False

    def __repr__(self) -> str:
        return "AUTO"

    def _refuse(self, *_: object) -> NoReturn:
        raise TypeError(
            "This setting is still AUTO. Read it from run.config or config.resolved(spaces); in a "
            "config class, check it in check(spaces), and not in __post_init__."
        )

    # As text it would give "autoauto" for `steps * 2`, or an error that does not name the cause.
    __lt__ = __le__ = __gt__ = __ge__ = __index__ = __float__ = __neg__ = _refuse
    __add__ = __sub__ = __mul__ = __truediv__ = __floordiv__ = __mod__ = __pow__ = _refuse
    __rsub__ = __rmul__ = __rtruediv__ = __rfloordiv__ = __rpow__ = _refuse


AUTO: Any = Auto.AUTO
"""The value of a setting that a rule, or the run that this one starts from, is to decide."""


@dataclass(frozen=True)
class Range:
    """The finite values that a setting may have."""

    low: float = -math.inf
    high: float = math.inf
    open_below: bool = False

    def holds(self, value: float) -> bool:
        """Tell whether `value` is in the range."""
        above = value > self.low if self.open_below else value >= self.low
        return above and value <= self.high and math.isfinite(value)

    def __str__(self) -> str:
        limits = []
        if self.low > -math.inf:
            limits.append(f"above {self.low}" if self.open_below else f"at least {self.low}")
        if self.high < math.inf:
            limits.append(f"at most {self.high}")
        return " and ".join(limits) or "finite"


@dataclass(frozen=True)
class IfAbsent:
    """The value that a setting has in a stored run that is older than the setting.

    Declare it where the default would change how such a run goes on:
    `overlap: Annotated[bool, IfAbsent(False)] = True`.
    """

    value: Any


@dataclass(frozen=True)
class Needs:
    """What a setting has no effect without. A value that was chosen in vain is refused.

    Args:
        what: Its name in the refusal, such as "--recurrent".
        is_met: Tells from the resolved config and the env's spaces whether it is there.
    """

    what: str
    is_met: Callable[[Any, Any], object]


def needs(setting: str) -> Needs:
    """Return the mark of a setting that acts only while another one is on."""
    return Needs(flag(setting), lambda config, _: getattr(config, setting))


@dataclass(frozen=True)
class Search:
    """The values among which `tdrl tune` chooses by default, beside the preset's.

    Args:
        values: These themselves.
        times: The preset's value times these, unless that is 0 or unset.
    """

    values: tuple[Any, ...] = ()
    times: tuple[float, ...] = ()


class Inherited(Enum):
    """What a setting describes of the run that `--init` names, from which it is then taken."""

    TASK = auto()
    POLICY = auto()
    CRITICS = auto()


_USUAL_NAMES = {
    Inherited.POLICY: ("activation", "dueling"),
    Inherited.CRITICS: (
        *("critics", "cost_critics", "critic_hidden", "layer_norm", "residual_critics"),
        *("dynamics_weight", "quantiles", "atoms", "distribution", "support"),
    ),
}
"""A setting of the user's with one of these names is inherited as ours is."""


class MayChange(Enum):
    """The mark of a setting that a resumed run may change."""

    ON_RESUME = auto()
    FREELY = auto()
    """It does not affect learning, so reports also pool runs that differ in it."""


FREE = MayChange.FREELY

Count = Annotated[int, Range(1)]
CountOrZero = Annotated[int, Range(0)]
OptionalCount = Annotated[int | None, Range(1)]
OptionalCountOrZero = Annotated[int | None, Range(0)]
Widths = Annotated[tuple[int, ...], Range(1)]
Number = Annotated[float, Range()]
Positive = Annotated[float, Range(0, open_below=True)]
NotNegative = Annotated[float, Range(0)]
Fraction = Annotated[float, Range(0, 1)]
OptionalNumber = Annotated[float | None, Range()]


def flag(name: str) -> str:
    """Return the flag of a setting: `--batch-size` for `batch_size`."""
    return "--" + name.replace("_", "-")


def spelling(value: Any) -> str:
    """Return a value as it would be typed after its flag."""
    if isinstance(value, tuple | list):
        return " ".join(map(spelling, value))
    return value.name if isinstance(value, Enum) and value is not AUTO else str(value)


def as_flag(name: str, value: Any) -> str:
    """Return the words that give a setting this value on the command line."""
    if isinstance(value, bool):
        return flag(name if value else f"no_{name}")
    return f"{flag(name)} {spelling(value)}".strip()


@cache
def settings_of(kind: type) -> dict[str, Field[Any]]:
    """Return the fields of a dataclass that can be set, by name."""
    return {f.name: f for f in fields(kind) if f.init and not f.name.startswith("_")}


def marks(kind: type, mark: type[Mark]) -> dict[str, Mark]:
    """Return the settings of a config class that carry a mark of this type, each with its mark."""
    return {name: each for name, each in _all_marks(kind) if isinstance(each, mark)}


def values_if_absent(kind: type) -> dict[str, Any]:
    """Return the `IfAbsent` value of each setting of a config class that declares one."""
    return {name: mark.value for name, mark in marks(kind, IfAbsent).items()}


def free_settings(kind: type) -> set[str]:
    """Return the settings of a config class that do not affect learning."""
    return {name for name, mark in marks(kind, MayChange).items() if mark is FREE}


@cache
def _all_marks(kind: type) -> list[tuple[str, object]]:
    usual = ((name, part) for part, names in _USUAL_NAMES.items() for name in names)
    found: list[tuple[str, object]] = [each for each in usual if each[0] in settings_of(kind)]
    for base in reversed(kind.__mro__):
        for name, hint in inspect.get_annotations(base, eval_str=True).items():
            found = [(n, mark) for n, mark in found if n != name or not isinstance(mark, Needs)]
            found += [(name, mark) for mark in getattr(hint, "__metadata__", ())]
    return found
