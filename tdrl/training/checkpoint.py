"""One file with the state of every part of a run."""

import random
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch

from tdrl.errors import StorageError
from tdrl.files import load_tree, save_tree

_FORMAT, _VERSION = "tdrl checkpoint", 1


class Stateful(Protocol):
    """States are nested dicts and lists of tensors and JSON values."""

    def state_dict(self) -> Mapping[str, Any]: ...
    def load_state_dict(self, state: Any, /) -> object: ...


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


class GlobalRandomState:
    """The global generators of Python, NumPy and torch."""

    def state_dict(self) -> dict[str, Any]:
        numpy_state: Any = np.random.get_state()
        state = {
            "python": random.getstate(),
            "numpy": [numpy_state[0], numpy_state[1].tolist(), *numpy_state[2:]],
            "torch": torch.get_rng_state(),
            "cuda": torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else [],
        }
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        version, words, gauss = state["python"]
        random.setstate((version, tuple(words), gauss))
        np.random.set_state(tuple(state["numpy"]))
        torch.set_rng_state(state["torch"])
        if torch.cuda.is_initialized():
            torch.cuda.set_rng_state_all(state["cuda"][: torch.cuda.device_count()])

    @contextmanager
    def forked(self, seed: int) -> Iterator[None]:
        """Seeded inside, and as before afterwards."""
        before = self.state_dict()
        self.seed(seed)
        try:
            yield
        finally:
            self.load_state_dict(before)

    def seed(self, seed: int) -> None:
        # All three are Mersenne Twisters, which one number would start on the same stream.
        python_seed, numpy_seed, torch_seed = (
            np.random.SeedSequence(seed).generate_state(3).tolist()
        )
        random.seed(python_seed)
        np.random.seed(numpy_seed)
        torch.manual_seed(torch_seed)
