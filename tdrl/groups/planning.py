"""Which runs a new or a resumed group has, and with which settings. Nothing is written here."""

import os
import re
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from tdrl.config import record, same_code
from tdrl.config.origin import Origin
from tdrl.config.run_config import RunConfig
from tdrl.config.settings import AUTO, MayChange, flag, marks, settings_of, values_if_absent
from tdrl.config.stored import is_label, may_change
from tdrl.config.trust import require_named, with_secrets
from tdrl.envs.building.registry import canonical_name
from tdrl.errors import StorageError, TdrlError
from tdrl.groups.group import FORMAT, VERSION, Group, as_stored, read_group
from tdrl.observers.loggers import require_loggers
from tdrl.training.folder import is_free, resumed_if_exists
from tdrl.training.setup import set_up

_OF_THE_CALL = ("resume", "resume_if_exists", "run_dir", "print_config")


def new_group(
    configs: Sequence[RunConfig], seeds: int, given: dict[str, Any], origin: Origin
) -> Group:
    """Plan a run for each config and seed. What each seed would refuse is refused here, once.

    Args:
        configs: One for each env. They differ in nothing else.
        seeds: How many, from the configs' own seed upwards.
        given: The settings that they were made with, except the env.
    """
    first, envs, steps = configs[0], {}, 0
    resumed_if_exists(first)  # it refuses that flag without a folder
    require_loggers(first.logger)
    for config in configs:
        with ExitStack() as cleanup:
            resolved = set_up(config, cleanup).config
        env, steps = resolved.env_name, max(steps, resolved.steps)
        envs[env] = re.sub(r"[^\w-]+", "_", env)[-60:]
    stamp = f"{time.strftime('%Y%m%d-%H%M%S')}_{os.getpid()}"
    path = Path(first.run_dir or f"runs/{first.algorithm}_{stamp}").expanduser()
    if path.exists() and not (path.is_dir() and is_free(path)):
        raise TdrlError(f"{path} is already in use. Choose another --run-dir, or --resume it.")

    names, runs = list(envs.values()), {}
    for seed in range(first.seed, first.seed + seeds):
        for index, (env, name) in enumerate(envs.items()):
            unique = name if names.count(name) == 1 else f"{name}_{index}"
            runs[f"{unique}_seed{seed}"] = {"env": env, "seed": seed}
    experiment = os.environ.get("WANDB_RUN_GROUP") or path.absolute().name
    settings = {"experiment": experiment, **_shared(given), "steps": steps}
    header = {"format": FORMAT, "version": VERSION, "algorithm": first.algorithm}
    return Group(path, header | {"made_by": asdict(origin)}, with_secrets(settings), runs)


def resumed_group(
    path: Path,
    kind: type,
    given: dict[str, Any],
    origin: Origin,
    envs: Sequence[str] = (),
    seeds: int | None = None,
) -> Group:
    """Plan to go on with a stored group, or refuse what would change its course.

    Args:
        kind: Its config class.
        given: Settings that replace the stored ones from now on. `env_kwargs` join them.
        envs: The group's envs, if the user has named them.
        seeds: Likewise, the number of its seeds.
    """
    document = read_group(path)
    same_code.require_class(path, document, kind)
    same_code.resumed_origin(path, document, origin)
    _require_same_runs(document["runs"], envs, seeds)
    if Path(given.get("run_dir") or path).expanduser() != path:
        raise TdrlError("A resumed group stays in its folder: give --resume or --run-dir.")
    stored, changes = document["settings"], _shared(given)
    if "env_kwargs" in changes:
        changes["env_kwargs"] = stored.get("env_kwargs", {}) | changes["env_kwargs"]
    if changes.get("steps") == AUTO:  # they were decided when the group was made
        del changes["steps"]
    _require_allowed(kind, stored, changes)

    started = _started_runs(path, document["runs"])
    older: dict[str, Any] = {}
    if started:
        first = next(iter(started.values()))
        older = {k: v for k, v in values_if_absent(kind).items() if k not in first}
        same_code.warn_code_changed(path, document if "made_by" in document else first, origin)
    decided = {env: _fixed_settings(kind, config) for env, config in started.items()}
    header = {k: v for k, v in document.items() if k not in ("settings", "runs")}
    group = Group(path, header, stored | older | changes, document["runs"], decided)
    for name, own in group.runs.items():
        named = given | {"env": own["env"]} if envs else given
        require_named(path, as_stored(group.settings_of(name)), named)
    return replace(group, settings=with_secrets(group.settings))


def _shared(given: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in given.items() if name not in _OF_THE_CALL}


def _require_same_runs(runs: dict[str, Any], envs: Sequence[str], seeds: int | None) -> None:
    count = len({run["seed"] for run in runs.values()})
    if seeds not in (None, count):
        raise TdrlError(f"The group has {count} seeds, and resuming cannot change that.")
    if envs and set(map(canonical_name, envs)) != {run["env"] for run in runs.values()}:
        raise TdrlError("Resuming a group cannot change --env.")


def _require_allowed(kind: type, stored: dict[str, Any], changes: dict[str, Any]) -> None:
    free = may_change(kind, stored.get("max_episode_steps"), changes.get("max_episode_steps"))
    for name, value in sorted(as_stored(changes).items()):
        if name not in free and value != stored.get(name):
            raise TdrlError(f"Resuming a group cannot change {flag(name)}.")
    if changes.get("steps", stored["steps"]) < stored["steps"]:
        raise TdrlError(f"The group has {stored['steps']:,} steps: --steps cannot be fewer.")


def _started_runs(path: Path, runs: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """The config.json of the first run that has started on each env."""
    found: dict[str, dict[str, Any]] = {}
    for name, own in runs.items():
        with suppress(StorageError):  # a damaged run fails by itself, and stops no other
            found.setdefault(own["env"], record.read_config(path / name))
    return found


def _fixed_settings(kind: type, config: dict[str, Any]) -> dict[str, Any]:
    """What resuming cannot change. Rules may decide it otherwise in a later version."""
    names = (settings_of(kind).keys() & config.keys()) - marks(kind, MayChange).keys()
    return {name: config[name] for name in sorted(names) if not is_label(config[name])}
