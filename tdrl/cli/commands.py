"""`tdrl`: choosing the sub-command. Each imports torch only when it runs."""

import sys
from collections.abc import Sequence

from tdrl.cli.buffer import buffer_command
from tdrl.cli.check import check_command
from tdrl.cli.reporting import short_errors
from tdrl.cli.train import train_command
from tdrl.cli.worker import worker_command
from tdrl.errors import TdrlError, suggest

_USAGE = """\
usage: tdrl COMMAND ...

  train ALGO [flags]    train a policy; `tdrl train ALGO --help` lists the flags
  train --resume DIR    continue a run
  check ENV             try an env out, and say which algorithms fit
  worker --broker URL   collect for a run on another machine
  buffer info | merge | export | import
                        work on replay buffers"""


def main(arguments: Sequence[str] | None = None) -> None:
    command, *rest = list(sys.argv[1:] if arguments is None else arguments) or ["--help"]
    commands = {"train": train_command, "buffer": buffer_command, "worker": worker_command}
    commands |= {"check": check_command}
    with short_errors():
        if command in ("-h", "--help"):
            print(_USAGE)
        elif command in commands:
            commands[command](rest)
        else:
            raise TdrlError(f"Unknown command {command!r}.{suggest(command, commands)}\n{_USAGE}")
