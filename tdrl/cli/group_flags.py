"""From `--seeds`, several envs, or a group's `--resume` to a group of runs."""

import json
import sys
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from tdrl.cli import groups
from tdrl.cli.flags import make_config
from tdrl.config import record
from tdrl.config.origin import Code, noting, present_origin
from tdrl.config.settings import flag, values_if_absent
from tdrl.config.stored import may_change
from tdrl.config.trust import require_named, with_secrets
from tdrl.envs.registry import canonical_name
from tdrl.errors import TdrlError, log
from tdrl.observers.loggers import require_loggers
from tdrl.pipelines import train
from tdrl.secrecy import hidden
from tdrl.system import cores
from tdrl.training.setup import set_up


def run_if_group(
    kind: Any,
    main: Callable[[Any], object],
    given: dict[str, Any],
    command: list[str],
    defaults: dict[str, Any],
) -> bool:
    """Run the group that `given` asks for, and tell whether it asks for one.

    If it does not, `given` is left with the settings of the single run.

    Args:
        kind: The config class.
        main: What each run's process will call. Any but `train` makes the group the script's own.
        command: The words before the flags of the command that starts one run.
    """
    seeds, jobs, envs = given.pop("seeds", None), given.pop("jobs", None), given.pop("env", None)
    envs = envs or ()
    if any(count is not None and count < 1 for count in (seeds, jobs)):
        raise TdrlError("--seeds and --jobs must be at least 1.")
    origin = present_origin(kind)
    # The group keeps a script's defaults, for the runs that start after it is resumed.
    kept = {k: v for k, v in defaults.items() if k != "env" and _is_plain(v)}
    if main is not train or defaults.keys() - kept.keys() - {"env"}:
        origin = replace(origin, wiring=Code.of_script(sys.argv[0]))
    folder = Path(given.get("resume") or "").expanduser()
    if given.get("resume") and (folder / groups.GROUP_FILE).exists():
        group = groups.read_group(folder)
        record.require_class(folder, group, kind)
        record.require_origin(folder, group, origin)
        _require_same_runs(group, seeds, envs)
        if Path(given.pop("run_dir", None) or folder).expanduser() != folder:
            raise TdrlError("A resumed group stays in its folder: give --resume or --run-dir.")
        for own in group["runs"].values():
            require_named(
                folder, group["settings"] | own, given | ({"env": own["env"]} if envs else {})
            )
        if "env_kwargs" in given:
            given["env_kwargs"] = group["settings"].get("env_kwargs", {}) | given["env_kwargs"]
        settings = with_secrets(group["settings"] | given)
        changes = _changes(kind, group, {k: v for k, v in given.items() if k != "resume"})
        for run in record.started_runs(folder)[:1]:  # those yet to start are to match this one
            stored = record.read_config(run)
            changes = {k: v for k, v in values_if_absent(kind).items() if k not in stored} | changes
            record.tell_other_code(folder, group if "made_by" in group else stored, origin)
        config = kind(**defaults | group["settings"] | changes)
    elif seeds in (None, 1) and len(envs) < 2:
        if jobs not in (None, 1):
            log.warning("--jobs has no effect on a single run. --seeds makes several.")
        given |= {"env": envs[0]} if envs else {}
        return False
    elif given.get("resume"):
        raise TdrlError(f"{folder} is a single run, so it resumes without --seeds or more envs.")
    else:
        each = [
            _resolved(make_config(kind, given | own, defaults))
            for own in [{"env": env} for env in envs] or [{}]
        ]
        config, changes, names = each[0], {}, list(dict.fromkeys(c.env_name for c in each))
        require_loggers(config.logger)
        if config.print_config:
            return True
        settings = with_secrets(kept | given)
        numbers = range(config.seed, config.seed + (seeds or 1))
        with noting(config=origin.config, wiring=origin.wiring):
            folder = groups.create_group(kind.algorithm, names, numbers, config.steps, kept | given)
    launcher = [sys.executable, *(["-m", "tdrl"] if command[0] == "tdrl" else []), *command[1:]]
    jobs = jobs or max(cores() // (config.thread_count + config.workers), 1)
    groups.run_group(folder, launcher, changes, settings, jobs)
    return True


def _resolved(config: Any) -> Any:
    """Refuse once, and before anything is written, what each seed's run would refuse."""
    with ExitStack() as cleanup:
        setup = set_up(config, cleanup)
    if config.print_config:
        print(setup.table(), end="\n\n")
    return setup.config


def _require_same_runs(group: dict[str, Any], seeds: int | None, envs: tuple[str, ...]) -> None:
    stored = {key: {run[key] for run in group["runs"].values()} for key in ("seed", "env")}
    if seeds not in (None, len(stored["seed"])):
        raise TdrlError(
            f"The group has {len(stored['seed'])} seeds, and resuming cannot change that."
        )
    if envs and set(map(canonical_name, envs)) != stored["env"]:
        raise TdrlError("Resuming a group cannot change --env.")


def _changes(kind: type, group: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    limits = (each.get("max_episode_steps") for each in (group["settings"], given))
    free = may_change(kind, *limits)
    for name in sorted(given.keys() - free):
        if hidden(groups.plain(given[name]), name) != group["settings"].get(name):
            raise TdrlError(f"Resuming a group cannot change {flag(name)}.")
    if given.get("steps", steps := group["settings"]["steps"]) < steps:
        raise TdrlError(f"The group has {steps:,} steps: --steps cannot be fewer.")
    return {name: value for name, value in given.items() if name in free}


def _is_plain(value: Any) -> bool:
    try:
        return bool(json.dumps(value))
    except TypeError:
        return False
