"""Finding everything in Python that a function could read, and describing it as a key."""

import ctypes
import gc
import logging
import sys
import threading
import weakref
from array import array
from collections import OrderedDict, defaultdict, deque
from collections.abc import Hashable
from contextvars import ContextVar
from enum import Enum
from functools import cache, partial
from importlib.machinery import EXTENSION_SUFFIXES
from types import (
    CellType,
    EllipsisType,
    FunctionType,
    MappingProxyType,
    MemberDescriptorType,
    ModuleType,
    NoneType,
)
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from tdrl.internals import compiler as internals
from tdrl.tracing.reading import Reads, is_library, is_library_class
from tdrl.tracing.watchlist import MISSING, Watchlist

MOST_VALUES = 200_000
_ATOMS = (NoneType, EllipsisType, int, str, bytes, range, Enum, torch.dtype, torch.device)
_NUMBERS = (float, complex, slice)  # their text tells -0 from 0, and NaN equals NaN
_ARRAYS = (np.ndarray, bytearray, memoryview, array, ctypes.Array, ctypes.c_double.__mro__[1])
_GENERATORS = (np.random.Generator, np.random.RandomState, np.random.BitGenerator)
_DICT_VIEWS: tuple[type, ...] = (type({}.keys()), type({}.values()), type({}.items()))
# What these hold shows only to the garbage collector: an lru_cache, and views of a dict.
_CLOSED = (type(cache(len)), MappingProxyType, *_DICT_VIEWS)
# What torch keeps in each module, but which cannot change its results without a hook.
_IDLE = internals.MODULE_BOOKKEEPING - {*internals.MODULE_CONTENTS, *internals.MODULE_HOOKS}
# The parts of objects that are not in their `__dict__`.
_PARTS: dict[type, tuple[str, ...]] = {
    FunctionType: ("__code__", "__closure__", "__defaults__", "__kwdefaults__"),
    CellType: ("cell_contents",),
    partial: ("func", "args", "keywords"),
    property: ("fget",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
}


class _Plain:
    pass


class Snapshot(Watchlist):
    """The state that can be reached from `roots` and from global variables, by names in `reads`.

    Attributes:
        tokens: A description of each value, after its path. Of a tensor it gives the layout and
            not the content or the address, so equal tokens mean that one trace serves both.
        generators: NumPy's generators, with their states.
        obstacle: Why no trace can stand for a function that reads this state, if that is so.
    """

    def __init__(self, roots: dict[str, Any], reads: Reads) -> None:
        super().__init__()
        self.tokens: list[tuple[str, Hashable]] = []
        self.generators: list[tuple[Any, Any]] = []
        self.obstacle: str | None = None
        self._reads, self._queue = reads, deque[tuple[str, Any]]()
        self._reached: dict[int, tuple[int, Any]] = {}
        self._known_variables: set[tuple[int, str]] = set()
        self._unread: dict[str, list[tuple[str, Any]]] = defaultdict(list)
        self._dict("", roots)
        self.extend()

    def reaches(self, value: object) -> bool:
        """Return whether `value` is part of this state."""
        return id(value) in self._reached

    def difference(self, other: "Snapshot") -> str | None:
        """Return the path of a value that is described differently in `other`, if there is one."""
        for ours, theirs in zip(self.tokens, other.tokens, strict=False):
            if ours != theirs:  # where the paths differ too, one of them is new
                return theirs[0] if ours[0] in dict(other.tokens) else ours[0]
        longer = max(self.tokens, other.tokens, key=len)
        return None if len(self.tokens) == len(other.tokens) else longer[-1][0]

    def moved(self, other: "Snapshot") -> str | None:
        """Return the path of a tensor whose memory is no part of `other`, if there is one."""
        new = (t for t in self._tensors if t.untyped_storage() not in other.storages)
        return next((self.tokens[self._reached[id(tensor)][0]][0] for tensor in new), None)

    def extend(self) -> None:
        """Take in what can be reached by the names that `reads` has gained."""
        for (owner, name), namespace in list(self._reads.variables.items()):
            if (owner, name) not in self._known_variables:
                self._known_variables.add((owner, name))
                self._queue.append((name, self.add_variable(namespace, name)))
        unread = self._unread.keys()
        for name in sorted(unread if self._reads.reflects else unread & self._reads.names):
            for path, value in self._unread.pop(name):
                self._attribute(path, name, value)
        while self._queue and len(self.tokens) < MOST_VALUES:
            path, value = self._queue.popleft()
            self.tokens.append((path, self._describe(path, value)))
        if self._queue:
            self.obstacle = f"it can read more than {MOST_VALUES:,} Python values"

    def _describe(self, path: str, value: Any) -> Any:
        """Return the token of `value`, watch it, and queue its parts."""
        kind: Any = type(value)
        if issubclass(kind, np.generic):
            return kind, value.tobytes()
        if issubclass(kind, _ATOMS):
            return kind, value
        if issubclass(kind, _NUMBERS):
            return kind, repr(value)
        if id(value) in self._reached:
            return self._reached[id(value)][0]
        self._reached[id(value)] = len(self.tokens), value
        if issubclass(kind, Tensor):
            return kind, self._tensor(path, value)
        if issubclass(kind, _ARRAYS):
            return kind, self.add_array(value)
        if name := internals.entries_attribute(value):  # the rest of a tensordict is bookkeeping
            self._queue.append((path, self.add_variable(vars(value), name)))
            return kind, value.batch_size
        if issubclass(kind, _GENERATORS):
            self.generators.append((value, generator_state(value)))
            return id(value)
        if _is_opaque(value):
            return id(value)
        if hasattr(kind, "__next__"):
            self.obstacle = f"{path} is an iterator"
        if kind in weakref.ProxyTypes:
            self.obstacle = f"{path} is a weak proxy"
            return id(value)
        if any(map(_is_extension_class, kind.__mro__)):
            self.obstacle = f"{path} is an object of a C extension"
        token = self._content(path, value)
        if not (kind is OrderedDict and path.endswith(internals.MODULE_HOOKS)):  # these are many
            self._object(path, value)
        return kind, token

    def _content(self, path: str, value: Any) -> Hashable:
        """Queue what a container or a callable holds beside its attributes."""
        kind = type(value)
        if issubclass(kind, dict):
            return self._dict(path, value)
        if issubclass(kind, list | tuple | deque | set | frozenset):
            if not issubclass(kind, tuple | frozenset):
                self.add_container(value)
            self._queue += ((f"{path}[{index}]", item) for index, item in enumerate(value))
            return len(value)
        if kind is FunctionType:  # first, so that a variable of its closure goes by its own name
            self._queue += zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
        if kind in _PARTS:
            self._queue += ((path, self.add_part(value, name)) for name in _PARTS[kind])
        elif issubclass(kind, weakref.ref | ContextVar):
            get = partial(value.get, MISSING) if kind is ContextVar else value
            self._queue.append((path, self.add_result(get)))
        elif kind in _CLOSED:
            self._queue += ((path, part) for part in self.add_results(partial(_referents, value)))
        elif issubclass(kind, threading.local):
            self._queue.append((path, self.add_result(partial(vars, value))))
        elif callable(value) and hasattr(kind, "__self__"):  # a method
            function = getattr(value, "__func__", value.__name__)
            self._queue += (path, value.__self__), (path, function)
        elif kind.__basicsize__ != _Plain.__basicsize__ or not kind.__dictoffset__:
            return id(value)  # there may be more to it than its attributes
        return None

    def _tensor(self, path: str, tensor: Tensor) -> Hashable:
        if nn.parameter.is_lazy(tensor) or tensor.layout != torch.strided or tensor.is_nested:
            self.obstacle = f"{path} is lazy, sparse or nested"
            return id(tensor), self.add_result(partial(type, tensor))
        if is_hooked := any(getattr(tensor, name) for name in internals.TENSOR_HOOKS):
            self.obstacle = f"{path} has a hook"
        if vars(tensor):
            self._object(path, tensor)
        gets_gradients = id(tensor) if tensor.requires_grad and tensor.is_leaf else None
        return self.add_tensor(tensor), gets_gradients, is_hooked

    def _dict(self, path: str, entries: dict[Any, Any]) -> Hashable:
        self.add_container(entries)
        for key, value in entries.items():
            if isinstance(key, str | int):
                self._queue.append((f"{path}.{key}".lstrip("."), value))
            else:
                self._queue += (path, key), (path, value)
        return len(entries)

    def _object(self, path: str, value: Any) -> None:
        """Queue an object's attributes, and the classes of the user's that give it more."""
        is_class = isinstance(value, type)
        for base in value.__mro__[1:] if is_class else type(value).__mro__:
            if not is_library_class(base):
                self._queue.append((base.__name__, base))
            for name, slot in vars(base).items() if "__slots__" in vars(base) else ():
                if isinstance(slot, MemberDescriptorType) and not is_class:
                    self._queue.append((f"{path}.{name}", self.add_part(value, name)))
        if not (is_class or type(value).__dictoffset__):
            return
        if type(value).__name__ == internals.KEYS_CLASS:
            self._reads.names.update(vars(value))
        attributes = self.add_attributes(value, self._can_read)
        for name in sorted(attributes):
            self._attribute(path, name, attributes[name])
        if isinstance(value, nn.Module):
            hooks = (attributes.get(name, {}).values() for name in internals.MODULE_HOOKS)
            if any(hook is not internals.HARMLESS_HOOK for some in hooks for hook in some):
                self.obstacle = f"{path} has a hook"
            if isinstance(value, torch.jit.ScriptModule):
                self.obstacle = f"{path} is TorchScript"

    def _attribute(self, path: str, name: str, value: Any) -> None:
        if not self._can_read(name, value):
            self._unread[name].append((path, value))
        else:
            is_content = name in internals.MODULE_CONTENTS
            self._queue.append((path if is_content else f"{path}.{name}", value))

    def _can_read(self, name: str, value: Any) -> bool:
        kind = type(value)
        if name in _IDLE and name not in self._reads.own_names:
            return False
        if name in self._reads.names or issubclass(kind, nn.Module | TensorDictBase):
            return True  # TorchRL makes up the names of networks and their parameters
        is_code = issubclass(kind, type | ModuleType | FunctionType | property)
        is_internal = name.startswith("__") or name in internals.MODULE_BOOKKEEPING
        return self._reads.reflects and not (is_code or is_internal or value is MISSING)


def generator_state(generator: Any, state: Any = None) -> Any:
    """Return the state of any of NumPy's generators, after setting it if one is given."""
    if hasattr(generator, "get_state"):
        if state is not None:
            generator.set_state(state)
        return generator.get_state(legacy=False)
    bits = getattr(generator, "bit_generator", generator)
    if state is not None:
        bits.state = state
    return bits.state


def _referents(value: Any) -> list[Any]:
    """A dict among them counts by its items: undoing a change to a cache's would corrupt it."""
    parts = []
    for part in gc.get_referents(value):
        parts += [*part, *part.values()] if type(part) is dict else [part]
    return parts


def _is_extension_class(kind: type) -> bool:
    file = getattr(sys.modules.get(kind.__module__), "__file__", None) or ""
    return file.endswith(tuple(EXTENSION_SUFFIXES)) and not is_library_class(kind)


def _is_opaque(value: Any) -> bool:
    """Whether only its identity counts."""
    if isinstance(value, type):
        return is_library_class(value)
    if isinstance(value, ModuleType):
        return is_library(vars(value))
    if type(value) is FunctionType and not ("<locals>" in value.__qualname__ or vars(value)):
        home = value.__globals__  # libraries and we do not rewrite our functions in place
        return is_library(home) or str(home.get("__name__")).startswith("tdrl.")
    return isinstance(value, logging.Logger) or type(value).__module__.startswith("tdrl.tracing")
