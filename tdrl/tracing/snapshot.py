"""Everything in Python that a function could read: as a key, as a quick check, and to undo."""

import ctypes
import logging
import weakref
from array import array
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable
from contextlib import suppress
from contextvars import ContextVar
from enum import Enum
from functools import partial
from itertools import chain
from operator import attrgetter, call, is_, itemgetter
from types import CellType, FunctionType, MemberDescriptorType, ModuleType
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from tdrl.internals.compiler import (
    HARMLESS_HOOK,
    MODULE_CONTENTS,
    MODULE_HOOKS,
    TENSOR_HOOKS,
    tensordict_entries,
)
from tdrl.tracing.reading import Reads, is_library, is_library_class

MOST_VALUES = 200_000
_MISSING: Any = Enum("_Missing", "MISSING").MISSING  # type: ignore[attr-defined]
_ATOMS = (type(None), bool, int, str, bytes, range, torch.dtype, torch.device, torch.Size, Enum)
_NUMBERS = (float, complex, np.generic, slice)  # their text tells -0 from 0, and NaN equals NaN
_ARRAYS = (np.ndarray, bytearray, array, ctypes.Array, ctypes.c_double.__mro__[1])
# The parts of callables that are not in their `__dict__`.
_PARTS: dict[type, tuple[str, ...]] = {
    FunctionType: ("__code__", "__closure__", "__defaults__", "__kwdefaults__"),
    partial: ("func", "args", "keywords"),
    property: ("fget",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
}
_layout = attrgetter("shape", "dtype", "requires_grad", "__class__", *TENSOR_HOOKS)
_identity = attrgetter("__class__", "__dict__")


class Snapshot:
    """The state that can be reached from `roots` and from global variables, by names in `reads`.

    Attributes:
        tokens: A description of each value, after its path. Of a tensor it gives the layout and
            not the content or the address, so equal tokens mean that one trace serves both.
        storages: The memory of the tensors, in an order that the tokens determine.
        generators: NumPy's generators, with their states.
        obstacle: Why no trace can stand for a function that reads this state, if that is so.
    """

    def __init__(self, roots: dict[str, Any], reads: Reads) -> None:
        self.tokens: list[tuple[str, Hashable]] = []
        self.generators: list[tuple[Any, Any]] = []
        self.obstacle: str | None = None
        self._reads, self._queue = reads, deque[tuple[str, Any]]()
        self._reached: dict[int, tuple[int, Any]] = {}
        self._variables: set[tuple[int, str]] = set()
        self._unread: dict[str, list[tuple[str, Any, Any]]] = defaultdict(list)
        self._undo: list[Callable[[], None]] = []
        # The quick check makes a few passes over these lists, each without a loop in Python.
        self._empty: list[Any] = []
        self._sized: list[Any] = []
        self._sizes: list[int] = []
        self._probes: list[Callable[[], Iterable[Any]]] = []
        self._values: list[Any] = []
        self._arrays: list[tuple[Any, bytes]] = []
        self._tensors: list[Tensor] = []
        self._layouts: list[Any] = []
        self._strides: list[Any] = []
        self._addresses: list[int] = []
        self._numbers: dict[torch.UntypedStorage, int] = {}
        self._places: list[tuple[int, int]] = []
        self._dict("", roots)
        self.extend()

    @property
    def storages(self) -> list[torch.UntypedStorage]:
        """The memory of the tensors, in an order that the tokens determine."""
        return list(self._numbers)

    def reaches(self, value: object) -> bool:
        """Return whether `value` is part of this state."""
        return id(value) in self._reached

    def holds(self) -> bool:
        """Return whether all is as it was, but for the content and the addresses of tensors."""
        try:
            return (
                not any(self._empty)
                and list(map(len, self._sized)) == self._sizes
                and all(map(is_, chain.from_iterable(map(call, self._probes)), self._values))
                and list(map(_layout, self._tensors)) == self._layouts
                and list(map(Tensor.stride, self._tensors)) == self._strides
                and all(_content(values) == content for values, content in self._arrays)
            )
        except KeyError:  # an attribute has gone
            return False

    def has_moved(self) -> bool:
        """Return whether any tensor has other memory."""
        return list(map(Tensor.data_ptr, self._tensors)) != self._addresses

    def follow(self) -> bool:
        """Bring `storages` up to date, unless tensors share their memory in another way now."""
        numbers: dict[torch.UntypedStorage, int] = {}
        if [_place(tensor, numbers) for tensor in self._tensors] != self._places:
            return False
        self._numbers, self._addresses = numbers, list(map(Tensor.data_ptr, self._tensors))
        return True

    def difference(self, other: "Snapshot") -> str | None:
        """Return the path of a value that is described differently in `other`, if there is one."""
        for (path, token), (other_path, other_token) in zip(self.tokens, other.tokens):  # noqa: B905
            if (path, token) != (other_path, other_token):
                return path if path == other_path or path not in dict(other.tokens) else other_path
        longer = max(self.tokens, other.tokens, key=len)
        return None if len(self.tokens) == len(other.tokens) else longer[-1][0]

    def moved(self, other: "Snapshot") -> str | None:
        """Return the path of a tensor whose memory is no part of `other`, if there is one."""
        new = (t for t in self._tensors if t.untyped_storage() not in other._numbers)
        return next((self.tokens[self._reached[id(tensor)][0]][0] for tensor in new), None)

    def restore(self) -> None:
        """Make all as it was, but for the content of tensors."""
        for undo in self._undo:
            undo()
        storages = self.storages
        for tensor, layout, strides, (number, offset) in zip(
            self._tensors, self._layouts, self._strides, self._places, strict=True
        ):
            shape, dtype, requires_grad, *_ = layout
            if tensor.untyped_storage() is not storages[number] or tensor.shape != shape:
                empty = torch.empty(0, dtype=dtype, device=storages[number].device)
                tensor.data = empty.set_(storages[number], offset, shape, strides)
            if tensor.requires_grad != requires_grad and tensor.is_leaf:
                tensor.requires_grad_(requires_grad)

    def extend(self) -> None:
        """Take in what can be reached by the names that `reads` has gained."""
        reads = self._reads
        for (owner, name), namespace in list(reads.variables.items()):
            if (owner, name) not in self._variables:
                self._variables.add((owner, name))
                getter = partial(namespace.get, name, _MISSING)
                self._slot(name, getter, partial(_put, namespace, name))
        for name in list(self._unread if reads.reflects else self._unread.keys() & reads.names):
            for entry in self._unread.pop(name):
                self._attributes(entry[0], entry[1], {name: entry[2]})
        while self._queue and len(self.tokens) < MOST_VALUES:
            path, value = self._queue.popleft()
            self.tokens.append((path, self._describe(path, value)))
        if self._queue:
            self.obstacle = f"it can read more than {MOST_VALUES:,} Python values"

    def _describe(self, path: str, value: Any) -> Hashable:
        """Return the token of `value`, arrange for it to be checked, and queue its parts."""
        kind = type(value)
        if issubclass(kind, _ATOMS):
            return kind, value
        if issubclass(kind, _NUMBERS):
            return kind, value.tobytes() if isinstance(value, np.generic) else repr(value)
        if id(value) in self._reached:
            return self._reached[id(value)][0]
        self._reached[id(value)] = len(self.tokens), value
        if issubclass(kind, Tensor):
            return self._tensor(path, value)
        if (entries := tensordict_entries(value)) is not None:  # the rest of it is caches
            self._slot(path, partial(tensordict_entries, value), None)
            return kind, len(entries.keys())
        if issubclass(kind, _ARRAYS):
            return self._array(value)
        if isinstance(value, np.random.Generator | np.random.RandomState | np.random.BitGenerator):
            self.generators.append((value, generator_state(value)))
            return id(value)
        if _is_opaque(value):
            return id(value)
        token: Hashable = None
        if issubclass(kind, dict):
            token = self._dict(path, value)
        elif issubclass(kind, list | tuple | deque | set | frozenset):
            token = self._collection(path, value)
        elif kind is CellType:
            self._slot(path, partial(_get, value, "cell_contents"), partial(_set, value, "cell_contents"))  # fmt: skip
        elif issubclass(kind, weakref.ref):
            self._slot(path, value, None)
        elif kind is ContextVar:
            self._slot(path, partial(value.get, _MISSING), None)
        elif kind in _PARTS:
            for name in _PARTS[kind]:
                self._slot(path, partial(getattr, value, name), None)
        elif callable(value) and not isinstance(value, type) and hasattr(kind, "__self__"):
            self._queue += (
                (path, value.__self__),
                (path, getattr(value, "__func__", value.__name__)),
            )
        elif issubclass(kind, type | ModuleType) or not kind.__flags__ & _MADE_IN_PYTHON:
            token = id(value)
        if hasattr(kind, "__next__"):
            self.obstacle = f"{path} is an iterator"
        self._object(path, value)
        return kind, token

    def _tensor(self, path: str, tensor: Tensor) -> Hashable:
        hooks = [getattr(tensor, name) for name in TENSOR_HOOKS]
        if nn.parameter.is_lazy(tensor) or tensor.layout != torch.strided or tensor.is_nested:
            self.obstacle = f"{path} is lazy, sparse or nested"
            self._slot(path, partial(type, tensor), None)
            return id(tensor)
        if any(hooks):
            self.obstacle = f"{path} has a hook"
        self._sized += [each for each in hooks if each is not None]
        self._sizes += [len(each) for each in hooks if each is not None]
        self._tensors.append(tensor)
        self._layouts.append(layout := _layout(tensor))
        self._strides.append(tensor.stride())
        self._addresses.append(tensor.data_ptr())
        self._places.append(_place(tensor, self._numbers))
        if vars(tensor):
            self._attributes(path, vars(tensor), dict(vars(tensor)))
        learns = id(tensor) if tensor.requires_grad and tensor.is_leaf else None
        return *layout[:4], tensor.stride(), tensor.device, self._places[-1], learns, any(hooks)

    def _array(self, values: Any) -> Hashable:
        self._arrays.append((values, content := _content(values)))
        saved = np.array(values, copy=True)

        def undo() -> None:
            if _content(values) != content:
                np.asarray(values)[...] = saved

        self._undo.append(undo)
        return type(values), saved.shape, saved.dtype, content

    def _dict(self, path: str, entries: dict[Any, Any]) -> Hashable:
        saved = dict(entries)
        self._container(entries, saved, entries.update, entries.keys, entries.values)
        for key, value in saved.items():
            is_name = isinstance(key, str | int)
            self._queue += [] if is_name else [(path, key)]
            self._queue.append((f"{path}.{key}".lstrip(".") if is_name else path, value))
        return len(saved)

    def _collection(self, path: str, items: Any) -> Hashable:
        saved = list(items)
        if not isinstance(items, tuple | frozenset):
            refill = items.update if isinstance(items, set) else items.extend
            self._container(items, saved, refill, partial(iter, items))
        self._queue += ((f"{path}[{index}]", item) for index, item in enumerate(saved))
        return len(saved)

    def _container(self, container: Any, saved: Any, refill: Any, *probes: Any) -> None:
        values = [value for probe in probes for value in probe()]

        def undo() -> None:
            now = [value for probe in probes for value in probe()]
            if len(now) != len(values) or not all(map(is_, now, values)):
                container.clear()
                refill(saved)

        self._undo.append(undo)
        if not saved:
            self._empty.append(container)
            return
        self._sized.append(container)
        self._sizes.append(len(container))
        self._probes += probes
        self._values += values

    def _slot(self, path: str, get: Callable[[], Any], put: Callable[[Any], None] | None) -> None:
        value = get()
        self._probes.append(lambda: (get(),))
        self._values.append(value)
        self._queue.append((path, value))
        if put is not None:
            self._undo.append(lambda: None if get() is value else put(value))

    def _object(self, path: str, value: Any) -> None:
        """Its attributes, and the classes of the user's that give it more."""
        is_class = isinstance(value, type)
        for base in value.__mro__[1:] if is_class else type(value).__mro__:
            if is_library_class(base):
                continue
            self._queue.append((base.__name__, base))
            for name, slot in vars(base).items() if "__slots__" in vars(base) else ():
                if isinstance(slot, MemberDescriptorType) and not is_class:
                    self._slot(f"{path}.{name}", partial(_get, value, name), partial(_set, value, name))  # fmt: skip
        try:
            namespace = vars(value)
        except TypeError:
            return
        if not is_class:
            self._probes.append(partial(_identity, value))
            self._values += _identity(value)
        saved = dict(namespace)
        self._sized.append(namespace)
        self._sizes.append(len(saved))
        self._undo.append(partial(self._restore_attributes, value, saved))
        self._attributes(path, namespace, saved)
        if isinstance(value, nn.Module):
            hooks = (hook for name in MODULE_HOOKS for hook in saved.get(name, {}).values())
            if any(hook is not HARMLESS_HOOK for hook in hooks):
                self.obstacle = f"{path} has a hook"
            if isinstance(value, torch.jit.ScriptModule):
                self.obstacle = f"{path} is TorchScript"

    def _attributes(self, path: str, namespace: Any, entries: dict[str, Any]) -> None:
        names = []
        for name in sorted(entries):
            if self._can_read(name, value := entries[name]):
                names.append(name)
                self._queue.append((path if name in MODULE_CONTENTS else f"{path}.{name}", value))
            else:
                self._unread[name].append((path, namespace, value))
        if names:
            names.append(names[0])  # so that the getter gives a tuple
            self._probes.append(partial(itemgetter(*names), namespace))
            self._values += map(entries.get, names)

    def _can_read(self, name: str, value: Any) -> bool:
        if name in self._reads.names or isinstance(value, nn.Module | TensorDictBase):
            return True  # TorchRL makes up the names of networks and their parameters
        is_code = isinstance(value, type | ModuleType | FunctionType) or name.startswith("__")
        return self._reads.reflects and not is_code

    def _restore_attributes(self, owner: Any, saved: dict[str, Any]) -> None:
        now = vars(owner)
        put = partial(_set, owner) if isinstance(owner, type) else partial(_put, now)
        for name in saved.keys() | now.keys():
            value = saved.get(name, _MISSING)
            if now.get(name, _MISSING) is not value and self._can_read(name, value):
                put(name, value)


_MADE_IN_PYTHON = 1 << 9  # Py_TPFLAGS_HEAPTYPE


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


def _is_opaque(value: Any) -> bool:
    """Whether only its identity counts."""
    if isinstance(value, type):
        return is_library_class(value)
    if isinstance(value, ModuleType):
        return is_library(vars(value))
    return isinstance(value, logging.Logger) or type(value).__module__.startswith("tdrl.tracing")


def _place(tensor: Tensor, numbers: dict[torch.UntypedStorage, int]) -> tuple[int, int]:
    return numbers.setdefault(tensor.untyped_storage(), len(numbers)), int(tensor.storage_offset())


def _content(values: Any) -> bytes:
    return values.tobytes() if isinstance(values, np.ndarray) else bytes(values)


def _get(owner: Any, name: str) -> Any:
    with suppress(AttributeError, ValueError):
        return getattr(owner, name)
    return _MISSING


def _set(owner: Any, name: str, value: Any) -> None:
    if value is _MISSING:
        delattr(owner, name)
    else:
        setattr(owner, name, value)


def _put(namespace: dict[str, Any], name: str, value: Any) -> None:
    if value is _MISSING:
        del namespace[name]
    else:
        namespace[name] = value
