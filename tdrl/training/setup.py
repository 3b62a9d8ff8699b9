"""From the config that a run was given to its envs and its resolved settings."""

import json
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from tdrl.algorithms.inheritance import read_task
from tdrl.config.origin import Origin
from tdrl.config.presets import defaults_of
from tdrl.config.record import group_of, read_config, restart_hint
from tdrl.config.resolving import chosen, open_to_behaviour, refuse_idle_settings, resolve, sources
from tdrl.config.rules import Task
from tdrl.config.run_config import RunConfig
from tdrl.config.settings import AUTO, MayChange, as_flag, marks
from tdrl.config.stored import write
from tdrl.envs.building.registry import NO_ENV
from tdrl.errors import TdrlError
from tdrl.learners.team import Team
from tdrl.modules.networks.specs import with_action_range, with_stored_range
from tdrl.spaces import Spaces
from tdrl.training.devices import with_device, with_precision
from tdrl.training.envs import RunEnvs
from tdrl.training.no_env import NoEnvs
from tdrl.training.plant_settings import plant_settings
from tdrl.training.plants import PlantEnvs
from tdrl.training.warmup import can_play_ahead, play_warmup


class ConfigPrinted(SystemExit):
    """Ends a script whose run was only asked to print its settings."""


@dataclass(frozen=True)
class Setup:
    """What is known of a run before its parts are built.

    Attributes:
        config: The settings. Until `measured`, those decided later are provisional.
        sources: Where each of them is from.
        chosen: Those in which a new run departs from what it would have done unasked.
        open_config: The config before it was resolved for `task`.
        decided_later: Those that the run's random warm-up decides; None if no rule reads that.
        spent_frames: Those of a warm-up that could not be stored, as it chose another repeat.
    """

    config: Any
    envs: RunEnvs | NoEnvs
    spaces: Spaces
    sources: dict[str, str]
    chosen: set[str]
    open_config: Any
    task: Task
    decided_later: list[str] | None
    spent_frames: int = 0

    def measured(self, config: Any, team: Team) -> "Setup":
        """Play the warm-up if rules read it, and decide the rest of `config`, which is a rank's."""
        envs, spaces, later = self.envs, self.spaces, self.decided_later
        if later is None or isinstance(envs, NoEnvs) or not can_play_ahead(config, envs, spaces):
            return replace(self, config=config)
        played = replace(config, action_repeat=1) if "action_repeat" in later else config
        behaviour, frames = play_warmup(played, envs, spaces, team)
        task = replace(self.task, behaviour=behaviour)
        resolved = resolve(self.open_config, task)
        final = replace(config, **{name: getattr(resolved, name) for name in later})
        final = replace(final, _decided=config._decided)
        final.check(spaces)
        is_stored = final.action_repeat == played.action_repeat
        if not is_stored:
            envs.set_repeat(final.action_repeat)
        where = sources(self.open_config, task, self.open_config)
        return replace(
            self,
            config=final,
            sources=self.sources | {name: where[name] for name in later},
            chosen=set() if config.resume else set(chosen(self.open_config, task)),
            task=task,
            spent_frames=0 if is_stored else frames,
        )

    def write(self, config: Any, origin: Origin, folder: Path, own: dict[str, list[str]]) -> None:
        """Write config.json, with anything that is known of the env's behaviour."""
        seen = asdict(self.task.behaviour) if self.task.behaviour else {}
        is_empty = self.decided_later is None and all(value is None for value in seen.values())
        behaviour = None if is_empty else seen | {"decided": self.decided_later or []}
        write(config, origin, folder, bool(self.spaces.masks), own, self.chosen, behaviour)

    def require_repeat(self) -> None:
        """Refuse a script whose own env knows nothing of the repeat that was measured."""
        is_unused = isinstance(self.envs, RunEnvs) and self.envs.ahead is not None
        if self.spent_frames and is_unused and not self.config.distributed:
            raise TdrlError(
                f"The env is slow, so the run holds each action for {self.config.action_repeat} "
                "frames, but this script steps an env of its own. Use run.make_env(), or give "
                "that env's repeat, such as --action-repeat 1."
            )

    def table(self) -> str:
        """Return a line for each setting, with its value and its source."""
        values = {k: json.dumps(v) for k, v in self.config.as_json().items() if k != "print_config"}
        later = [] if self.config.resume else self.decided_later or []
        values |= dict.fromkeys(later, json.dumps(AUTO))
        where = self.sources | dict.fromkeys(later, "decided later")
        lines = {name: f"{name} = {value}" for name, value in values.items()}
        return "\n".join(f"{line:<40} # {where[name]}" for name, line in lines.items())

    def rules_chose(self) -> str:
        """Return the flags of the settings that rules have moved off their defaults."""
        defaults = defaults_of(type(self.config), self.config.preset)
        values = {k: getattr(self.config, k) for k, v in self.sources.items() if v == "rule"}
        usual = {name: 1 if value is AUTO else value for name, value in defaults.items()}
        moved = {name: value for name, value in values.items() if value != usual[name]}
        return " ".join(as_flag(name, value) for name, value in moved.items())


def set_up(given: RunConfig, cleanup: ExitStack) -> Setup:
    """Build a run's evaluation env, and resolve and check its settings. Nothing is written."""
    if given.offline and not given.buffers:
        raise TdrlError(f"{given.algorithm} learns from earlier data: give --buffer DIR.")
    stored = read_config(Path(given.resume).expanduser()) if given.resume else {}
    in_group = given.run_dir and group_of(Path(given.run_dir))
    config, task = read_task(given)
    found = plant_settings(config, task, stored)
    early = resolve(replace(config, **found), task)
    if early.env_name == NO_ENV and early.eval_env is None:
        envs: RunEnvs | NoEnvs = NoEnvs(early)
        found |= {"eval_episodes": 0, "video": False}
    else:
        envs = (PlantEnvs if early.real else RunEnvs)(early, cleanup)
        if envs.vector_size:
            found["num_envs"] = envs.vector_size
            if not (given.resume or in_group):
                _require_batch_size(given, envs.vector_size)
    spaces = with_action_range(envs.spaces, early.action_low, early.action_high)
    if config.resume or config.init:
        spaces = with_stored_range(spaces)

    config, task = replace(config, **found), replace(task, spaces=spaces)
    if given.resume_if_exists and given.resume:
        _require_same_choices(config, stored, Path(given.resume).expanduser())
    resolved = resolve(config, task)
    resolved.check(spaces)
    if isinstance(envs, RunEnvs) and resolved.action_repeat != early.frames_per_decision:
        envs.set_repeat(resolved.action_repeat)  # a rule needed the spaces
    changed = {} if config.resume else chosen(config, task)
    if not in_group:  # a group was checked when it was made, and its runs are to be alike
        refuse_idle_settings(resolved, changed, task)
    final = replace(with_precision(with_device(resolved, spaces)), threads=config.thread_count)

    where = sources(config, task, given) | dict.fromkeys(found, "env")
    where |= {n: "machine" for n in ("device", "threads") if getattr(final, n) != getattr(given, n)}
    if getattr(final, "precision", None) != getattr(resolved, "precision", None):
        where["precision"] = "machine"
    where |= {n: "stored" for n, value in final.as_json().items() if (n, value) in stored.items()}
    measures = isinstance(envs, RunEnvs) and can_play_ahead(final, envs, spaces)
    later = _decided_later(config, task, stored) if measures or config.resume else None
    return Setup(final, envs, spaces, where, set(changed), config, task, later)


def _decided_later(config: RunConfig, task: Task, stored: dict[str, Any]) -> list[str] | None:
    """The warm-up is played ahead even if all of them are given, so equal configs run equally."""
    if config.resume:
        return stored.get("measured_behaviour", {}).get("decided")
    names = open_to_behaviour(config, task)
    return sorted(name for name in names if getattr(config, name) is AUTO) if names else None


def _require_batch_size(given: RunConfig, size: int) -> None:
    """A batch keeps its size, which replaces a default but not what the user has asked for."""
    if given.has_given("num_envs") and given.num_envs != size:
        raise TdrlError(
            f"--num-envs {given.num_envs} cannot be applied, because --env is a batch of {size} "
            "envs. Leave it out, or build a batch of that size, for example through --env-kwargs."
        )


def _require_same_choices(config: RunConfig, stored: dict[str, Any], folder: Path) -> None:
    """A call that leaves an earlier choice to a rule asks for another run than the stored one."""
    for name in stored.get("was_chosen", ()):
        if getattr(config, str(name), None) is AUTO and name not in marks(type(config), MayChange):
            raise TdrlError(
                f"{folder} was started with {as_flag(name, stored[name])}. Give that again, or "
                f"choose another --run-dir. {restart_hint(folder)}".strip()
            )
