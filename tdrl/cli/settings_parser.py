"""An argparse parser made from a dataclass: a flag for each field, with its docstring as help."""

import argparse
import ast
import inspect
import itertools
import textwrap
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from tdrl.cli.reporting import Parser, warn_of_repeat
from tdrl.cli.values import adds_up, placeholder, read_value
from tdrl.config.settings import flag
from tdrl.errors import TdrlError, suggest

# argparse takes -1e-3 or -inf for a flag. No word of a command line can hold this mark.
_NO_FLAG = "\0"


class SettingsParser(Parser):
    """Reads flags into typed values.

    Args:
        program: The words before the flags, for the usage line.
        about: The text above the flags in the help.
        hint_for: Given an unknown setting's name, it returns a sentence of advice, or "".
    """

    def __init__(self, program: str, about: str, hint_for: Callable[[str], str]) -> None:
        usage = f"{program} [flags]".replace("%", "%%")
        super().__init__(program, usage, about, allow_abbrev=False, formatter_class=_Help)
        self._hint_for = hint_for
        self._types: dict[str, Any] = {}
        self._flags: list[str] = []

    def add_setting(
        self, name: str, hint: Any, text: str = "", aliases: list[str] | None = None
    ) -> None:
        """Add the flag of one setting, whose type is `hint` and whose help is `text`."""
        flags = [flag(each) for each in (name, *(aliases or ()))]
        flags += [flag(f"no_{name}")] if hint is bool else []
        self._types[name] = hint
        self._flags += flags
        options: dict[str, Any] = {"metavar": placeholder(hint), "help": text.replace("%", "%%")}
        self.add_argument(*flags, action=_Words, dest=name, nargs="*", **options)

    def read(self, arguments: list[str]) -> dict[str, Any]:
        """Return the settings that `arguments` give, and no others. `--help` prints and exits."""
        options, rest = self.parse_known_args([w for word in arguments for w in _marked(word)])
        for word in rest:
            if not word.startswith("--"):
                stray = word.removeprefix(_NO_FLAG)
                raise TdrlError(f"{stray!r} belongs to no flag. --help lists the flags.")
            advice = self._hint_for(word[2:].replace("-", "_")) or suggest(word, self._flags)
            raise TdrlError(f"Unknown flag {word}.{advice} --help lists the flags.")
        return {name: self._value(name, each) for name, each in vars(options).items() if each}

    def _value(self, name: str, repeats: list[list[str]]) -> Any:
        hint = self._types[name]
        if adds_up(hint):
            return read_value(flag(name), hint, list(itertools.chain(*repeats)))
        *earlier, last = (read_value(flag(name), hint, words) for words in repeats)
        if any(value != last for value in earlier):
            warn_of_repeat(flag(name), last)
        return last


class _Words(argparse.Action):
    """Keeps the words after each use of a flag. A switch stands for true or false."""

    def __call__(self, parser: Any, namespace: Any, values: Any, used: str | None = None) -> None:
        words = [word.removeprefix(_NO_FLAG) for word in values]
        if (off := flag(f"no_{self.dest}")) in self.option_strings:
            words = ["false", *words] if used == off else words or ["true"]
        setattr(namespace, self.dest, [*(getattr(namespace, self.dest) or ()), words])


class _Help(argparse.HelpFormatter):
    def _format_action_invocation(self, action: argparse.Action) -> str:
        return f"{', '.join(action.option_strings)} {action.metavar or ''}".strip()


def _marked(word: str) -> list[str]:
    if word.startswith("--") and word != "--":
        name, equals, value = word.partition("=")
        return [name, _NO_FLAG + value] if equals else [name]
    return [word if word == "-h" else _NO_FLAG + word]


def field_help(kind: type) -> dict[str, str]:
    """Return the help of a dataclass's fields: the docstring below each."""
    texts: dict[str, str] = {}
    for base in reversed(kind.__mro__):
        with suppress(OSError, TypeError, SyntaxError):  # a class from a notebook has no source
            definition: Any = ast.parse(textwrap.dedent(inspect.getsource(base))).body[0]
            for line, below in itertools.pairwise(definition.body):
                match line, below:
                    case ast.AnnAssign(ast.Name(name)), ast.Expr(ast.Constant(str(text))):
                        texts[name] = text
    return texts
