"""Passing changes to the whole process, which end cleanly when threads overlap."""

import atexit
import gc
import importlib
import os
import signal
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import wraps
from types import ModuleType
from typing import ParamSpec

_P = ParamSpec("_P")
_SWITCH_SECONDS = 5e-5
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


@contextmanager
def unwinding_on_sigterm() -> Iterator[None]:
    """Make SIGTERM raise `SystemExit`, where it would end the process without cleaning up."""
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGTERM) is not signal.SIG_DFL:
        yield
        return
    signal.signal(signal.SIGTERM, _exit)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _exit(number: int, _: object) -> None:
    signal.signal(number, signal.SIG_IGN)  # launchers such as `timeout` deliver it twice
    raise SystemExit(128 + number)


@shared_context
def without_pauses() -> Iterator[None]:
    """Let a thread that wakes have the interpreter at once, as one that keeps a clock needs.

    Python lets a busy thread go on for 5 ms, and a full pass of its garbage collector takes far
    longer. Inside, that pass is left to `collect_garbage`, and skips all that exists now.
    """
    interval, thresholds, was_frozen = sys.getswitchinterval(), gc.get_threshold(), _owned.is_set()
    gc.freeze()
    gc.set_threshold(*thresholds[:2], 2**31 - 1)
    sys.setswitchinterval(_SWITCH_SECONDS)
    try:
        yield
    finally:
        sys.setswitchinterval(interval)
        gc.set_threshold(*thresholds)
        if not was_frozen:
            gc.unfreeze()


def collect_garbage() -> None:
    """Make the full pass that `without_pauses` has put off, if one is due."""
    if gc.get_count()[2] > 10:
        gc.collect()
