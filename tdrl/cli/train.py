"""`tdrl train`, and the same command line for recipes."""

import shlex
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from tdrl.cli.reporting import short_errors
from tdrl.errors import TdrlError
from tdrl.loading import load

Config = TypeVar("Config")


def launch(kind: type[Config], main: Callable[[Config], object], **defaults: Any) -> None:
    """Call `main` with a dataclass made from the script's flags; errors are reported briefly."""
    with short_errors():
        _run(kind, main, sys.argv[1:], [_python(), sys.argv[0]], defaults)


def train_command(arguments: list[str]) -> None:
    load("tdrl.pipelines")
    from tdrl.algorithms import ALGORITHMS, config_class
    from tdrl.cli.config_files import read_config_file
    from tdrl.cli.flags import peek
    from tdrl.cli.groups import GROUP_FILE, read_group
    from tdrl.config.run_config import read_config
    from tdrl.pipelines import train

    choices, name = f"ALGO is one of: {', '.join(ALGORITHMS)}.", None
    if arguments and not arguments[0].startswith("-"):
        name, *arguments = arguments
    elif resume := peek(arguments, "--resume"):
        folder = Path(resume).expanduser()
        name = (read_group if (folder / GROUP_FILE).exists() else read_config)(folder)["algorithm"]
    elif file := peek(arguments, "--config"):
        name = read_config_file(Path(file).expanduser()).get("algorithm")
    elif {"-h", "--help"} & set(arguments):
        print(
            f"usage: tdrl train ALGO [flags]\n{choices}\n`tdrl train ALGO --help` lists the flags."
        )
        return
    if name is None:
        raise TdrlError(f"Name an algorithm: tdrl train ALGO. {choices}")
    kind = config_class(str(name))
    program = ["tdrl"] if Path(sys.argv[0]).stem == "tdrl" else [_python(), "-m", "tdrl"]
    _run(kind, train, arguments, [*program, "train", kind.algorithm], {})


def _run(
    kind: Any,
    main: Callable[[Any], object],
    arguments: list[str],
    command: list[str],
    defaults: dict[str, Any],
) -> None:
    from tdrl.cli.flags import make_config, read_settings
    from tdrl.training import Interrupted, RunConfig

    given = read_settings(kind, arguments, shlex.join(command), defaults)
    try:
        if not issubclass(kind, RunConfig) or not _run_as_group(kind, given, command, defaults):
            main(make_config(kind, given, defaults))
    except Interrupted as stop:
        resume = shlex.join([*command, "--resume", str(stop.run_dir)])
        print(f"Stopped. To continue from the last checkpoint:\n  {resume}", file=sys.stderr)
        raise SystemExit(128 + stop.signal_number) from None


def _run_as_group(
    kind: Any, given: dict[str, Any], command: list[str], defaults: dict[str, Any]
) -> bool:
    """If it is one. If not, `given` is left with the settings of the single run."""
    from tdrl.cli import groups
    from tdrl.cli.flags import make_config
    from tdrl.config.run_config import FREE_ON_RESUME
    from tdrl.config.settings import flag
    from tdrl.observers.loggers import require_loggers

    seeds, jobs, envs = given.pop("seeds", 1), given.pop("jobs", None), given.pop("env", None) or ()
    if seeds < 1 or (jobs is not None and jobs < 1):
        raise TdrlError("--seeds and --jobs must be at least 1.")
    folder = Path(given.get("resume") or "").expanduser()
    if given.get("resume") and (folder / groups.GROUP_FILE).exists():
        group, changes = (
            groups.read_group(folder),
            {k: v for k, v in given.items() if k != "resume"},
        )
        if group["algorithm"] != kind.algorithm:
            raise TdrlError(
                f"{folder} is a group of {group['algorithm']}, not of {kind.algorithm}."
            )
        for name in sorted(changes.keys() - FREE_ON_RESUME):
            if groups.plain(changes[name]) != group["settings"].get(name):
                raise TdrlError(f"Resuming a group cannot change {flag(name)}.")
        config = kind(**defaults | group["settings"] | changes)
        if config.steps < group["settings"]["steps"]:
            raise TdrlError(
                f"The group has {group['settings']['steps']:,} steps: --steps cannot be fewer."
            )
        changes = {name: value for name, value in changes.items() if name in FREE_ON_RESUME}
    elif seeds == 1 and len(envs) < 2:
        given |= {"env": envs[0]} if envs else {}
        return False
    elif given.get("resume"):
        raise TdrlError(f"{folder} is a single run, so it resumes without --seeds or more envs.")
    else:
        each = [
            make_config(kind, given | own, defaults).with_env()
            for own in [{"env": e} for e in envs] or [{}]
        ]
        config, changes, names = each[0], {}, list(dict.fromkeys(c.env_name for c in each))
        require_loggers(config.logger)
        numbers = range(config.seed, config.seed + seeds)
        folder = groups.create_group(kind.algorithm, names, numbers, config.steps, given)
    launcher = [sys.executable, *(["-m", "tdrl"] if command[0] == "tdrl" else []), *command[1:]]
    jobs = jobs or max(groups.cores() // (config.thread_count + config.workers), 1)
    groups.run_group(folder, launcher, changes, jobs)
    return True


def _python() -> str:
    return sys.orig_argv[0] if sys.orig_argv else "python"
