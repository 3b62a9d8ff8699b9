"""`tdrl train`, and the same command line for recipes."""

import shlex
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from tdrl.cli.reporting import short_errors
from tdrl.errors import TdrlError, suggest

Config = TypeVar("Config")


def launch(kind: type[Config], main: Callable[[Config], object], **defaults: Any) -> None:
    """Call `main` with a dataclass made from the script's flags; errors are reported briefly."""
    with short_errors():
        _run(kind, main, sys.argv[1:], [_python(), sys.argv[0]], defaults)


def train_command(arguments: list[str]) -> None:
    from tdrl.algorithms import ALGORITHMS
    from tdrl.cli.flags import peek
    from tdrl.pipelines import train
    from tdrl.training.config import read_config

    choices = f"ALGO is one of: {', '.join(ALGORITHMS)}."
    if arguments and not arguments[0].startswith("-"):
        name, *arguments = arguments
    elif resume := peek(arguments, "--resume"):
        name = read_config(Path(resume))["algorithm"]
    elif {"-h", "--help"} & set(arguments):
        print(
            f"usage: tdrl train ALGO [flags]\n{choices}\n`tdrl train ALGO --help` lists the flags."
        )
        return
    else:
        raise TdrlError(f"Name an algorithm: tdrl train ALGO. {choices}")
    if name.lower() not in ALGORITHMS:
        raise TdrlError(f"Unknown algorithm {name!r}.{suggest(name, ALGORITHMS)} {choices}")
    program = ["tdrl"] if Path(sys.argv[0]).stem == "tdrl" else [_python(), "-m", "tdrl"]
    _run(ALGORITHMS[name.lower()], train, arguments, [*program, "train", name.lower()], {})


def _run(
    kind: type[Config],
    main: Callable[[Config], object],
    arguments: list[str],
    command: list[str],
    defaults: dict[str, Any],
) -> None:
    from tdrl.cli.flags import parse_config
    from tdrl.training import Interrupted

    config = parse_config(kind, arguments, shlex.join(command), defaults)
    try:
        main(config)
    except Interrupted as stop:
        resume = shlex.join([*command, "--resume", str(stop.run_dir)])
        print(f"Stopped. To continue from the last checkpoint:\n  {resume}", file=sys.stderr)
        raise SystemExit(128 + stop.signal_number) from None


def _python() -> str:
    return sys.orig_argv[0] if sys.orig_argv else "python"
