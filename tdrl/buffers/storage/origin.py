"""Where a buffer's data came from, and how that differs from another's."""

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Literal, Self, get_args

import gymnasium

from tdrl.errors import StorageError, TdrlError, log
from tdrl.importing import short_name
from tdrl.secrecy import hidden
from tdrl.spaces import Spaces

Aspect = Literal[
    "env", "env-kwargs", "max-episode-steps", "action-repeat", "reset-cost", "controller", "rewards"
]
"""What two origins can differ in. All but the last are named after a run's flags."""


@dataclass(frozen=True)
class DataOrigin:
    """The task that steps are from. What is not known is taken to agree with any other origin.

    Attributes:
        env: The env's name, or None if it is not known.
        env_kwargs: The arguments of its constructor, as JSON values. If this is None, then the
            time limit and the reset cost are not known either.
        max_episode_steps: A time limit in frames, beside the env's own.
        action_repeat: The frames in a step.
        reset_cost: What was taken off the reward in place of a termination.
        rewards: The names of whatever else has changed the rewards, in order.
        mixed: The aspects in which the data may differ from this description.
        spaces: The observations and actions, for training without the env.
        wrappers: The names of wrappers that were around the env, and that its name leaves out.
        evaluation: The task on which what is learned offline is to be evaluated, if it is another.
        controller: The name of the one whose action ends each observation, and to which the
            stored actions were added.
    """

    env: str | None = None
    env_kwargs: dict[str, Any] | None = None
    max_episode_steps: int | None = None
    action_repeat: int = 1
    reset_cost: float | None = None
    rewards: tuple[str, ...] = ()
    mixed: tuple[str, ...] = ()
    spaces: Spaces | None = None
    wrappers: tuple[str, ...] = ()
    evaluation: "DataOrigin | None" = None
    controller: str | None = None

    def __post_init__(self) -> None:
        if isinstance(self.env_kwargs, dict):
            object.__setattr__(self, "env_kwargs", hidden(self.env_kwargs))

    def __str__(self) -> str:
        parts = [self.env or "unknown", f"action repeat {self.action_repeat}"]
        if self.env_kwargs:
            parts.append(spell_kwargs(self.env_kwargs))
        limits = {"time limit": self.max_episode_steps, "reset cost": self.reset_cost}
        parts += [f"{name} {value}" for name, value in limits.items() if value is not None]
        parts += [f"corrections to {self.controller}"] if self.controller else []
        parts += [f"under {name}" for name in self.wrappers]
        parts += [f"rewards by {name}" for name in self.rewards]
        if self.mixed:
            parts.append(f"mixed in {' and '.join(self.mixed)}")
        if self.evaluation:
            parts.append(f"evaluated on ({self.evaluation})")
        return ", ".join(parts)

    def to_json(self) -> dict[str, Any]:
        """Return the origin as JSON values, for `from_json`."""
        spaces = self.spaces and self.spaces.to_json()
        return dict(json.loads(json.dumps(asdict(self) | {"spaces": spaces})))

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Self:
        """Read what `to_json` returned, and raise `ValueError` if it is anything else."""
        try:
            origin = cls(**data)
            spaces = data.get("spaces") and Spaces.from_json(data["spaces"])
            lists = ("rewards", "mixed", "wrappers")
            names: dict[str, Any] = {name: tuple(map(str, getattr(origin, name))) for name in lists}
            evaluation = data.get("evaluation") and cls.from_json(
                data["evaluation"] | {"evaluation": None}
            )
        except (TypeError, KeyError, AttributeError) as error:
            raise ValueError(f"its origin is unreadable ({error!r:.100})") from error
        for name, kind in _KINDS.items():
            if not isinstance(getattr(origin, name), kind):
                raise ValueError(f"the {name} of its origin is not valid")
        return replace(origin, spaces=spaces or None, evaluation=evaluation or None, **names)

    def accepting(self, aspects: Iterable[str]) -> Self:
        """Return a copy that takes in data which differs in these aspects."""
        names = [aspects] if isinstance(aspects, str) else aspects
        wanted = {*self.mixed, *(name.replace("_", "-") for name in names)}
        if unknown := wanted - {*get_args(Aspect)}:
            raise TdrlError(f"--accept takes {', '.join(get_args(Aspect))}; not {min(unknown)!r}.")
        return replace(self, mixed=tuple(name for name in get_args(Aspect) if name in wanted))

    def differences(self, other: "DataOrigin") -> dict[str, tuple[str, str]]:
        """Return this origin's value and the other's, in words, for each aspect that differs."""
        ours, theirs = self._aspects(), other._aspects()
        return {
            name: (_in_words(ours[name]), _in_words(theirs[name]))
            for name in ours
            if name in theirs and ours[name] != theirs[name]
        }

    def _aspects(self) -> dict[str, Any]:
        """What is known, in a form in which two spellings of one task are equal."""
        known: dict[str, Any] = {"env": task_id(self.env)} if self.env else {}
        if self.env_kwargs is not None:
            spec = gymnasium.registry.get(known.get("env", ""))
            kwargs = changed_kwargs(known.get("env", ""), self.env_kwargs)
            own = kwargs.pop("max_episode_steps", spec.max_episode_steps) if spec else None
            limit = min(filter(None, (own, self.max_episode_steps)), default=None)
            known |= {"env-kwargs": kwargs, "max-episode-steps": limit}
            known["reset-cost"] = self.reset_cost
        if self.env and self.wrappers:
            known["env"] += f" under {' and '.join(self.wrappers)}"
        known["controller"] = self.controller and short_name(self.controller)
        return known | {"action-repeat": self.action_repeat, "rewards": self.rewards}


_KINDS: dict[str, Any] = {
    "env": str | None,
    "env_kwargs": dict | None,
    "max_episode_steps": int | None,
    "action_repeat": int,
    "reset_cost": int | float | None,
    "controller": str | None,
}
_SUBJECTS = {
    "env-kwargs": "env arguments",
    "max-episode-steps": "time limit",
    "action-repeat": "action repeat",
    "reset-cost": "reset cost",
    "controller": "the controller",
    "rewards": "reward changes",
}


def require_same_origin(source: DataOrigin, target: DataOrigin, name: object) -> None:
    """Refuse data that differs from `target`, or only warn where `target` has accepted that.

    The messages call the data `name`.
    """
    told = {
        aspect: f"holds data of {ours}, not of {theirs}"
        if aspect == "env"
        else f"was collected with {_SUBJECTS[aspect]} {ours}, not {theirs}"
        for aspect, (ours, theirs) in source.differences(target).items()
    }
    if refused := [aspect for aspect in told if aspect not in target.mixed]:
        message = f"{name} {'; and '.join(told[aspect] for aspect in refused)}."
        if "action-repeat" in refused:
            message += f" A run can use it with --action-repeat {source.action_repeat}."
        raise StorageError(f"{message} To use it all the same, add --accept {' '.join(refused)}")
    if told:
        log.warning(f"{name} {'; and '.join(told.values())}. That is accepted.")
    if source.mixed:
        log.warning(f"{name} may mix data that differs in {' and '.join(source.mixed)}.")


def with_run_settings(origin: DataOrigin, folder: Path) -> DataOrigin:
    """Fill in what a buffer of format version 1 lacks, from the config.json of its run."""
    if origin.env_kwargs is not None or folder.name != "buffer":
        return origin
    try:
        config = json.loads((folder.parent / "config.json").read_bytes())
        if (config["format"], config["env"]) != ("tdrl run", origin.env):
            return origin
        settings = {name: config.get(name) for name in ("max_episode_steps", "reset_cost")}
        settings["env_kwargs"] = config.get("env_kwargs") or {}
        return DataOrigin.from_json(origin.to_json() | settings)
    except (OSError, ValueError, KeyError, TypeError, RecursionError):
        return origin


def task_id(env: str) -> str:
    """Return an env's name without the module that registers it, if it is a Gymnasium id."""
    last = env.rpartition(":")[2]
    return last if re.search(r"-v\d+$", last) else env


def changed_kwargs(env_id: str, kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Return the arguments that make the task another than the one that Gymnasium registers."""
    spec = gymnasium.registry.get(env_id)
    defaults = json.loads(json.dumps(spec.kwargs if spec else {}, default=repr))
    return {
        name: value
        for name, value in kwargs.items()
        if name != "render_mode" and (name not in defaults or defaults[name] != value)
    }


def spell_kwargs(kwargs: Mapping[str, Any]) -> str:
    """Return an env's arguments as `KEY=VALUE` pairs, with the values in JSON."""
    return " ".join(f"{k}={json.dumps(v, separators=(',', ':'))}" for k, v in kwargs.items())


def _in_words(value: Any) -> str:
    if isinstance(value, dict):
        return f"{spell_kwargs(value):.300}" or "none"
    if isinstance(value, tuple):
        return " and ".join(value) or "none"
    return "none" if value is None else str(value)
