"""Passing changes to the whole process, which end cleanly when threads overlap."""

import gc
import importlib
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import wraps
from types import ModuleType
from typing import ParamSpec

_P = ParamSpec("_P")


def shared_context(
    change: Callable[_P, Iterator[None]],
) -> Callable[_P, AbstractContextManager[None]]:
    """Make a context of a generator, as `contextmanager` does, which all that are inside share.

    The first to enter makes the change, with its arguments, and the last to leave undoes it.
    If each restored what it had found, a thread that came second and left last would restore
    the first one's change for good.
    """
    lock, undo, inside = threading.Lock(), ExitStack(), 0

    @contextmanager
    @wraps(change)
    def context(*args: _P.args, **kwargs: _P.kwargs) -> Iterator[None]:
        nonlocal inside
        with lock:
            if not inside:
                undo.enter_context(contextmanager(change)(*args, **kwargs))
            inside += 1
        try:
            yield
        finally:
            with lock:
                inside -= 1
                if not inside:
                    undo.close()

    return context


@shared_context
def _filters_restored() -> Iterator[None]:
    with warnings.catch_warnings():
        yield


@contextmanager
def without_warnings(category: type[Warning] = Warning) -> Iterator[None]:
    """Ignore the warnings of `category` inside the context."""
    with _filters_restored():
        warnings.simplefilter("ignore", category)
        yield


def load(name: str) -> ModuleType:
    """Import a module without the garbage collector, whose passes over torch find nothing."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        return importlib.import_module(name)
    finally:
        if collecting:
            gc.enable()
