"""One file with the state of every part of a run."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tdrl.errors import StorageError
from tdrl.files import load_tree, save_tree
from tdrl.protocols import Stateful

_FORMAT, _VERSION = "tdrl checkpoint", 1


def save_checkpoint(path: Path, parts: Mapping[str, Stateful]) -> None:
    path.parent.mkdir(exist_ok=True)
    save_tree(path, {name: part.state_dict() for name, part in parts.items()}, _FORMAT, _VERSION)


def read_checkpoint(path: Path) -> dict[str, Any]:
    return load_tree(path, _FORMAT, _VERSION)


def restore(parts: Mapping[str, Stateful], states: dict[str, Any]) -> None:
    for name, part in parts.items():
        try:
            part.load_state_dict(states[name])
        except (KeyError, ValueError, RuntimeError) as error:
            raise StorageError(
                f"The checkpoint's {name} does not fit this program ({error!r:.200}). "
                "Resume with the script and the env that started the run."
            ) from error
