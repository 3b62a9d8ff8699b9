"""Importing MuJoCo so that it works with or without a GL library."""

import ctypes.util
import functools
import importlib
import importlib.util
import logging
import os
import sys
from types import ModuleType, SimpleNamespace
from typing import Any

from tdrl import children, system
from tdrl.errors import EnvError
from tdrl.global_state import without_warnings

NO_GL = (
    "there is no OpenGL library to render with. "
    "On Debian or Ubuntu: apt install libegl1 libegl-mesa0 libgl1-mesa-dri"
)
# Creating a context is not enough: GLFW without a display only warns.
_PROBE = "import mujoco; mujoco.Renderer(mujoco.MjModel.from_xml_string('<mujoco/>'), 8, 8).close()"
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
        with without_warnings():  # GLFW complains about a missing display
            suite = importlib.import_module("dm_control.suite")
    finally:
        if chosen is None:
            os.environ.pop("MUJOCO_GL", None)
    # dm_control logs MuJoCo's notices through absl, and both suites' own models draw this one.
    logging.getLogger("absl").addFilter(lambda record: "'settotalmass'" not in record.getMessage())
    return suite


def working_backend() -> str | None:
    """Return a GL backend that renders here, or None. A child tries each, since one may abort."""
    chosen = os.environ.get("MUJOCO_GL")
    return next(filter(_renders, [chosen] if chosen else system.current().gl_backends), None)


@functools.cache
def _renders(backend: str) -> bool:
    environment = {**os.environ, "MUJOCO_GL": backend}
    environment.pop("PYOPENGL_PLATFORM", None)
    return children.run([sys.executable, "-P", "-c", _PROBE], env=environment)[0] == 0


@functools.cache
def enable_rendering() -> None:
    """Choose a GL backend for this process, unless dm_control has chosen and it is too late."""
    if "dm_control._render" not in sys.modules and (backend := working_backend()):
        os.environ["MUJOCO_GL"] = backend
    import_suite()


def choose_backend_again() -> None:
    """Have MuJoCo and dm_control read MUJOCO_GL anew, in a process that has not yet rendered."""
    for name in ("mujoco.rendering.classic.gl_context", "dm_control._render"):
        if name in sys.modules:
            importlib.reload(sys.modules[name])


def cannot_render(error: Exception) -> EnvError:
    """Turn MuJoCo's failure to render into an error that gives the remedy."""
    late = "MuJoCo was loaded without a renderer. Set MUJOCO_GL=egl before Python starts"
    return EnvError(
        f"The env cannot render ({error!s:.100}): {late if working_backend() else NO_GL}."
    )


def refuse_without_labmaze(error: Exception) -> None:
    """Raise an `EnvError` with the remedy, if `error` is about dm_control's missing labmaze."""
    if isinstance(error, ModuleNotFoundError) and error.name == "labmaze":
        raise EnvError(
            "dm_control.locomotion needs labmaze, which has no wheels past Python 3.12 and is left "
            "out there. Use Python 3.11 or 3.12 for this env; the suite's tasks do without it."
        ) from error


def mend_robotics() -> bool:
    """Let Gymnasium-Robotics find its joints' types, and tell whether it had yet to be mended.

    It asserts `type in (HINGE, SLIDE)`, and MuJoCo 4's enums do not equal NumPy's integers.
    """
    utils: Any = sys.modules.get("gymnasium_robotics.utils.mujoco_utils")
    if utils is None or not isinstance(mujoco := utils.mujoco, ModuleType):
        return False
    joints = {name: int(kind) for name, kind in mujoco.mjtJoint.__members__.items()}
    utils.mujoco = SimpleNamespace(**vars(mujoco) | {"mjtJoint": SimpleNamespace(**joints)})
    return True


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
        return not system.current().needs_display or bool(os.environ.get("DISPLAY"))
    library = _GL_LIBRARIES.get(backend.lower())
    return library is None or ctypes.util.find_library(library) is not None
