"""Rules, which decide settings from the task and from the other settings."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass, field, is_dataclass, replace
from functools import cache
from typing import Any

from tdrl.config.settings import AUTO, settings_of
from tdrl.envs.probes.behaviour import LONG, Behaviour
from tdrl.spaces import Spaces


class UndecidedError(Exception):
    """A rule has asked for something that is not known until the env is built, or stepped."""


@dataclass(frozen=True)
class Task:
    """All that settings are decided from, beside the config.

    Attributes:
        spaces: The env's, or None before it is built.
        inherited: Settings of the run or the data that this run starts from.
        init_algorithm: The algorithm of the run that `--init` names.
        earlier_rows: The room that the data of `--buffer` takes in the run's own buffer.
        behaviour: What is known of the env's episodes, or None while the run is yet to measure it.
    """

    spaces: Spaces | None = None
    inherited: Mapping[str, Any] = field(default_factory=dict)
    init_algorithm: str | None = None
    earlier_rows: int = 0
    behaviour: Behaviour | None = field(default_factory=Behaviour)


class Rules:
    """A group of rules. Each method or constant that has a setting's name decides that setting.

    A config class lists its groups in `RULES`. A rule that returns `AUTO` leaves its setting to the
    next group, and at last to the default. Rules read other settings from `self.config`, which has
    their final values and does not tell which were given. So giving the value that is in use
    changes nothing.
    """

    def __init__(self, config: Any, task: Task) -> None:
        self.config, self.task = config, task

    @property
    def spaces(self) -> Spaces:
        """The env's observations and actions."""
        if self.task.spaces is None:
            raise UndecidedError
        return self.task.spaces

    @property
    def behaviour(self) -> Behaviour:
        """What the run's random warm-up shows of the env, or else what the env declares."""
        if (seen := self.task.behaviour) is None:
            raise UndecidedError
        is_endless = self.spaces.is_endless or self.config.reset_cost is not None
        limits = self.config.max_episode_steps, self.spaces.time_limit
        declared = min((limit for limit in limits if limit and limit <= LONG), default=None)
        terminates = False if is_endless and not seen.terminates else seen.terminates
        return replace(seen, terminates=terminates, time_limit=seen.time_limit or declared)

    def applies(self) -> bool:
        """Tell whether the group's rules hold for this run."""
        return True

    def decide(self, name: str) -> Any:
        """Return the group's value for a setting, or `AUTO`."""
        if not self.applies():
            return AUTO
        rule = getattr(self, name)
        return rule() if callable(rule) else rule


RuleGroups = tuple[type[Rules], ...]


@cache
def rules_of(kind: type) -> dict[str, list[type[Rules]]]:
    """Return the groups that decide each setting of a config class, in the order of their say.

    A class that gives a setting a default of its own thereby turns off the rules of its bases.
    """
    found: dict[str, list[type[Rules]]] = {}
    settings, automatic, closed = settings_of(kind), automatic_settings(kind), set[str]()
    for base in kind.__mro__:
        for group in vars(base).get("RULES", ()):
            for name in (settings.keys() & vars(group).keys()) - closed:
                found.setdefault(name, []).append(group)
        for name in inspect.get_annotations(base).keys() & settings.keys():
            default = settings_of(base)[name].default if is_dataclass(base) else AUTO
            if not (default is AUTO or (default is None and name in automatic)):
                closed.add(name)
    return found


@cache
def automatic_settings(kind: type) -> set[str]:
    """Return the settings whose default is `AUTO` in a config class or one of its bases."""
    bases = filter(is_dataclass, kind.__mro__)
    return {name for base in bases for name, f in settings_of(base).items() if f.default is AUTO}
