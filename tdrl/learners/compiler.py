"""Compiling a flat graph ahead of time, with a cache on disk.

An AOTInductor package loads in milliseconds and runs with no Python between its operations.
`torch.compile` needs several seconds to come back from its own cache, which it also unpickles.
"""

import hashlib
import os
import platform
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import torch
from filelock import FileLock
from torch import Tensor, fx

from tdrl.errors import log, quiet
from tdrl.files import cache_folder

Compiled = Callable[[list[Tensor]], list[Tensor]]

_OPTIONS = {
    "fallback_random": True,  # draw from torch's generator, so checkpoints capture the stream
    "compile_threads": 1,  # there is one file to build, and a worker pool is slow to start
    "fx_graph_cache": False,
    "aot_inductor.compile_wrapper_opt_level": "O0",  # the kernels are still optimised
}


class CompileError(Exception):
    """The message completes "not compiled, because ..."."""


def compile_graph(graph: fx.GraphModule, arguments: list[Tensor]) -> Compiled:
    package = cache_folder() / f"{_fingerprint(graph, arguments)}.pt2"
    device = arguments[0].device
    try:
        if package.exists():
            with suppress(RuntimeError):  # a damaged entry is built again
                return _load(package, device)
            package.unlink(missing_ok=True)
        _require_compiler()
        package.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(package.with_suffix(".lock")):  # parallel seeds build it once
            if not package.exists():
                _build(graph, arguments, package)
        return _load(package, device)
    except CompileError:
        raise
    except Exception as error:
        raise CompileError(f"the compiler failed ({first_line(error)})") from error


def first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {next(iter(str(error).strip().splitlines()), '')[:200]}"


def _require_compiler() -> None:
    default = {"Darwin": "clang++", "Windows": "cl"}.get(platform.system(), "g++")
    compiler = os.environ.get("CXX", default)
    if shutil.which(compiler) is None:
        raise CompileError(f"there is no C++ compiler (install {compiler} to train faster)")


def _build(graph: fx.GraphModule, arguments: list[Tensor], package: Path) -> None:
    from torch import _inductor  # seconds to import, and not needed on a cache hit

    log.info("Compiling the update. This takes about half a minute, once for these shapes.")
    partial = package.with_suffix(".partial.pt2")
    with quiet(), torch.no_grad(), torch.random.fork_rng(devices=[]):
        program = torch.export.export(graph, tuple(a.clone() for a in arguments), strict=False)
        _inductor.aoti_compile_and_package(
            program, package_path=str(partial), inductor_configs=dict(_OPTIONS)
        )
    partial.replace(package)


def _load(package: Path, device: torch.device) -> Compiled:
    # What `aoti_load_package` wraps, without its imports and its per-call pytree handling.
    index = -1 if device.index is None else device.index
    loader = torch._C._aoti.AOTIModelPackageLoader(
        str(package), "model", device.type == "cpu", 1, index
    )
    return loader.run


def _fingerprint(graph: fx.GraphModule, arguments: list[Tensor]) -> str:
    layouts = [(a.dtype, a.device, a.shape, a.stride()) for a in arguments]
    machine = [platform.platform(), _processor(), torch.__version__, torch.get_num_threads()]
    if arguments[0].is_cuda:
        machine.append(torch.cuda.get_device_name(arguments[0].device))
    return hashlib.sha256(repr((graph.code, layouts, machine, _OPTIONS)).encode()).hexdigest()[:32]


def _processor() -> str:
    """The code is built for this processor's instructions, and a home folder may be shared."""
    with suppress(OSError), Path("/proc/cpuinfo").open() as info:
        return next((line for line in info if line.startswith(("flags", "Features"))), "")
    return platform.processor()
