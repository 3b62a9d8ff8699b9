"""What a run holds of the user's that its settings do not show. Reports pool by it."""

import hashlib
import sys
import sysconfig
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import gymnasium

from tdrl.config.origin import is_ours, present_origin

_STDLIB = sysconfig.get_path("stdlib")


def own_code(config: Any, objects: Sequence[str], before: dict[str, Any]) -> dict[str, list[str]]:
    """Return the entry `own_code` of config.json.

    Args:
        config: The run's config.
        objects: The names of the arguments that were given Python objects, such as `callbacks`.
        before: The entry so far, of a run that is resumed.

    Returns:
        Under `objects` those names, and under `imports` a hash of the user's modules for each
        version that the run has trained with. A run of installed code alone has no hash.
    """
    envs = [_module_of(env) for env in (config.env, config.eval_env) if isinstance(env, str)]
    in_main = ["env"] if "__main__" in envs else []
    imports = list(before.get("imports", ()))
    origin = present_origin(type(config))
    # A script that takes flags is part of its runs if it makes their objects.
    script = ["__main__"] if origin.launcher and (objects or origin.networks) else []
    if origin or script or any(_is_own(name) for name in envs if name):
        digest = _digest([*script, *(name for name in list(sys.modules) if name[:2] != "__")])
        imports += [] if imports[-1:] == [digest] else [digest]
    return {"objects": sorted({*before.get("objects", ()), *objects, *in_main}), "imports": imports}


def _module_of(env: str) -> str:
    """The module that defines an env, or "" for a task that tdrl provides."""
    entry = env if ":" in env else getattr(gymnasium.registry.get(env), "entry_point", None)
    return entry.rpartition(":")[0] if isinstance(entry, str) else getattr(entry, "__module__", "")


def _is_own(module: str) -> bool:
    file = _file_of(module) or ""
    is_installed = "site-packages" in file or "dist-packages" in file or file.startswith(_STDLIB)
    return not (is_installed or is_ours(module))


def _file_of(module: str) -> str | None:
    # Not by getattr, which makes a lazy module load.
    file = getattr(sys.modules.get(module), "__dict__", {}).get("__file__")
    return file if isinstance(file, str) else None


def _digest(modules: Iterable[str]) -> str:
    contents = set()
    for file in filter(None, map(_file_of, filter(_is_own, modules))):
        with suppress(OSError):
            contents.add(Path(file).read_bytes().replace(b"\r", b""))
    return hashlib.sha256(b"\0".join(sorted(contents))).hexdigest()[:16]
