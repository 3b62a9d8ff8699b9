"""One file with the state of every part of a run."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tdrl.errors import StorageError
from tdrl.files import load_tree, save_tree
from tdrl.protocols import Stateful
from tdrl.run.states import from_plain, to_plain

_FORMAT, _VERSION = "tdrl checkpoint", 3
_REMEDY = "Resume with the script and the env that started the run."


def plain_states(parts: Mapping[str, Stateful]) -> dict[str, Any]:
    """Return each part's state by its name, as tensors and JSON values."""
    states = {name: part.state_dict() for name, part in parts.items()}
    try:
        return {name: to_plain(state, name) for name, state in states.items()}
    except TypeError as error:
        raise StorageError(
            f"A checkpoint cannot be saved: {error}. Nothing is pickled, so a state_dict may hold "
            "only tensors, arrays, numbers, text and Python's containers."
        ) from error


def save_checkpoint(path: Path, parts: Mapping[str, Stateful]) -> None:
    """Replace the file at `path` with the states of `parts`, whole or not at all."""
    path.parent.mkdir(exist_ok=True)
    save_tree(path, plain_states(parts), _FORMAT, _VERSION)


def read_checkpoint(path: Path) -> dict[str, Any]:
    """Return the state of each part by its name, from a checkpoint of any version."""
    states: dict[str, Any] = from_plain(load_tree(path, _FORMAT, _VERSION))
    if "evaluated_at" in states.get("run", {}):  # version 1
        run = states["run"]
        states["evaluation"] = {"step": run.pop("evaluated_at"), "best": run.pop("best", None)}
        states.setdefault("source", states.pop("workers", None))
    return states


def restore(parts: Mapping[str, Stateful], states: dict[str, Any]) -> None:
    """Load each part's state, or raise a `StorageError` that names the part that does not fit."""
    for name in parts.keys() - states.keys():
        raise StorageError(f"The checkpoint has no {name}, and this program has. {_REMEDY}")
    for name, part in parts.items():
        try:
            part.load_state_dict(states[name])
        except (KeyError, ValueError, RuntimeError) as error:
            raise StorageError(
                f"The checkpoint's {name} does not fit this program ({error!r:.200}). {_REMEDY}"
            ) from error


def require_all(parts: Mapping[str, Stateful], states: dict[str, Any]) -> None:
    """Refuse a checkpoint with parts that the program lacks, since their state would be lost."""
    if unknown := sorted(states.keys() - parts.keys()):
        raise StorageError(
            f"The checkpoint has {', '.join(unknown)}, and this program has not. {_REMEDY}"
        )
