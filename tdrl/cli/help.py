"""`--help` for a dataclass: each flag, the docstring below its field, and its default."""

import ast
import inspect
import itertools
import shutil
import textwrap
from contextlib import suppress
from typing import Any

from tdrl.cli.flags import OF_THE_COMMAND, Flags, flag_types, spellings
from tdrl.cli.values import placeholder
from tdrl.config.presets import defaults_of, preset_values
from tdrl.config.rules import rules_of
from tdrl.config.run_config import RunConfig
from tdrl.config.settings import AUTO, flag, spelling

_INDENT = " " * 24


def help_text(
    kind: Any, program: str, defaults: dict[str, Any], of_command: Flags = OF_THE_COMMAND
) -> str:
    """Return the help of `program`. A script's `defaults`, or a preset, replace the class's."""
    types, width = flag_types(kind, of_command), max(shutil.get_terminal_size().columns - 2, 60)
    wrapper = textwrap.TextWrapper(width - len(_INDENT), break_on_hyphens=False)
    texts = {name: text for name, (_, text) in of_command.items() if name in types}
    texts = _with_defaults(kind, texts | _docstrings(kind), defaults)
    lines = [f"usage: {program} [flags]", ""]
    about = inspect.cleandoc(kind.__doc__ or "")
    if about and not about.startswith(f"{kind.__name__}("):  # as dataclass makes one up
        lines += [about, ""]
    names = spellings(types)
    for name, hint in types.items():
        flags = ", ".join(flag(typed) for typed, meant in names.items() if meant == name)
        head = f"  {flags} {placeholder(hint)}".rstrip()
        text = wrapper.wrap(" ".join(texts.get(name, "").split()))
        if text and len(head) + 2 <= len(_INDENT):
            head = head.ljust(len(_INDENT)) + text.pop(0)
        lines += [head, *(_INDENT + line for line in text)]
    return "\n".join(lines)


def _with_defaults(kind: Any, texts: dict[str, str], given: dict[str, Any]) -> dict[str, str]:
    """End each text with the value that a run would use, or with auto if a rule may decide it."""
    values, ruled = defaults_of(kind, given.get("preset")) | given, set[str]()
    if issubclass(kind, RunConfig):
        ruled = rules_of(kind).keys() - preset_values(kind, values["preset"]).keys() - given.keys()
        if not kind.offline:
            values["env"] = values["env"] or kind.default_env
    for name, value in values.items():
        text, shown = texts.get(name, ""), "" if value in (None, (), {}) else spelling(value)
        if name in ruled:
            text += f" Where no rule applies: {shown}." if shown and value is not AUTO else ""
            shown = "auto"
        texts[name] = f"{text} (default: {shown})" if shown else text
    return texts


def _docstrings(kind: type) -> dict[str, str]:
    texts: dict[str, str] = {}
    for base in reversed(kind.__mro__):
        with suppress(OSError, TypeError, SyntaxError):  # a class from a notebook has no source
            definition: Any = ast.parse(textwrap.dedent(inspect.getsource(base))).body[0]
            for line, below in itertools.pairwise(definition.body):
                match line, below:
                    case ast.AnnAssign(ast.Name(name)), ast.Expr(ast.Constant(str(text))):
                        texts[name] = text
    return texts
