"""Passing changes to the whole process, which end cleanly when threads overlap."""

import atexit
import gc
import importlib
import os
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import wraps
from types import ModuleType
from typing import ParamSpec

_P = ParamSpec("_P")
_owned, _has_users_code = threading.Event(), threading.Event()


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


@contextmanager
def importing() -> Iterator[None]:
    """Import inside without the garbage collector, whose passes over torch find nothing."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if _owned.is_set():
            gc.freeze()  # so that no later pass walks it either, and least of all those at exit
        if collecting:
            gc.enable()


def load(name: str) -> ModuleType:
    """Import a module, inside `importing`."""
    if name in sys.modules:
        return importlib.import_module(name)
    with importing():
        return importlib.import_module(name)


def own_the_process() -> None:
    """Let what `importing` loads stay to the end. That is for the `tdrl` command alone."""
    _owned.set()
    atexit.register(_end)  # the first to be registered is the last to run


def note_users_code() -> None:
    """Have the process end as any other does, since that code may hold an unflushed file."""
    _has_users_code.set()


def _end() -> None:
    """Taking torch apart costs over a second, which only the user's own modules can need."""
    if _has_users_code.is_set():
        gc.unfreeze()
    else:
        sys.stderr.flush()
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # triton reports what is left as leaks
