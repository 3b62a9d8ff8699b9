"""Which runs a new or a resumed group has, and with which settings. Nothing is written here."""

import os
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from tdrl.config import record, same_code
from tdrl.config.settings import AUTO, MayChange, flag, marks, settings_of, values_if_absent
from tdrl.config.stored import is_label, may_change
from tdrl.config.trust import require_named, with_secrets
from tdrl.envs.building.registry import canonical_name
from tdrl.errors import StorageError, TdrlError
from tdrl.groups.axes import (
    OF_THE_CALL,
    Axes,
    applied,
    combination,
    described,
    distinct,
    flattened,
    folder_name,
    given_twice,
    grid,
    identity,
)
from tdrl.groups.group import FORMAT, VERSION, Group, as_stored, group_bytes, read_group
from tdrl.groups.program import Program
from tdrl.training.folder import is_free


def new_group(program: Program, given: Mapping[str, Any]) -> Group:
    """Return a group with the `given` settings, and as yet no runs."""
    settings = program.defaults | dict(given)
    stamp = f"{time.strftime('%Y%m%d-%H%M%S')}_{os.getpid()}"
    path = Path(settings.get("run_dir") or f"runs/{program.kind.algorithm}_{stamp}").expanduser()
    if path.is_file() or not is_free(path):
        raise TdrlError(f"{path} is already in use. Choose another --run-dir, or --resume it.")
    experiment = os.environ.get("WANDB_RUN_GROUP") or path.absolute().name
    header = {"format": FORMAT, "version": VERSION, "algorithm": program.kind.algorithm}
    header |= {"made_by": asdict(program.origin), "sweep": {}}
    return Group(path, header, with_secrets({"experiment": experiment, **_shared(settings)}), {})


def resumed_group(path: Path, program: Program, given: Mapping[str, Any], axes: Axes) -> Group:
    """Return a stored group, or refuse what would change its course.

    Args:
        given: Settings that replace the stored ones from now on. `env_kwargs` join them.
        axes: The envs and the swept values that the user has named.
    """
    as_read, document = group_bytes(path), read_group(path)
    kind, origin = program.kind, program.origin
    same_code.require_class(path, document, kind)
    same_code.resumed_origin(path, document, origin)
    if Path(given.get("run_dir") or path).expanduser() != path:
        raise TdrlError("A resumed group stays in its folder: give --resume or --run-dir.")
    stored, changes = document["settings"], _shared(given)
    require_unswept(changes, document["sweep"])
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
    decided = {key: _fixed_settings(kind, config) for key, config in started.items()}
    header = {k: v for k, v in document.items() if k not in ("settings", "runs")}
    group = Group(path, header, stored | older | changes, document["runs"], decided, as_read)
    named = axes | {"env": [canonical_name(env) for env in axes.get("env", ())]}
    for name, own in group.runs.items():
        theirs = {key: value for key, value in own.items() if value in named.get(key, ())}
        require_named(path, as_stored(group.settings_of(name)), applied(given, theirs))
    return replace(group, settings=with_secrets(group.settings))


def with_runs(group: Group, program: Program, axes: Axes, seeds: int | None) -> Group:
    """Return the group with every combination of its values and these, for each seed.

    A combination that is new is tried out first, and refused if it cannot train.

    Args:
        axes: Values to add, by setting. They may include `env` and `seed`.
        seeds: How many there are to be, from the first one upwards.
    """
    swept = {name: values for name, values in axes.items() if name not in ("env", "seed")}
    group = _with_axes(group, program, swept)
    old = list(group.runs.values())
    numbers = distinct([*(own["seed"] for own in old), *axes.get("seed", ())])
    numbers = numbers or [program.config(_shared_by_all(group, axes)).seed]
    if seeds is not None and seeds < len(numbers):
        raise TdrlError(f"The group has {len(numbers)} seeds: --seeds cannot be fewer.")
    envs = distinct([*(own["env"] for own in old), *map(canonical_name, axes.get("env", ()))])
    wanted = grid({"env": envs or [None], **group.header["sweep"]}, seeds or len(numbers))
    numbers += range(max(numbers) + 1, max(numbers) + 1 + (seeds or 0) - len(numbers))

    known = set(map(combination, old))
    new = [own for own in wanted if combination(own) not in known]
    found = checked(group, program, new)
    for own, resolved in zip(new, found, strict=True):
        own["env"] = own["env"] or resolved["env"]
    if not old:
        group = replace(group, settings=group.settings | {"steps": max(r["steps"] for r in found)})

    runs, have = dict(group.runs), set(map(identity, old))
    taken = {name.lower() for name in runs}
    # Runs from before a setting was swept may have a value that is not in the grid.
    wanted += distinct({k: v for k, v in own.items() if k != "seed"} for own in old)
    for own in distinct({**each, "seed": seed} for seed in numbers for each in wanted):
        if identity(own) not in have:
            runs[name := folder_name(own, taken)] = own
            taken.add(name.lower())
    header = group.header
    if header["sweep"] and header["version"] < VERSION:
        header = header | {"version": VERSION, "made_by": asdict(program.origin)}
    return replace(group, header=header, runs=runs)


def checked(
    group: Group, program: Program, each: Sequence[Mapping[str, Any]], measures: bool = False
) -> list[Any]:
    """Return the resolved settings of runs with these of their own, or refuse the first bad one.

    Those that a run's warm-up decides are provisional, unless it `measures`.
    """
    if len(each) > 20:
        print(f"Checking {len(each):,} combinations.", flush=True)
    tried = [settings_to_try(group, own) for own in each]
    found = program.try_out(tried, group.path, measures=measures) if tried else []
    if found and isinstance(found[-1], str):
        own = {k: v for k, v in each[len(found) - 1].items() if k != "env"}
        raise TdrlError(f"With {described(own)}: {found[-1]}" if own else found[-1])
    return found


def settings_to_try(group: Group, own: Mapping[str, Any]) -> dict[str, Any]:
    """Return a run's settings for this machine, which need not have the GPU that jobs get."""
    return group.settings_for(own) | ({"device": "cpu"} if "slurm" in group.header else {})


def require_unswept(given: Mapping[str, Any], swept: Mapping[str, Any]) -> None:
    """Refuse a single value for a setting that varies."""
    if both := sorted(swept.keys() & flattened(given)):
        raise given_twice(both[0])


def _with_axes(group: Group, program: Program, swept: Axes) -> Group:
    """Where a setting begins to vary, each earlier run records the value that it has."""
    sweep, runs, decided = dict(group.header["sweep"]), dict(group.runs), dict(group.decided)
    if (names := [name for name in swept if name not in sweep]) and runs:
        waiting = {key: own for own in runs.values() if (key := combination(own)) not in decided}
        found = checked(group, program, list(waiting.values()), measures=True)
        values = {key: flattened(each) for key, each in zip(waiting, found, strict=True)}
        for key, config in _started_runs(group.path, runs).items():
            values[key] = flattened(config)
        for name, own in group.runs.items():
            had = values[key := combination(own)]
            runs[name] = own | {each: had[each] for each in names if each in had}
            if key in group.decided:
                decided[combination(runs[name])] = group.decided[key]
        for name in names:  # what they all had is one of the group's values
            earlier = distinct(own.get(name) for own in runs.values())
            if len(earlier) == 1 and all(name in own for own in runs.values()):
                sweep[name] = earlier
    sweep |= {name: distinct([*sweep.get(name, ()), *values]) for name, values in swept.items()}
    return replace(group, header=group.header | {"sweep": sweep}, runs=runs, decided=decided)


def _shared_by_all(group: Group, axes: Axes) -> dict[str, Any]:
    """Enough to make a config, whose class may have a setting with no default among the swept."""
    return applied(group.settings, {name: values[0] for name, values in axes.items()})


def _shared(given: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in given.items() if name not in OF_THE_CALL}


def _require_allowed(kind: type, stored: dict[str, Any], changes: dict[str, Any]) -> None:
    free = may_change(kind, stored.get("max_episode_steps"), changes.get("max_episode_steps"))
    for name, value in sorted(as_stored(changes).items()):
        if name not in free and value != stored.get(name):
            raise TdrlError(
                f"Resuming a group cannot change {flag(name)}. To add runs with another value, "
                "give it after --sweep."
            )
    for name, value in stored.items():
        if is_label(value) and name not in changes:
            raise TdrlError(f"The group's {name} was an object. Give it again, from Python.")
    if changes.get("steps", stored["steps"]) < stored["steps"]:
        raise TdrlError(f"The group has {stored['steps']:,} steps: --steps cannot be fewer.")


def _started_runs(path: Path, runs: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """The config.json of the first run that has started of each combination."""
    found: dict[str, dict[str, Any]] = {}
    for name, own in runs.items():
        with suppress(StorageError):  # a damaged run fails by itself, and stops no other
            if (key := combination(own)) not in found:
                found[key] = record.read_config(path / name)
    return found


def _fixed_settings(kind: type, config: dict[str, Any]) -> dict[str, Any]:
    """What resuming cannot change. Rules may decide it otherwise in a later version."""
    names = (settings_of(kind).keys() & config.keys()) - marks(kind, MayChange).keys()
    return {name: config[name] for name in sorted(names) if not is_label(config[name])}
