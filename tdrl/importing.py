"""Importing the user's modules, of which several folders may each have one by the same name."""

import importlib
import importlib.util
import re
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

import gymnasium

from tdrl.global_state import note_users_code

_folders: dict[Path, dict[str, ModuleType]] = {}  # with the modules that had to give way
_folder_of: dict[str, Path] = {}  # by the name that was imported
_registered: dict[ModuleType, dict[str, Any]] = {}  # the Gymnasium ids of each module


def import_module(name: str) -> ModuleType:
    """Import `package.module` or `path/file.py`, with the modules that lie beside it.

    Until the next call, its neighbours and its Gymnasium ids win over those of other folders.
    """
    file = Path(name).expanduser().resolve() if name.endswith(".py") else None
    if file and not file.is_file():
        raise ImportError(f"there is no file {file}")
    _folder_of[name] = file.parent if file else Path.cwd()
    _prefer(_folder_of[name])
    note_users_code()
    importlib.invalidate_caches()
    before = dict(gymnasium.registry)
    module = _import_file(file) if file else importlib.import_module(name)
    added = {key: spec for key, spec in gymnasium.registry.items() if before.get(key) is not spec}
    if file:
        gymnasium.registry.update(_registered.setdefault(module, added))
    return module


@contextmanager
def neighbours_of(env: object) -> Iterator[None]:
    """Let an env that was named `module:factory` import from its own folder while it steps."""
    folder = _folder_of.get(env.rpartition(":")[0]) if isinstance(env, str) else None
    if folder is None:
        yield
        return
    before = next(reversed(_folders))
    _prefer(folder)
    try:
        yield
    finally:
        _prefer(before)


def short_name(name: str) -> str:
    """Return `module:function` for it and for `folder/module.py:function`, wherever that lies."""
    module, _, function = name.rpartition(":")
    stem = re.split(r"[./\\]", module.removesuffix(".py"))[-1]
    return f"{stem}:{function}"


def _prefer(folder: Path) -> None:
    """Put `folder` before the user's other folders, on the path and among the loaded modules."""
    own = _folders[folder] = _folders.pop(folder, {})  # the last one is the preferred
    others = [other for other in _folders if other != folder]
    for other in others:
        for name in _loaded_from(other):
            found = PathFinder.find_spec(name.partition(".")[0], [str(folder)])
            if found and found.origin:
                module = _folders[other][name] = sys.modules.pop(name)
                sys.modules[_alias(name, other)] = module  # it is still code that the run uses
    sys.modules.update(own)
    own.clear()
    rivals = [index for index, entry in enumerate(sys.path) if Path(entry).resolve() in others]
    if str(folder) not in sys.path[: min(rivals, default=None)]:
        sys.path[:] = [entry for entry in sys.path if entry != str(folder)]
        sys.path.insert(min(rivals, default=len(sys.path)), str(folder))


def _loaded_from(folder: Path) -> list[str]:
    """Name the loaded modules that were found in `folder`, and their submodules."""

    def lies_there(name: str) -> bool:
        file = vars(sys.modules[name]).get("__file__")
        return file in (str(folder / f"{name}.py"), str(folder / name / "__init__.py"))

    tops = {path.stem for path in folder.glob("*")} & sys.modules.keys() - {"__main__"}
    tops = set(filter(lies_there, tops))
    return [name for name in list(sys.modules) if name.partition(".")[0] in tops]


def _import_file(file: Path) -> ModuleType:
    """Under the name that it has in its package, if any, so that relative imports work."""
    root = next(folder for folder in file.parents if not (folder / "__init__.py").exists())
    parts = [part for part in file.relative_to(root).with_suffix("").parts if part != "__init__"]
    if str(root) not in sys.path:
        sys.path.append(str(root))
    if all("." not in part for part in parts):
        top = parts[0]
        spec = sys.modules[top].__spec__ if top in sys.modules else importlib.util.find_spec(top)
        origin = Path(spec.origin).resolve() if spec and spec.origin else None
        if origin in (root / f"{top}.py", root / top / "__init__.py"):
            return importlib.import_module(".".join(parts))
    alias = _alias(file.stem, file.parent)  # another module has its name, such as `random`
    if alias not in sys.modules:
        spec = importlib.util.spec_from_file_location(alias, file)
        assert spec and spec.loader
        sys.modules[alias] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[alias])
        except BaseException:
            del sys.modules[alias]
            raise
    return sys.modules[alias]


def _alias(name: str, folder: Path) -> str:
    return f"{name.replace('.', '_')}_{zlib.crc32(bytes(folder)):08x}"
