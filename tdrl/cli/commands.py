"""`tdrl`: choosing the sub-command. Each imports torch only when it runs."""

import json
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from tdrl import system
from tdrl.cli.buffer import buffer_command
from tdrl.cli.check import check_command
from tdrl.cli.evaluating import eval_command
from tdrl.cli.reporting import short_errors
from tdrl.cli.results import export_command, plot_command, report_command
from tdrl.cli.worker import worker_command
from tdrl.errors import TdrlError, suggest
from tdrl.global_state import load, own_the_process
from tdrl.secrecy import hidden_words

_ARGUMENTS_VARIABLE = "TDRL_ARGUMENTS"
_USAGE = """\
usage: tdrl COMMAND ...        `tdrl COMMAND --help` says more; `tdrl --version`

  train ALGO [flags]           train a policy, or with --resume DIR go on with one;
                               ALGO may be module:Config, for one of your own
  tune ALGO [flags]            search for settings that beat the preset on one env
  check ENV                    try an env out, and say which algorithms fit
  eval | export RUN            play a policy's episodes; write it as ONNX, torch.export or C
  plot | report RUN...         compare runs: curves; a page with tables and videos
  buffer info | plot | merge | export | import
  worker --broker URL          collect for a run on another machine"""
_COMMANDS: dict[str, Callable[[list[str]], None]] = {
    "train": lambda arguments: load("tdrl.cli.train").train_command(arguments),
    "tune": lambda arguments: load("tdrl.cli.tune").tune_command(arguments),
    "check": check_command,
    "eval": eval_command,
    "export": export_command,
    "plot": plot_command,
    "report": report_command,
    "buffer": buffer_command,
    "worker": worker_command,
}


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the `tdrl` command with `arguments`, or else with those of the process."""
    if arguments is None and _is_command():
        own_the_process()
    command, *rest = list(_own_arguments() if arguments is None else arguments) or ["--help"]
    with short_errors():
        if command in ("-h", "--help"):
            print(_USAGE)
        elif command == "--version":
            print("tdrl", load("importlib.metadata").version("tdrl"))
        elif command in _COMMANDS:
            _COMMANDS[command](rest)
        else:
            raise TdrlError(f"Unknown command {command!r}.{suggest(command, _COMMANDS)}\n{_USAGE}")


def _is_command() -> bool:
    """Tell whether the process is `tdrl` itself, and not a script that calls `main`."""
    program = Path(sys.argv[0])
    return program.name == "tdrl" or program.parts[-2:] == ("tdrl", "__main__.py")


def _own_arguments() -> list[str]:
    """Anyone can read a command line, and forks inherit it. So one with secrets starts anew."""
    if handed := os.environ.pop(_ARGUMENTS_VARIABLE, None):
        return list(json.loads(handed))
    words = sys.argv[1:]
    if _is_command() and system.current().posix and (shown := hidden_words(words)) != words:
        python, typed = sys.orig_argv[: -len(words)], sys.orig_argv[-len(words) :]
        if typed == words:
            environment = os.environ | {_ARGUMENTS_VARIABLE: json.dumps(words)}
            os.execve(sys.executable, [*python, *shown], environment)
    return words
