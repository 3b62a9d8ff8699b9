"""Presets: named sets of defaults, which a config class declares as dicts."""

from dataclasses import MISSING
from itertools import takewhile
from typing import Any

from tdrl.config.rules import automatic_settings, rules_of
from tdrl.config.settings import AUTO, Inherited, marks, settings_of
from tdrl.errors import TdrlError, suggest


class Presets(type):
    """The metaclass of configs, which fills the settings that were not given.

    Each gets the preset's value, or else its default; or `AUTO`, if a rule or an earlier run may
    decide it. A class declares a preset as a dict of settings, and its subclasses inherit it:
    `quick: ClassVar[dict[str, Any]] = {"lr": 3e-3}`.
    """

    paper: dict[str, Any]

    def __setattr__(cls, name: str, value: Any) -> None:
        if name == "__dataclass_fields__":  # `__call__` needs it first, also before a mixin's
            value = {"_unset": value["_unset"], **value}
        super().__setattr__(name, value)

    def __call__(cls, **settings: Any) -> Any:
        """Make a config. Its field `_unset` has what was filled in, to be filled anew in a copy."""
        # `dataclasses.replace` passes its changes first, then `_unset` and the other fields.
        changed = set(takewhile(lambda name: name != "_unset", settings))
        unset = settings.pop("_unset", {})
        decided = set(settings.pop("_decided", ())) - changed
        if "preset" in changed:  # what was decided under another preset is decided anew
            settings, decided = {k: v for k, v in settings.items() if k not in decided}, set()
        given = {
            name: value
            for name, value in settings.items()
            if name in changed or name not in unset or not _is_same(value, unset[name])
        }
        unset = _unset_values(cls, given)
        given = {name: value for name, value in given.items() if name not in unset}
        # With copies, a change to the config's own dict counts as given.
        kept = {k: v.copy() if type(v) is dict else v for k, v in unset.items()}
        return super().__call__(**unset, **given, _unset=kept, _decided=tuple(sorted(decided)))


def presets_of(kind: type) -> dict[str, dict[str, Any]]:
    """Return a config class's presets by name: its lower-case attributes that hold settings."""
    settings = settings_of(kind).keys()
    named = ((name, getattr(kind, name)) for name in dir(kind) if name[0].islower())
    own = {name: d for name, d in named if isinstance(d, dict) and settings & d.keys()}
    return {"fast": {}, "paper": {}} | own


def preset_values(kind: type, preset: str) -> dict[str, Any]:
    """Return the settings in which a preset departs from the defaults of the class's fields."""
    presets, settings = presets_of(kind), settings_of(kind)
    if preset not in presets:
        raise TdrlError(f"--preset must be one of {', '.join(presets)}; not {preset!r:.60}.")
    if unknown := sorted(presets[preset].keys() - settings.keys()):
        raise TdrlError(
            f"The preset {preset} sets {unknown[0]!r}, which {kind.__name__} lacks."
            f"{suggest(unknown[0], settings)}"
        )
    return presets[preset]


def defaults_of(kind: type, preset: str | None = None) -> dict[str, Any]:
    """Return what each setting of a dataclass is without any rule, under a preset if any."""
    settings = settings_of(kind).values()
    values = {f.name: f.default for f in settings if f.default is not MISSING}
    values |= {f.name: f.default_factory() for f in settings if callable(f.default_factory)}
    if not isinstance(kind, Presets):
        return values
    preset = preset or values["preset"]
    return values | preset_values(kind, preset) | {"preset": preset}


def _unset_values(kind: Presets, given: dict[str, Any]) -> dict[str, Any]:
    """The value of each setting that is not given, or is given as auto."""
    values = defaults_of(kind, given.get("preset"))
    values |= dict.fromkeys(rules_of(kind).keys() - preset_values(kind, values["preset"]), AUTO)
    starts = values | given
    if starts["init"] or starts.get("buffer"):
        values |= dict.fromkeys(marks(kind, Inherited), AUTO)

    def is_auto(name: str) -> bool:
        if given[name] is None:
            return name in automatic_settings(kind)
        is_decided = values[name] is AUTO or name in rules_of(kind)
        return given[name] is AUTO or (is_decided and _is_same(given[name], "auto"))

    return {name: value for name, value in values.items() if name not in given or is_auto(name)}


def _is_same(first: Any, second: Any) -> bool:
    is_plain = type(first) is type(second) and isinstance(first, int | float | str | tuple | dict)
    return first is second or (is_plain and first == second)
