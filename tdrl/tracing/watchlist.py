"""Telling quickly whether anything in a set of Python objects has changed, and undoing that."""

import ctypes
import gc
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from itertools import chain, repeat
from operator import attrgetter, is_
from typing import Any

import numpy as np
import torch
from torch import Tensor, UntypedStorage

from tdrl.internals.compiler import TENSOR_HOOKS, layout_guard

MISSING: Any = ...
"""Stands for a variable or an attribute that is not there."""
_hooks = attrgetter(*TENSOR_HOOKS)


class Identities:
    """Objects, to be compared with others as by `is`, but all at once."""

    def __init__(self, items: Iterable[Any] = ()) -> None:
        self._items = tuple(items)  # or new objects could take their addresses
        self._addresses = _addresses(self._items)

    def are(self, items: Iterable[Any]) -> bool:
        """Return whether `items` are the same objects, in the same order."""
        return _addresses(tuple(items)) == self._addresses


class Watchlist:
    """Objects, with what they held when they were added.

    A check is a few passes without a loop in Python. The widest asks the garbage collector what
    the objects refer to. An object for which that has once changed is looked at by itself.

    Attributes:
        storages: The memory of the tensors, numbered in the order in which it came up.
    """

    def __init__(self) -> None:
        self.storages: dict[UntypedStorage, int] = {}
        self._holders: list[Any] = []
        self._referents: list[Any] = []
        # The shortcuts of a check, which the first one after an addition makes.
        self._identities: Identities | None = None
        self._guard: Callable[[], bool] | None = None
        # Holders, their referents, and whether they are unchanged in what counts.
        self._held: list[tuple[list[Any], list[Any], Callable[[], bool]]] = []
        self._undo: list[Callable[[], None]] = []
        self._empty: list[Any] = []
        self._filled: list[Any] = []
        self._sizes: list[int] = []
        self._keyed: list[dict[Any, Any]] = []
        self._keys: list[Any] = []
        self._variables: tuple[list[Any], list[str], list[Any]] = [], [], []
        self._polled: list[Callable[[], bool]] = []
        self._tensors: list[Tensor] = []
        self._layouts: list[Any] = []
        self._trained: list[Tensor] = []
        self._hooks: list[Any] = []
        self._addresses: list[int] = []
        self._places: list[tuple[int, int]] = []

    def holds(self) -> bool:
        """Return whether all is as it was, but for the content and the addresses of tensors."""
        namespaces, names, values = self._variables
        if not (
            not any(self._empty)
            and list(map(len, self._filled)) == self._sizes
            and all(map(is_, chain.from_iterable(self._keyed), self._keys))
            and all(map(is_, map(dict.get, namespaces, names, repeat(MISSING)), values))
            and list(map(_hooks, self._trained)) == self._hooks
            and self._has_same_layouts()
            and all(test() for test in self._polled)
        ):
            return False
        self._identities = self._identities or Identities(self._referents)
        if self._identities.are(gc.get_referents(*self._holders)):
            return True
        # What has changed may be nothing that is read, such as a counter, and will change again.
        held, self._held, self._holders, self._referents = self._held, [], [], []
        self._identities = None
        for holders, referents, test in held:
            if _same(gc.get_referents(*holders), referents):
                self._hold(holders, test)
            else:
                self._polled.append(test)
        return all(test() for test in self._polled)

    def has_moved(self) -> bool:
        """Return whether any tensor has other memory."""
        return list(map(Tensor.data_ptr, self._tensors)) != self._addresses

    def follow(self) -> bool:
        """Bring `storages` up to date, unless tensors share their memory in another way now."""
        storages: dict[UntypedStorage, int] = {}
        if [_place(tensor, storages) for tensor in self._tensors] != self._places:
            return False
        self.storages, self._addresses = storages, list(map(Tensor.data_ptr, self._tensors))
        return True

    def restore(self) -> None:
        """Make all as it was, but for the content of tensors."""
        for undo in self._undo:
            undo()

    def add_tensor(self, tensor: Tensor) -> tuple[Any, ...]:
        """Watch all about a tensor but its content, and return its layout."""
        shape, dtype, requires_grad, strides = layout = _layout(tensor)
        number, offset = _place(tensor, self.storages)
        self._guard = None
        self._tensors.append(tensor)
        self._layouts.append(layout)
        self._addresses.append(tensor.data_ptr())
        self._places.append((number, offset))
        if requires_grad:  # no other can be given a hook
            self._trained.append(tensor)
            self._hooks.append(_hooks(tensor))
        for each in _hooks(tensor):
            if each is not None:
                self.add_container(each)
        storage = tensor.untyped_storage()

        def undo() -> None:
            if tensor.untyped_storage() is not storage or tensor.shape != shape:
                empty = torch.empty(0, dtype=dtype, device=storage.device)
                tensor.data = empty.set_(storage, offset, shape, strides)
            if tensor.requires_grad != requires_grad and tensor.is_leaf:
                tensor.requires_grad_(requires_grad)

        self._undo.append(undo)
        return shape, dtype, requires_grad, strides, tensor.device, number, offset

    def add_array(self, values: Any) -> tuple[Any, ...]:
        """Watch the content of an array, and return its layout and its content."""
        saved = np.array(values)
        content = saved.tobytes()

        def holds() -> bool:
            return np.asarray(values).tobytes() == content

        self._polled.append(holds)
        self._undo.append(lambda: None if holds() else np.copyto(np.asarray(values), saved))
        return saved.shape, saved.dtype, content

    def add_container(self, container: Any) -> None:
        """Watch the items of a dict, a list, a deque or a set."""
        is_dict = isinstance(container, dict)

        def items() -> list[Any]:
            return [*container, *container.values()] if is_dict else list(container)

        saved, content = items(), dict(container) if is_dict else list(container)

        def undo() -> None:
            if not _same(items(), saved):
                container.clear()
                (container.extend if hasattr(container, "extend") else container.update)(content)

        self._undo.append(undo)
        if not saved:
            self._empty.append(container)
            return
        self._filled.append(container)
        self._sizes.append(len(container))
        self._hold([container], lambda: _same(items(), saved))
        if is_dict:  # the garbage collector leaves out keys that are strings
            self._keyed.append(container)
            self._keys += container

    def add_variable(self, namespace: dict[str, Any], name: str) -> Any:
        """Watch a global variable, and return its value."""
        value = namespace.get(name, MISSING)
        for column, entry in zip(self._variables, (namespace, name, value), strict=True):
            column.append(entry)
        self._undo.append(partial(_put, namespace, name, value))
        return value

    def add_part(self, owner: Any, name: str) -> Any:
        """Watch an attribute that is not in its owner's `__dict__`, and return its value."""
        value = _get(owner, name)
        self._hold([owner], lambda: _get(owner, name) is value)
        self._undo.append(partial(_set, owner, name, value))
        return value

    def add_result(self, function: Callable[[], Any]) -> Any:
        """Watch what a function returns, and return that."""
        value = function()
        self._polled.append(lambda: function() is value)
        return value

    def add_results(self, function: Callable[[], list[Any]]) -> list[Any]:
        """Watch the items of the list that a function returns, and return that."""
        values = function()
        self._polled.append(lambda: _same(function(), values))
        return values

    def add_attributes(self, owner: Any, counts: Callable[[str, Any], bool]) -> dict[str, Any]:
        """Watch an object's class, and the attributes for which `counts`. Returns them all."""
        kind, namespace = type(owner), vars(owner)
        saved, is_class = dict(namespace), isinstance(owner, type)

        def changed() -> list[str]:
            now = vars(owner)
            pairs = ((n, saved.get(n, MISSING), now.get(n, MISSING)) for n in {*saved, *now})
            return [n for n, a, b in pairs if a is not b and (counts(n, a) or counts(n, b))]

        def undo() -> None:
            put = partial(_set, owner) if is_class else partial(_put, vars(owner))
            for name in changed():
                put(name, saved.get(name, MISSING))

        # What `vars` gives of a class is a proxy, which refers to the dict itself.
        holders = gc.get_referents(namespace) if is_class else [owner, namespace]
        self._hold(holders, lambda: type(owner) is kind and not changed())
        self._undo.append(undo)
        return saved

    def _has_same_layouts(self) -> bool:
        if self._guard is not None and self._guard():
            return True
        if list(map(_layout, self._tensors)) != self._layouts:
            return False
        self._guard = layout_guard(self._tensors)
        return True

    def _hold(self, holders: list[Any], test: Callable[[], bool]) -> None:
        self._identities = None
        self._held.append((holders, gc.get_referents(*holders), test))
        for holder in holders:
            if not (self._holders and self._holders[-1] is holder):
                self._holders.append(holder)
                self._referents += gc.get_referents(holder)


def _addresses(items: tuple[Any, ...]) -> bytes:
    """A tuple ends with the addresses of its items."""
    return ctypes.string_at(id(items) + tuple.__basicsize__, len(items) * tuple.__itemsize__)


def _layout(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.dtype, tensor.requires_grad, tensor.stride()


def _same(first: list[Any], second: list[Any]) -> bool:
    return len(first) == len(second) and all(map(is_, first, second))


def _place(tensor: Tensor, storages: dict[UntypedStorage, int]) -> tuple[int, int]:
    number = storages.setdefault(tensor.untyped_storage(), len(storages))
    return number, int(tensor.storage_offset())


def _get(owner: Any, name: str) -> Any:
    with suppress(AttributeError, ValueError):  # the second is that of an empty cell
        return getattr(owner, name)
    return MISSING


def _set(owner: Any, name: str, value: Any) -> None:
    if value is MISSING:
        with suppress(AttributeError):
            delattr(owner, name)
    elif isinstance(owner, type) or _get(owner, name) is not value:
        setattr(owner, name, value)


def _put(namespace: dict[str, Any], name: str, value: Any) -> None:
    if value is MISSING:
        namespace.pop(name, None)
    else:
        namespace[name] = value
