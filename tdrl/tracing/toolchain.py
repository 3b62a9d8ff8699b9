"""Building C++ into libraries, with a cache on disk."""

import ctypes
import functools
import hashlib
import os
import shlex
import shutil
import stat
from contextlib import suppress
from pathlib import Path

import torch
from filelock import FileLock

from tdrl import children, system
from tdrl.files import cache_folder

_FLAGS = (
    *("-std=c++17", "-shared", "-fPIC", "-O2", "-ftree-vectorize", "-w"),
    *("-fno-exceptions", "-fno-strict-aliasing", "-fno-math-errno", "-fno-trapping-math"),
)


class CompileError(Exception):
    """There is no native code. The message completes "not compiled, because"."""


def build(code: str) -> tuple[ctypes.CDLL, ctypes.CDLL]:
    """Return the library of `code`, and the runtime, whose product it calls."""
    # Each operation of a formula is rounded as it is written; only the product fuses its steps.
    library, runtime = _library(code, ("-ffp-contract=off",)), _runtime()
    slot = ctypes.c_void_p.in_dll(library, "product")
    slot.value = ctypes.cast(runtime.multiply_all, ctypes.c_void_p).value
    return library, runtime


def has_bfloat16() -> bool:
    """Return whether compiled code has an instruction for products in bfloat16."""
    with suppress(CompileError):
        code = '#ifdef __AVX512BF16__\nextern "C" void bfloat16() {}\n#endif'
        return hasattr(_library(code, ()), "bfloat16")
    return False


def _runtime() -> ctypes.CDLL:
    code, threads = _text("products.cpp") + _text("runtime.cpp"), torch.get_num_threads()
    if threads > 1 and system.current().openmp:
        with suppress(CompileError):  # clang may lack its OpenMP library
            return _library(code, ("-ffp-contract=fast", f"-DTHREADS={threads}", "-fopenmp"))
    return _library(code, ("-ffp-contract=fast", "-DTHREADS=1"))


def _library(code: str, options: tuple[str, ...]) -> ctypes.CDLL:
    if (here := system.current()).compiler is None:
        raise CompileError(f"it cannot be compiled on {here.name} (under WSL it trains faster)")
    target = shlex.split(os.environ.get("TDRL_CXXFLAGS", "")) or system.processor_flags()
    code, flags = _text("maths.h") + code, (*_FLAGS, *target, *options)
    name = hashlib.sha256(repr((code, flags, system.processor())).encode()).hexdigest()[:32]
    path = cache_folder() / f"{name}.so"
    try:
        _make_private(path.parent)
        if not _is_whole(path):
            with FileLock(path.with_suffix(".lock")):  # parallel seeds build it once
                if not _is_whole(path):
                    _compile(code, flags, path)
        return ctypes.CDLL(str(path))
    except OSError as error:
        raise CompileError(f"its library cannot be kept or loaded ({error})") from error


def _compile(code: str, flags: tuple[str, ...], path: Path) -> None:
    compiler = os.environ.get("CXX") or str(system.current().compiler)
    if shutil.which(compiler) is None:
        raise CompileError(f"there is no C++ compiler (install {compiler} to train faster)")
    partial = path.with_suffix(".partial")
    command = [compiler, *flags, "-o", str(partial), "-x", "c++", "-"]
    status, errors = children.run(command, code)
    if status:
        lines = errors.splitlines() or ["no message"]
        cause = next((line for line in lines if "error" in line), lines[0])
        raise CompileError(f"the compiler failed ({cause[:200]})")
    partial.chmod(0o700)
    path.with_suffix(".sha256").write_text(_digest(partial))
    partial.replace(path)


def _is_whole(path: Path) -> bool:
    """A library that was cut short would crash the process, and another's could do anything."""
    with suppress(OSError, ValueError):
        is_own = _is_private(path.lstat())
        return is_own and path.with_suffix(".sha256").read_text() == _digest(path)
    return False


def _make_private(folder: Path) -> None:
    """Make the cache, or close one that others could write to and drop its entries."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    status = folder.stat()
    is_shared = status.st_uid != os.geteuid() or status.st_mode & stat.S_ISVTX
    if not (_is_private(status) or is_shared):
        for entry in folder.glob("[0-9a-f]" * 32 + ".*"):
            if entry.suffix in (".so", ".sha256", ".lock", ".partial"):
                entry.unlink(missing_ok=True)
        folder.chmod(0o700)
    if not _is_private(folder.stat()):
        raise CompileError(f"others may write to {folder} (set TDRL_CACHE to a folder of your own)")


def _is_private(status: os.stat_result) -> bool:
    return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def _digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


@functools.cache
def _text(name: str) -> str:
    return Path(__file__).with_name(name).read_text()
