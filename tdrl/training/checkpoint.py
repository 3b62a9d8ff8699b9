"""One file with the state of every part of a run."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tdrl.errors import StorageError, TdrlError
from tdrl.files import load_tree, save_tree
from tdrl.protocols import Stateful
from tdrl.training.states import from_plain, to_plain

_FORMAT, _VERSION = "tdrl checkpoint", 3
_REMEDY = "Resume with the script and the env that started the run."


class Checkpoint:
    """The parts whose states are saved together, at `path`.

    Args:
        saved: The states that a resumed run has read from there, by name; or None.
    """

    def __init__(self, path: Path, saved: dict[str, Any] | None) -> None:
        self.path, self.saved = path, saved
        self.parts: dict[str, Stateful] = {}

    def add(self, name: str, part: Stateful) -> None:
        """Let a part join, under a name of its own."""
        if not isinstance(part, Stateful):
            raise TdrlError(f"{name} needs state_dict and load_state_dict to join the checkpoint.")
        if self.parts.setdefault(name, part) is not part:
            raise TdrlError(f"The checkpoint has another part named {name!r}: choose a new name.")

    def save(self) -> None:
        """Replace the file with the parts' states, whole or not at all."""
        self.path.parent.mkdir(exist_ok=True)
        save_tree(self.path, plain_states(self.parts), _FORMAT, _VERSION)

    def restore(self) -> None:
        """Load the saved states. One that no part takes is refused, since it would be lost."""
        saved = self.saved or {}
        if unknown := sorted(saved.keys() - self.parts.keys()):
            raise StorageError(
                f"The checkpoint has {', '.join(unknown)}, and this program has not. {_REMEDY}"
            )
        restore(self.parts, saved)
        saved.clear()  # they are as large as the parts


class Clock:
    """A run's count of frames, as a part of its checkpoint.

    Args:
        spent: The frames that each rank has played already, and will not store.

    Attributes:
        step: The frames so far, summed over the ranks.
        before: The step before the latest batch.
        saved_at: The step of the latest checkpoint.
        reused_frames: The frames of earlier data that the run started with, less those spent.
    """

    def __init__(self, ranks: int, spent: int = 0) -> None:
        self.ranks = ranks
        self.step = self.before = self.saved_at = spent * ranks
        self.reused_frames = -self.step

    def advance(self, frames: int) -> None:
        """Count a batch of so many frames on every rank."""
        self.before, self.step = self.step, self.step + frames * self.ranks

    def state_dict(self) -> dict[str, Any]:
        """Return the counts."""
        return {"step": self.step, "reused_frames": self.reused_frames, "ranks": self.ranks}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take over what `state_dict` returned."""
        self.step = self.before = self.saved_at = state["step"]
        self.reused_frames = state["reused_frames"]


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
    if missing := sorted(parts.keys() - states.keys()):
        raise StorageError(f"The checkpoint has no {missing[0]}, and this program has. {_REMEDY}")
    for name, part in parts.items():
        try:
            part.load_state_dict(states[name])
        except (KeyError, ValueError, RuntimeError) as error:
            raise StorageError(
                f"The checkpoint's {name} does not fit this program ({error!r:.200}). {_REMEDY}"
            ) from error
