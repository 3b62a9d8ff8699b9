"""From an algorithm's name to its config class: built in, installed, or `module:Config`."""

from dataclasses import fields
from functools import reduce
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tdrl.config.origin import Code
from tdrl.config.record import origin_of
from tdrl.config.run_config import RunConfig
from tdrl.config.same_code import OtherCodeError
from tdrl.errors import TdrlError, log, printable, suggest
from tdrl.importing import import_module

if TYPE_CHECKING:
    from tdrl.algorithms.base import AlgorithmConfig

ENTRY_POINT_GROUP = "tdrl.algorithms"
ALGORITHMS: "dict[str, type[AlgorithmConfig]]" = {}
"""The config classes by name: the built-in ones, and any that a program adds."""
_importing: list[str] = []


def config_class(name: str) -> "type[AlgorithmConfig]":
    """Return the config class that a user has named.

    Args:
        name: A name in `ALGORITHMS` or in the entry-point group `tdrl.algorithms`, where letter
            case and `_` for `-` do not matter; or `module:Config` or `file.py:Config`, which is
            imported. A name that was read from a file goes to `installed_class` instead.
    """
    if ":" in name:
        module, _, attribute = name.strip().rpartition(":")
        return _load(name, module, attribute)
    if kind := installed_class(name):
        return kind
    names = algorithm_names()
    raise TdrlError(
        f"Unknown algorithm {name!r:.60}.{suggest(name, names)} "
        f"Choose one of: {', '.join(names)}; or name your own as module:Config."
    )


def installed_class(name: str) -> "type[AlgorithmConfig] | None":
    """Return the built-in or installed config class of that name, or None if there is none."""
    for known, kind in ALGORITHMS.items():
        if _loosely(known) == _loosely(name):
            return kind
    found = {entry.value: entry for entry in _entries() if _loosely(entry.name) == _loosely(name)}
    if len(found) > 1:
        raise TdrlError(f"Several packages install {name}. Name one of: {', '.join(found)}.")
    return next((_load(e.value, e.module, e.attr or "") for e in found.values()), None)


def algorithm_names() -> list[str]:
    """Return the names of the built-in and the installed algorithms, importing none of them."""
    return list(dict.fromkeys([*ALGORITHMS, *sorted(entry.name for entry in _entries())]))


def all_algorithms() -> "dict[str, type[AlgorithmConfig]]":
    """Return the built-in and the installed config classes by name. A broken one is skipped."""
    found = dict(ALGORITHMS)
    for entry in _entries():
        try:
            found.setdefault(entry.name, _load(entry.value, entry.module, entry.attr or ""))
        except Exception as error:
            log.warning(f"The installed algorithm {entry.name} is left out: {error}")
    return found


def stored_class(folder: Path, document: dict[str, Any]) -> "type[AlgorithmConfig]":
    """Return the config class that made a stored run or group, if it is built in or installed.

    A stored file never chooses what is imported. For other code, the error gives the command in
    which the user names it.
    """
    origin, algorithm = origin_of(folder, document), document["algorithm"]
    if origin.config and not (origin.wiring or origin.networks):
        for kind in all_algorithms().values():
            if (code := Code.of_class(kind)) and origin.config.matches(code):
                return kind
    if origin:
        raise OtherCodeError(folder, document)
    if (known := installed_class(algorithm)) is None:
        raise TdrlError(
            f"{folder} was made by {printable(algorithm):.60}, which is neither built in nor "
            "installed. Resume it with the script that made it."
        )
    return known


def check_class(kind: Any) -> None:
    """Refuse what is not a config class, or has a default that a dataclass would ignore."""
    if not (isinstance(kind, type) and issubclass(kind, RunConfig)):
        raise TdrlError(
            f"{kind!r:.80} is not a config class. Subclass one of tdrl.algorithms, such as "
            "SACConfig, OffPolicyConfig or OnPolicyConfig."
        )
    if _importing:
        raise TdrlError(
            f'Importing {_importing[-1]} starts a run. Put that under `if __name__ == "__main__":`.'
        )
    for field in () if "__slots__" in vars(kind) else fields(kind):
        if vars(kind).get(field.name, field.default) is not field.default:
            raise TdrlError(
                f"{kind.__name__}.{field.name} would be ignored. To change a default, annotate "
                "its type and decorate the class with @dataclass(frozen=True, kw_only=True)."
            )


def _entries() -> metadata.EntryPoints:
    return metadata.entry_points(group=ENTRY_POINT_GROUP)


def _loosely(name: str) -> str:
    return name.strip().lower().replace("_", "-")


def _load(name: str, module_name: str, attribute: str) -> Any:
    if not module_name.endswith(".py") and not module_name.partition(".")[0]:
        raise TdrlError(f"Cannot import {name!r}: give package.module:Config or file.py:Config.")
    _importing.append(module_name)
    try:
        module = import_module(module_name)
    except (ImportError, SyntaxError) as error:
        raise TdrlError(f"Cannot import the module of {name!r}: {error}.") from error
    finally:
        _importing.pop()
    try:
        kind: Any = reduce(getattr, attribute.split("."), module)
    except AttributeError:
        names = [name for name, value in vars(module).items() if isinstance(value, type)]
        raise TdrlError(f"{module_name} has no {attribute!r}.{suggest(attribute, names)}") from None
    if not (isinstance(kind, type) and issubclass(kind, RunConfig)):
        check_class(kind)
    return kind
