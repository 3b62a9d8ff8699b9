"""Presets: named sets of defaults, which a config class declares as dicts."""

import sys
from dataclasses import MISSING, fields
from types import FrameType
from typing import Any

from tdrl.errors import TdrlError, suggest


class Presets(type):
    """The metaclass of configs, which makes `Config(preset=name)` start from that preset's values.

    A class declares a preset as a dict of settings, and its subclasses inherit it:
    `quick: ClassVar[dict[str, Any]] = {"lr": 3e-3}`. Settings that were given win over the preset,
    also when `dataclasses.replace` changes the preset later.
    """

    paper: dict[str, Any]

    def __call__(cls, **settings: Any) -> Any:
        """Make a config, which remembers the names of the settings that were given."""
        given = set(settings.pop("_given", settings))
        if replaced := _being_replaced(sys._getframe(1), settings):
            before, changes = replaced
            given = {*vars(before).get("_given", settings), *changes}
            if settings.get("preset") != getattr(before, "preset", None):
                settings = {name: value for name, value in settings.items() if name in given}
        preset = settings.get("preset", getattr(cls, "preset", "fast"))
        config = super().__call__(**preset_values(cls, preset) | settings)
        object.__setattr__(config, "_given", tuple(sorted(given)))
        return config


def presets_of(kind: type) -> dict[str, dict[str, Any]]:
    """Return a config class's presets by name: its lower-case attributes that hold settings."""
    settings = {field.name for field in fields(kind)}
    named = ((name, getattr(kind, name)) for name in dir(kind) if name[0].islower())
    own = {name: d for name, d in named if isinstance(d, dict) and settings & d.keys()}
    return {"fast": {}, "paper": {}} | own


def preset_values(kind: type, preset: str) -> dict[str, Any]:
    """Return the settings in which a preset departs from the defaults of the class's fields."""
    presets, settings = presets_of(kind), [field.name for field in fields(kind)]
    if preset not in presets:
        raise TdrlError(f"--preset must be one of {', '.join(presets)}; not {preset!r:.60}.")
    for name in presets[preset].keys() - settings:
        raise TdrlError(
            f"The preset {preset} sets {name!r}, which {kind.__name__} lacks."
            f"{suggest(name, settings)}"
        )
    return presets[preset]


def given_settings(config: Any) -> set[str]:
    """Return the names of the settings that a config was given, and did not take by default."""
    return set(vars(config).get("_given", ()))


def defaults_of(kind: type, preset: str | None = None) -> dict[str, Any]:
    """Return what each setting of a dataclass is when it is not given, under a preset if any."""
    values = {f.name: f.default for f in fields(kind) if f.default is not MISSING}
    values |= {f.name: f.default_factory() for f in fields(kind) if callable(f.default_factory)}
    if not isinstance(kind, Presets):
        return values
    preset = preset or values.get("preset", "fast")
    return values | preset_values(kind, preset) | {"preset": preset}


def _being_replaced(caller: FrameType, settings: dict[str, Any]) -> tuple[Any, list[str]] | None:
    """If `dataclasses.replace` is the caller: the config that it copies, and what was asked of it.

    It hands every field to the constructor, and has no hook. Only its frame tells a value that
    someone chose from one that it carries over.
    """
    if caller.f_globals.get("__name__") != "dataclasses":
        return None
    before = caller.f_locals[caller.f_code.co_varnames[0]]
    while caller.f_back and caller.f_globals.get("__name__") == "dataclasses":
        caller = caller.f_back
    if caller.f_code.co_name in ("with_env", "with_spaces"):  # they fill in, and nobody chose
        return before, []
    changes = list(settings)  # it adds what it carries over at the end, in the fields' order
    for field in reversed(fields(before)):
        if changes[-1:] == [field.name] and settings[field.name] is getattr(before, field.name):
            changes.pop()
    return before, changes
