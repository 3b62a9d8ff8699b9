"""Which names the code of a function can read, judging by the code that it was seen to run."""

import dis
import functools
import sys
import sysconfig
from pathlib import Path
from types import CodeType
from typing import Any

from tdrl.internals.compiler import MODULE_CONTENTS, MODULE_HOOKS

_LIBRARIES = {"torch", "functorch", "tensordict", "torchrl", "numpy"}
_GLOBAL_ACCESS = {"LOAD_GLOBAL", "STORE_GLOBAL", "DELETE_GLOBAL", "LOAD_NAME"}
# Code that mentions one of these can get at an attribute without naming it.
_REFLECTION = {"getattr", "setattr", "hasattr", "vars", "__dict__", "attrgetter", "asdict"}
_REFLECTION |= {"astuple", "deepcopy", "__getattribute__"}


def is_library(namespace: dict[str, Any]) -> bool:
    """Return whether these are the globals of a module of Python, NumPy, torch or TorchRL."""
    return _is_library(str(namespace.get("__name__")), namespace.get("__file__"))


def is_library_class(kind: type) -> bool:
    """Return whether a class is defined by Python, NumPy, torch or TorchRL."""
    module = sys.modules.get(kind.__module__)
    return module is not None and is_library(vars(module))


@functools.cache
def _is_library(name: str, file: str | None) -> bool:
    package = name.partition(".")[0]
    if package not in sys.stdlib_module_names:
        return package in _LIBRARIES
    # A user's module may have the name of one of Python's.
    homes = sysconfig.get_paths()["stdlib"], sys.base_prefix, sys.base_exec_prefix
    return file is None or any(Path(file).is_relative_to(home) for home in homes)


class Reads:
    """What a function has been seen to mention. It only ever grows.

    Attributes:
        names: The attribute names and the strings in all the code that it ran.
        own_names: Those in the user's own code, which is all that is not a library's.
        variables: The global variables that the user's code names, with the dict that has each.
        reflects: Whether the user's code can get at attributes without naming them.
    """

    def __init__(self) -> None:
        self.names = {*MODULE_CONTENTS, *MODULE_HOOKS, "training", "forward"}
        self.own_names: set[str] = set()
        self.variables: dict[tuple[int, str], dict[str, Any]] = {}
        self.reflects = False
        self._added: dict[tuple[CodeType, int], object] = {}

    def add(self, code: CodeType, namespace: dict[str, Any]) -> None:
        """Take in a piece of code that runs with the globals `namespace`."""
        if (code, id(namespace)) in self._added:
            return
        self._added[code, id(namespace)] = namespace  # or another could take its id
        names = {*code.co_names, *(value for value in code.co_consts if isinstance(value, str))}
        self.names |= names
        if is_library(namespace):
            return
        self.own_names |= names
        # Like TorchRL's, our own code looks up by name only networks and a dataclass of keys.
        if not str(namespace.get("__name__")).startswith("tdrl."):
            self.reflects |= not _REFLECTION.isdisjoint(code.co_names)
        for step in dis.get_instructions(code):
            if step.opname in _GLOBAL_ACCESS:
                self.variables[id(namespace), step.argval] = namespace
            elif step.opname == "IMPORT_NAME":
                self.variables[id(sys.modules), step.argval] = sys.modules
