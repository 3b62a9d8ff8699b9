"""The parser that all commands use, and exiting with a message in place of a traceback."""

import argparse
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

from tdrl.errors import TdrlError, log
from tdrl.secrecy import hidden, hidden_words, without_secrets


class Parser(argparse.ArgumentParser):
    """An `ArgumentParser` whose errors are one line, and which takes `_` for `-` in a flag.

    Where a flag that holds one value is repeated, the last one counts, and a warning says so.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.register("action", None, _StoreLast)

    def add_env_kwargs(self, meaning: str | None = None) -> None:
        """Add `--env-kwargs`, whose words are for `read_kwargs`."""
        self.add_argument(
            "--env-kwargs",
            nargs="*",
            action="extend",
            default=[],
            metavar="KEY=VALUE",
            help=meaning,
        )

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        """Parse the arguments, and return their values and the words that are left over."""
        self.given: dict[str, Any] = {}
        return super().parse_known_args([_with_hyphens(word) for word in args], namespace)

    def error(self, message: str) -> NoReturn:
        """Raise a `TdrlError`, where argparse would print the whole usage."""
        raise TdrlError(f"{message}. `{self.prog} --help` lists the arguments.")


class _StoreLast(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, values: Any, flag: str | None = None) -> None:
        if parser.given.setdefault(self.dest, values) != values:
            warn_of_repeat(str(flag), values)
        setattr(namespace, self.dest, values)


def warn_of_repeat(name: str, value: Any) -> None:
    """Say that `name` was given with several values, of which only `value` counts."""
    shown = " ".join(map(str, value)) if isinstance(value, list | tuple) else value
    shown = hidden(without_secrets(str(shown)), name.partition(" ")[0])
    log.warning(f"{name} is given more than once. The last counts: {shown}")


def _with_hyphens(word: str) -> str:
    name, equals, value = word.partition("=")
    return name.replace("_", "-") + equals + value if word.startswith("--") else word


@contextmanager
def short_errors() -> Iterator[None]:
    """Turn a `TdrlError` or Ctrl-C into a message on stderr and an exit status."""
    hidden_words(sys.argv)  # so that no message repeats a secret in them
    try:
        yield
    except TdrlError as error:
        print(without_secrets(f"error: {error}"), file=sys.stderr)
        raise SystemExit(1) from None
    except Exception:  # an env's own error may quote its arguments
        if (text := traceback.format_exc()) == without_secrets(text):
            raise
        print(without_secrets(text), end="", file=sys.stderr)
        raise SystemExit(1) from None
    except KeyboardInterrupt:
        print("Stopped.", file=sys.stderr)
        raise SystemExit(130) from None
