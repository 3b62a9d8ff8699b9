"""From the config that a run was given to its envs and its resolved settings."""

import json
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tdrl.algorithms.inheritance import read_task
from tdrl.config.presets import defaults_of
from tdrl.config.record import group_of, read_config, restart_hint
from tdrl.config.resolving import chosen, refuse_idle_settings, resolve, sources
from tdrl.config.run_config import RunConfig
from tdrl.config.settings import AUTO, MayChange, as_flag, marks
from tdrl.envs.building.registry import NO_ENV
from tdrl.errors import TdrlError
from tdrl.modules.networks.specs import with_action_range, with_stored_range
from tdrl.spaces import Spaces
from tdrl.training.devices import with_device, with_precision
from tdrl.training.envs import RunEnvs
from tdrl.training.no_env import NoEnvs
from tdrl.training.plant_settings import plant_settings
from tdrl.training.plants import PlantEnvs


class ConfigPrinted(SystemExit):
    """Ends a script whose run was only asked to print its settings."""


@dataclass(frozen=True)
class Setup:
    """What is known of a run before its parts are built.

    Attributes:
        config: The settings, with every one decided.
        sources: Where each of them is from.
        chosen: Those in which a new run departs from what it would have done unasked.
    """

    config: Any
    envs: RunEnvs | NoEnvs
    spaces: Spaces
    sources: dict[str, str]
    chosen: set[str]

    def table(self) -> str:
        """Return a line for each setting, with its value and its source."""
        values = {k: json.dumps(v) for k, v in self.config.as_json().items() if k != "print_config"}
        lines = {name: f"{name} = {value}" for name, value in values.items()}
        return "\n".join(f"{line:<40} # {self.sources[name]}" for name, line in lines.items())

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
    changed = {} if config.resume else chosen(config, task)
    if not in_group:  # a group was checked when it was made, and its runs are to be alike
        refuse_idle_settings(resolved, changed, task)
    final = replace(with_precision(with_device(resolved, spaces)), threads=config.thread_count)

    where = sources(config, task, given) | dict.fromkeys(found, "env")
    where |= {n: "machine" for n in ("device", "threads") if getattr(final, n) != getattr(given, n)}
    if getattr(final, "precision", None) != getattr(resolved, "precision", None):
        where["precision"] = "machine"
    where |= {n: "stored" for n, value in final.as_json().items() if (n, value) in stored.items()}
    return Setup(final, envs, spaces, where, set(changed))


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
