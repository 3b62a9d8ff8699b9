"""The settings that a search varies, and the values that each may take."""

from typing import Any

from tdrl.config.settings import Inherited, Search, flag, free_settings, marks
from tdrl.errors import TdrlError
from tdrl.groups.axes import ENV_ARGUMENT, Axes, distinct
from tdrl.groups.group import Group, as_plain
from tdrl.groups.planning import checked, settings_to_try
from tdrl.groups.program import Program


def default_space(group: Group, program: Program, env: str, preset: dict[str, Any]) -> Axes:
    """Return what the config's fields declare, for the settings that are not given and that apply.

    Args:
        preset: The resolved settings of a run in which none is changed.
    """
    fixed = group.settings.keys() - program.defaults.keys()
    if preset["init"]:
        fixed |= marks(program.kind, Inherited).keys()
    if preset.get("buffer"):
        fixed.add("action_repeat")  # the data has its own
    space: Axes = {}
    for name, mark in marks(program.kind, Search).items():
        scaled = [_scaled(preset[name], factor) for factor in mark.times if preset[name]]
        values = [v for v in as_plain([*mark.values, *scaled]) if v != preset[name]]
        if values and name not in fixed:
            space[name] = values
    firsts = [settings_to_try(group, {"env": env, name: each[0]}) for name, each in space.items()]
    found = program.try_out(firsts, group.path, all_of_them=True)
    return {name: space[name] for name, f in zip(space, found, strict=True) if isinstance(f, dict)}


def check_space(group: Group, program: Program, env: str, space: Axes) -> None:
    """Refuse a user's space if it would change what is scored, or has a value that cannot work."""
    task = {name for name, part in marks(program.kind, Inherited).items() if part is Inherited.TASK}
    task |= {"env", "eval_env", "seed", "steps", "stop_at_return", "cost_limit"}
    for name in space:
        if name in task or name.startswith(ENV_ARGUMENT):
            raise TdrlError(
                f"A search compares settings on one task, and {name} would change what is scored. "
                "Compare its values with `tdrl train --sweep`."
            )
        if name in free_settings(program.kind):
            raise TdrlError(f"{flag(name)} does not affect learning, so it cannot be tuned.")
    # A value may need that of another setting, as a memory's size needs a memory.
    singles = [(name, value) for name, values in space.items() for value in values]
    tried = [settings_to_try(group, {"env": env, name: value}) for name, value in singles]
    each = program.try_out(tried, group.path, all_of_them=True)
    for (name, value), found in zip(singles, each, strict=True):
        if isinstance(found, str):
            others = {other: values[-1] for other, values in space.items()}
            checked(group, program, [{"env": env, **others, name: value}])


def with_preset(space: Axes, preset: dict[str, Any]) -> Axes:
    """Return a space that also has the preset's values, with numbers and widths in their order."""
    joined = {name: distinct([preset[name], *values]) for name, values in space.items()}
    return {name: sorted(each) if is_ordered(each) else each for name, each in joined.items()}


def is_ordered(values: list[Any]) -> bool:
    """Tell whether the values are all numbers, or all lists of numbers."""
    if all(isinstance(value, list) for value in values):
        values = [part for value in values for part in value]
    return all(type(value) in (int, float) for value in values)


def _scaled(value: Any, factor: float) -> Any:
    if isinstance(value, list):
        return [_scaled(part, factor) for part in value]
    return (
        max(round(value * factor), 1) if isinstance(value, int) else float(f"{value * factor:.3g}")
    )
