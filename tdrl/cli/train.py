"""`tdrl train`, and the same command line for scripts."""

import shlex
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from tdrl.cli.reporting import short_errors
from tdrl.config.origin import OtherCodeError, noting, python_program, tdrl_program
from tdrl.errors import TdrlError, printable
from tdrl.loading import load

Config = TypeVar("Config")
_USAGE = """\
usage: tdrl train ALGO [flags]
{choices}
`tdrl train ALGO --help` lists the flags."""


def launch(kind: type[Config], main: Callable[[Config], object], **defaults: Any) -> None:
    """Call `main` with a dataclass made from the script's flags, and report errors briefly.

    Args:
        kind: Any dataclass. A `RunConfig` also gets `--config`, `--resume`, `--seeds` and `--jobs`.
        main: `tdrl.train`, or a function that builds the parts itself inside a `Run`.
        **defaults: They replace the class's defaults and its presets' values.
    """
    spec = getattr(sys.modules["__main__"], "__spec__", None)
    module = ["-m", spec.name] if spec and spec.origin == sys.argv[0] else None
    launcher = tuple(module or [str(Path(sys.argv[0]).absolute())])
    with short_errors(), noting(launcher=launcher if hasattr(kind, "resume") else ()):
        _run(kind, main, sys.argv[1:], [python_program(), *(module or sys.argv[:1])], defaults)


def train_command(arguments: list[str]) -> None:
    """Run `tdrl train`. Without ALGO, the run that is resumed or the config file names it."""
    train = load("tdrl.pipelines").train
    from tdrl.algorithms.registry import algorithm_names, config_class

    def choices() -> str:
        return f"ALGO is one of: {', '.join(algorithm_names())}; or module:Config for your own."

    if arguments and not arguments[0].startswith("-"):
        name, *arguments = arguments
        kind = config_class(name)
    elif kind := _implied_class(arguments):
        name = _name_of(kind)
    elif {"-h", "--help"} & set(arguments):
        return print(_USAGE.format(choices=choices()))
    else:
        raise TdrlError(f"Name an algorithm: tdrl train ALGO. {choices()}")
    _run(kind, train, arguments, [*tdrl_program(), "train", name], {})


def _implied_class(arguments: list[str]) -> Any:
    from tdrl.algorithms.registry import stored_class
    from tdrl.cli.flags import class_in_files, peek
    from tdrl.cli.groups import GROUP_FILE, read_group
    from tdrl.config.record import read_config

    if resume := peek(arguments, "--resume"):
        folder = Path(resume).expanduser()
        read = read_group if (folder / GROUP_FILE).exists() else read_config
        try:
            return stored_class(folder, read(folder))
        except OtherCodeError as error:
            raise _with_flags(error, arguments) from None
    return class_in_files(arguments)


def _name_of(kind: Any) -> str:
    """What a group's runs, and the command that resumes, call a class that was not named."""
    from tdrl.algorithms.registry import ALGORITHMS

    built_in = ALGORITHMS.get(kind.algorithm) is kind
    return str(kind.algorithm) if built_in else f"{kind.__module__}:{kind.__qualname__}"


def _run(
    kind: Any,
    main: Callable[[Any], object],
    arguments: list[str],
    command: list[str],
    defaults: dict[str, Any],
) -> None:
    from tdrl.algorithms.registry import check_class
    from tdrl.cli.flags import make_config, read_settings
    from tdrl.cli.group_flags import run_if_group
    from tdrl.training import Interrupted, RunConfig

    if is_run := issubclass(kind, RunConfig):
        check_class(kind)
    given = read_settings(kind, arguments, shlex.join(command), defaults)
    try:
        if not (is_run and run_if_group(kind, main, given, command, defaults)):
            main(make_config(kind, given, defaults))
    except Interrupted as stop:
        resume = shlex.join([*command, "--resume", str(stop.run_dir)])
        print(f"Stopped. To continue from the last checkpoint:\n  {resume}", file=sys.stderr)
        raise SystemExit(128 + stop.signal_number) from None
    except OtherCodeError as error:
        raise _with_flags(error, arguments) if given.get("resume") else error from None


def _with_flags(error: OtherCodeError, arguments: list[str]) -> TdrlError:
    """The same refusal, whose command keeps all the flags that the user has typed."""
    if not error.program:
        return error
    command = printable(shlex.join([*error.program, *arguments]))
    return TdrlError(f"{str(error).splitlines()[0]}\n  {command}")
