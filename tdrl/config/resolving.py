"""From a config and its task to the value of every setting."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any, TypeVar

from tdrl.config.presets import defaults_of, preset_values
from tdrl.config.rules import Task, UndecidedError, rules_of
from tdrl.config.settings import AUTO, Needs, as_flag, marks, settings_of
from tdrl.errors import TdrlError

Config = TypeVar("Config")


class Settings:
    """A config's settings as attributes, each decided when it is first read.

    A value that is not `AUTO` in the config stays. Any other is inherited, or else the preset's, or
    else a rule's, or else the default.
    """

    def __init__(self, config: Any, task: Task) -> None:
        self._config, self._task = config, task
        self._kind: type = config.__class__
        self._names = settings_of(self._kind).keys()
        self._preset = preset_values(self._kind, config.preset)
        self._defaults = defaults_of(self._kind, config.preset)

    def __getattr__(self, name: str) -> Any:
        if name not in self._names:
            member = getattr(self._kind, name)
            return member.fget(self) if isinstance(member, property) else member  # type: ignore[misc]
        value = getattr(self._config, name)
        vars(self)[name] = self.unless_given(name)[0] if value is AUTO else value
        return vars(self)[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def unless_given(self, name: str) -> tuple[Any, str]:
        """Return the value that a setting has if it is not given, and where that is from."""
        if name in self._task.inherited:
            return self._task.inherited[name], "inherited"
        if name in self._preset:
            return self._preset[name], "preset"
        for group in rules_of(self._kind).get(name, ()):
            if (value := group(self, self._task).decide(name)) is not AUTO:
                return value, "rule"
        return self._defaults.get(name), "default"

    def without_rules(self, name: str) -> Any:
        """Return the value that a setting would have if no rule decided it."""
        value = getattr(self._config, name)
        return self._task.inherited.get(name, self._defaults[name]) if value is AUTO else value


def resolve(config: Config, task: Task) -> Config:
    """Return a config with its auto settings decided; before the env is built, as far as they can.

    The result depends on the config's settings and the task, and on nothing else.
    """
    settings, decided = Settings(config, task), {}
    for name in settings:
        if getattr(config, name) is AUTO:
            with suppress(UndecidedError):
                decided[name] = getattr(settings, name)
    resolved: Any = replace(config, **decided)  # type: ignore[type-var]
    return replace(resolved, _decided=(*resolved._decided, *decided))


def open_to_behaviour(config: Any, task: Task) -> set[str]:
    """Return the settings whose rules read the env's behaviour, even those that are given."""
    settings, found = Settings(config, replace(task, behaviour=None)), set()
    for name in settings:
        try:
            settings.unless_given(name)
        except UndecidedError:
            found.add(name)
    return found


def sources(config: Any, task: Task, given: Any) -> dict[str, str]:
    """Return where each setting is from: given, inherited, preset, rule or default.

    Args:
        given: The config as the user made it, before its env and its paths were spelled out.
    """
    settings = Settings(config, task)
    unset = {name: settings.unless_given(name)[1] for name in given._unset}
    return {name: unset.get(name, "given") for name in settings}


def chosen(config: Any, task: Task) -> dict[str, Any]:
    """Return the settings that the user has changed, each with the value that it would have had."""
    settings = Settings(config, task)
    given = (name for name in settings if getattr(config, name) is not AUTO)
    usual = {name: settings.unless_given(name)[0] for name in given if name not in config._unset}
    return {name: value for name, value in usual.items() if _differs(getattr(config, name), value)}


def refuse_idle_settings(config: Any, changed: dict[str, Any], task: Task) -> None:
    """Refuse a resolved config in which one of the `changed` settings can have no effect.

    A script's default is like a class's: it holds if the flags turn its feature on.
    """
    for name, mark in marks(type(config), Needs).items():
        if name in changed.keys() - config._of_script and not mark.is_met(config, task.spaces):
            raise TdrlError(
                f"{as_flag(name, getattr(config, name))} has no effect without "
                f"{mark.what}. Leave it out, or give {as_flag(name, changed[name])}"
            )


def _differs(first: Any, second: Any) -> bool:
    is_plain = isinstance(first, int | float | str | tuple | None)
    return first != second if is_plain else first is not second
