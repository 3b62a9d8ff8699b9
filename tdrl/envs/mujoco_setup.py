"""Importing MuJoCo so that it works with or without a GL library."""

import ctypes.util
import functools
import importlib
import importlib.util
import logging
import os
import sys
import warnings
from types import ModuleType
from typing import Any

_GL_LIBRARIES = {"egl": "EGL", "osmesa": "OSMesa"}


@functools.cache
def import_suite() -> ModuleType:
    """Import `dm_control.suite`, and with it `mujoco`, which Gymnasium's robots use too."""
    # Importing triton after anything was rendered is a segmentation fault, and building an
    # optimiser imports it.
    if importlib.util.find_spec("triton") is not None:
        importlib.import_module("triton")

    chosen = os.environ.get("MUJOCO_GL")
    if not _can_load(chosen):
        os.environ["MUJOCO_GL"] = "disable"
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # GLFW complains about a missing display
            suite = importlib.import_module("dm_control.suite")
    finally:
        if chosen is None:
            os.environ.pop("MUJOCO_GL", None)
    # dm_control logs MuJoCo's notices through absl, and both suites' own models draw this one.
    logging.getLogger("absl").addFilter(lambda record: "'settotalmass'" not in record.getMessage())
    return suite


def tolerate_missing_renderer(physics: Any) -> None:
    """Make `physics.contexts` None, instead of an error, where nothing can be rendered."""
    original = type(physics)

    def contexts(self: Any) -> Any:
        try:
            return original.contexts.fget(self)
        except RuntimeError:
            return None

    physics.__class__ = type(original.__name__, (original,), {"contexts": property(contexts)})


def _can_load(backend: str | None) -> bool:
    if backend is None:
        return sys.platform != "linux" or bool(os.environ.get("DISPLAY"))
    library = _GL_LIBRARIES.get(backend.lower())
    return library is None or ctypes.util.find_library(library) is not None
