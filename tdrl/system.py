"""What differs between Linux, macOS and Windows. No other module asks which of them it is on."""

import ctypes
import functools
import mmap
import os
import platform
import re
import shutil
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

_SECONDS_FOR_READERS = 10


@dataclass(frozen=True)
class System:
    """A system's answers. The defaults are Linux's.

    Attributes:
        name: For messages.
        posix: Whether it has fork, signals and process groups, and can flush a folder.
        forks_workers: Whether a fork may use the network. With Apple's frameworks that can abort.
        gl_backends: The values of MUJOCO_GL to try, all of which dm_control and Gymnasium take.
        needs_display: Whether GLFW depends on the variable DISPLAY.
        loopback: The interface that gloo has to be told of, for ranks on one machine.
        compiler: The usual C++ compiler; None where compiled updates cannot run.
        openmp: Whether compiled code may load OpenMP. On macOS a second copy beside torch's aborts.
        syncs_mappings: Whether `fsync` also writes the pages that were changed through a mapping.
    """

    name: str = "Linux"
    posix: bool = True
    forks_workers: bool = True
    gl_backends: tuple[str, ...] = ("egl", "osmesa", "glfw")
    needs_display: bool = True
    loopback: str | None = "lo"
    compiler: str | None = "g++"
    openmp: bool = True
    syncs_mappings: bool = True


LINUX = System()
MACOS = System(
    name="macOS",
    forks_workers=False,
    gl_backends=("glfw",),
    needs_display=False,
    loopback="lo0",
    compiler="clang++",
    openmp=False,
    syncs_mappings=False,
)
WINDOWS = System(
    name="Windows",
    posix=False,
    forks_workers=False,
    gl_backends=("glfw",),
    needs_display=False,
    loopback=None,
    compiler=None,  # the kernels need GNU extensions, and a `long` of 64 bits
    openmp=False,
    syncs_mappings=False,
)


def current() -> System:
    """Return the answers of the system that this process runs on."""
    return {"darwin": MACOS, "win32": WINDOWS}.get(sys.platform, LINUX)


def stop_signals() -> list[int]:
    """Return the signals that ask a run to save and stop."""
    # On Windows, sending SIGTERM ends a process at once, and only Ctrl-Break can be aimed at one.
    return [signal.SIGINT, signal.SIGTERM, *([] if current().posix else [vars(signal)["SIGBREAK"]])]


def cores() -> int:
    """Return the number of cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def has_loaded_gl() -> bool:
    """Tell whether this process may have rendered with OpenGL, which is lost to a fork."""
    with suppress(OSError):
        return bool(re.search(rb"/lib(GL|EGL|OSMesa)", Path("/proc/self/maps").read_bytes()))
    return True


def trim_heap() -> None:
    """Hand freed memory back to the system. Only glibc can be asked to."""
    if current() is LINUX and hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        libc.malloc_trim(0)


def replace(source: Path, target: Path) -> None:
    """Move a file over another. Windows refuses while that is being read, so there it waits."""
    deadline = time.monotonic() + _SECONDS_FOR_READERS
    while not current().posix and time.monotonic() < deadline:
        with suppress(PermissionError):
            source.replace(target)
            return
        time.sleep(0.02)
    source.replace(target)


def move_folder(source: Path, target: Path) -> None:
    """Rename a folder. Windows cannot while its files are mapped, so there a copy is renamed."""
    if not current().posix:
        source = shutil.copytree(source, source.with_name(f"{source.name}.copy"))
    source.rename(target)


@contextmanager
def real_time_priority() -> Iterator[None]:
    """Let this thread go before all ordinary ones, on Linux and if the user is allowed to."""
    with ExitStack() as undo:
        with suppress(AttributeError, OSError):
            own = os.SCHED_RESET_ON_FORK  # what it starts is ordinary. Only root may clear this.
            if os.sched_getscheduler(0) & ~own == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_FIFO | own, os.sched_param(1))
                undo.callback(os.sched_setscheduler, 0, os.SCHED_OTHER | own, os.sched_param(0))
        yield


def flush_folder(path: Path) -> None:
    """Make the names in a folder durable. Windows cannot open a folder, and journals names."""
    if current().posix:
        _sync(path)


def flush_mapping(mapping: mmap.mmap, path: Path) -> None:
    """Write a mapped file's changed pages. Its own `flush` stops all threads until that is done."""
    if current().syncs_mappings:
        _sync(path)
    else:
        mapping.flush()


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def processor_flags() -> tuple[str, ...]:
    """Return the compiler's flags for this processor's own instructions."""
    if platform.machine() == "x86_64":
        # On Intel's processors, loops would otherwise use half of each AVX-512 register.
        return ("-march=native", "-mprefer-vector-width=512")
    return () if current() is MACOS else ("-mcpu=native",)  # Apple's default is the M1 already


@functools.cache
def processor() -> tuple[str, str]:
    """Return what tells this machine's instructions from another's with the same home folder."""
    with suppress(OSError), Path("/proc/cpuinfo").open() as info:
        features = next((line for line in info if line.startswith(("flags", "Features"))), "")
        return platform.platform(), features
    return platform.platform(), platform.processor()
