"""Following a function's Python calls as it runs, and stopping it before it leaves its trace."""

import gc
import random
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import CodeType, FrameType
from typing import Any

import torch
from torch import Tensor

from tdrl.tracing.reading import Reads, is_library
from tdrl.tracing.tape import Recorder, UntraceableError

_EXPORTS = {"numpy", "tolist", "_to_dlpack", "_to_dlpack_versioned"}
_ADDRESSES = {"data_ptr", "untyped_storage"}  # libraries compare them, and that is harmless
# What a user's code calls to reach the world outside.
_BUILTINS = {"print", "open", "input", "now", "today"}
_MODULES = {"time", "io", "_io", "posix", "nt", "os", "_socket", "logging", "queue", "_queue"}
_OURS = ("tdrl.tracing", "tdrl.learners", "tdrl.internals")


@contextmanager
def watching(recorder: Recorder, reads: Reads, on_new_code: Callable[[], None]) -> Iterator[None]:
    """Add all code that runs inside to `reads`, and call `on_new_code` before it first does.

    Raises:
        UntraceableError: In place of a call whose effect a trace would not have.
    """
    watcher = _Watcher(recorder, reads, on_new_code)
    previous, collects = sys.getprofile(), gc.isenabled()
    gc.disable()  # finalisers are no part of the function
    sys.setprofile(watcher.notice)
    try:
        yield
    finally:
        sys.setprofile(None)
        if hasattr(previous, "enable"):  # cProfile's
            previous.enable()  # type: ignore[union-attr]
        else:
            sys.setprofile(previous)
        if collects:
            gc.enable()
        if watcher.refusal is not None:  # the function may have caught it
            raise watcher.refusal


class _Watcher:
    def __init__(self, recorder: Recorder, reads: Reads, on_new_code: Callable[[], None]) -> None:
        self.refusal: UntraceableError | None = None
        self._recorder, self._reads, self._on_new_code = recorder, reads, on_new_code
        self._known: set[tuple[CodeType, int]] = set()
        self._importing: FrameType | None = None

    def notice(self, frame: FrameType, event: str, callee: Any) -> None:
        if self._recorder.busy:
            return
        if self._importing is not None:  # that happens only once
            if event == "return" and frame is self._importing:
                self._importing = None
            return
        try:
            if event == "call":
                self._python_call(frame)
            elif event == "c_call":
                self._native_call(frame, callee)
        except UntraceableError as error:
            self.refusal = error
            raise

    def _python_call(self, frame: FrameType) -> None:
        code, module = frame.f_code, str(frame.f_globals.get("__name__"))
        if code.co_name == "_find_and_load":
            self._importing = frame
        elif code is torch.autograd.backward.__code__:
            raise UntraceableError("it calls backward itself")
        elif module in _MODULES and _is_users(frame.f_back):
            raise UntraceableError(f"it calls {module}.{code.co_name}")
        elif (code, id(frame.f_globals)) not in self._known:
            self._known.add((code, id(frame.f_globals)))
            if not module.startswith(_OURS):
                self._reads.add(code, frame.f_globals)
                self._on_new_code()

    def _native_call(self, frame: FrameType, callee: Any) -> None:
        name, owner = getattr(callee, "__name__", ""), getattr(callee, "__self__", None)
        kind = type(owner)
        if name in _EXPORTS and (issubclass(kind, Tensor) or "dlpack" in name):
            raise UntraceableError(f"a tensor's values leave torch for NumPy or Python, by {name}")
        if issubclass(kind, random.Random) or name == "urandom":
            raise UntraceableError("it draws Python's random numbers")
        if kind is torch.Generator and name in ("manual_seed", "seed", "set_state"):
            raise UntraceableError("it sets the state of a torch.Generator")
        module = getattr(callee, "__module__", None) or kind.__module__
        if (name in _ADDRESSES or name in _BUILTINS or module in _MODULES) and _is_users(frame):
            raise UntraceableError(f"it calls {name}")


def _is_users(frame: FrameType | None) -> bool:
    """Whether the user's code runs in this frame, or has called it through the standard library."""
    while frame is not None and _is_standard(frame):
        frame = frame.f_back
    if frame is None or is_library(frame.f_globals):
        return False
    return not str(frame.f_globals.get("__name__")).startswith(_OURS)


def _is_standard(frame: FrameType) -> bool:
    package = str(frame.f_globals.get("__name__")).partition(".")[0]
    return package in sys.stdlib_module_names and is_library(frame.f_globals)
