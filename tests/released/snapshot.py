"""A compact record of a release's public names and flags, so that tests need no git history.

git worktree add /tmp/released 271892d
PYTHONPATH=/tmp/released python tests/released/snapshot.py tests/stored/v1/api.json
"""

import argparse
import json
import pkgutil
import sys
from dataclasses import asdict
from pathlib import Path
from unittest import mock

import griffe

import tdrl
from tdrl.algorithms import ALGORITHMS
from tdrl.cli import main

COMMANDS = ("check", "eval", "export", "plot", "report", "buffer", "worker")
_KINDS = {
    "/": griffe.ParameterKind.positional_only,
    "": griffe.ParameterKind.positional_or_keyword,
    "*": griffe.ParameterKind.var_positional,
    ":": griffe.ParameterKind.keyword_only,
    "**": griffe.ParameterKind.var_keyword,
}


def load_package() -> griffe.Module:
    """The tdrl that Python imports, as griffe reads it."""
    return griffe.load("tdrl", search_paths=[Path(tdrl.__file__).parents[1]])


def describe(node):
    """A module or a class is a dict, a function is its parameters, and an alias is `-> target`."""
    if node.is_alias:
        return f"-> {node.target_path}"
    if node.is_function:
        marks = {kind: mark for mark, kind in _KINDS.items()}
        words = (marks[p.kind] + p.name + "=" * (not p.required) for p in node.parameters)
        return f"({' '.join(words)})"
    if not node.is_module and not node.is_class:
        return ""
    members = {
        name: describe(member)
        for name, member in sorted(node.members.items())
        if not member.is_private
        and name not in ("__all__", "__main__")
        and (not member.is_alias or member.is_exported)
    }
    if node.is_module:
        return members
    bases = [base.canonical_path for base in node.bases]  # some are for type checkers only
    return {"(bases)": [base for base in bases if derives(node.path, base)], **members}


def derives(path, base):
    parent = pkgutil.resolve_name(base if "." in base else f"builtins.{base}")
    return parent in pkgutil.resolve_name(path).__mro__


def rebuild(name, record):
    """The inverse of `describe`."""
    if isinstance(record, dict):
        bases = record.get("(bases)")
        node = griffe.Module(name) if bases is None else griffe.Class(name, bases=bases)
        for key in record.keys() - {"(bases)"}:
            node.set_member(key, rebuild(key, record[key]))
    elif record.startswith("->"):
        node = griffe.Alias(name, record[3:])
    elif record:
        parameters = map(_parameter, record[1:-1].split())
        node = griffe.Function(name, parameters=griffe.Parameters(*parameters))
    else:
        node = griffe.Attribute(name)
    node.public = True
    return node


def _parameter(word):
    name = word.lstrip("/*:")
    kind, default = _KINDS[word.removesuffix(name)], "..." if name.endswith("=") else None
    return griffe.Parameter(name.rstrip("="), kind=kind, default=default)


def flags_of_commands():
    """For each command but `train`, its flags and whether each takes a value."""

    class Caught(Exception):
        pass

    def catch(parser, *_, **__):
        raise Caught(parser)

    def walk(command, parser):
        yield command, {f: a.nargs != 0 for a in parser._actions for f in a.option_strings}
        for action in parser._actions:
            if isinstance(action, argparse._SubParsersAction):
                for name, child in action.choices.items():
                    yield from walk(f"{command} {name}", child)

    found = {}
    with mock.patch.object(argparse.ArgumentParser, "parse_known_args", catch):
        for command in COMMANDS:
            try:
                main([command])
            except Caught as caught:
                found |= walk(command, *caught.args)
    return found


if __name__ == "__main__":
    snapshot = {
        "names": describe(load_package()),
        "commands": flags_of_commands(),
        "settings": {name: asdict(kind()) for name, kind in ALGORITHMS.items()},
    }
    Path(sys.argv[1]).write_text(json.dumps(snapshot, indent=0) + "\n")
