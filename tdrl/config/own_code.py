"""What a run holds of the user's that its settings do not show. Reports pool by it."""

import sys
import sysconfig
from collections.abc import Sequence
from typing import Any

import gymnasium

from tdrl.config.origin import Origin, digest_of, file_of, is_installed, is_ours

_STDLIB = sysconfig.get_path("stdlib")


def own_code(config: Any, origin: Origin, objects: Sequence[str]) -> dict[str, list[str]]:
    """Return the entry `own_code` of config.json, as of now.

    Args:
        objects: The names of the arguments that were given Python objects, such as `callbacks`.

    Returns:
        Under `objects` those names, and under `imports` a hash of the user's modules. A run of
        installed code alone has no hash.
    """
    named = config.env, config.eval_env, config.controller
    envs = [_module_of(env) for env in named if isinstance(env, str)]
    in_main = ["env"] if "__main__" in envs else []
    # A script that takes flags is part of its runs if it makes their objects.
    with_script = bool(origin.launcher and (objects or origin.networks))
    has_own = origin or with_script or any(_is_own(name) for name in envs if name)
    imports = [digest_of(own_files(with_script))] if has_own else []
    return {"objects": sorted({*objects, *in_main}), "imports": imports}


def joined(before: dict[str, list[str]], now: dict[str, list[str]]) -> dict[str, list[str]]:
    """Return a resumed run's entry, which has a hash for each version that it has trained with."""
    imports = before.get("imports", [])
    return {
        "objects": sorted({*before.get("objects", ()), *now["objects"]}),
        "imports": imports + (now["imports"] if now["imports"] != imports[-1:] else []),
    }


def own_files(with_script: bool = False) -> list[str]:
    """Return the files of the user's modules that this process has imported."""
    names = [name for name in list(sys.modules) if not name.startswith("__")]
    if with_script:
        names.append("__main__")
    return [file for name in names if _is_own(name) and (file := file_of(name))]


def _module_of(env: str) -> str:
    """The module that defines an env, or "" for a task that tdrl provides."""
    entry = env if ":" in env else getattr(gymnasium.registry.get(env), "entry_point", None)
    return entry.rpartition(":")[0] if isinstance(entry, str) else getattr(entry, "__module__", "")


def _is_own(module: str) -> bool:
    file = file_of(module) or ""
    return not (is_installed(file) or file.startswith(_STDLIB) or is_ours(module))
