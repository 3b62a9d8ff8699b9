"""The process's global random generators."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

_DRAWING = {"rand", "randn", "randint", "normal", "uniform", "bernoulli", "multinomial"}
_DRAWING |= {"exponential", "randperm"}


def derive_seed(seed: int, *branch: int) -> int:
    """Return a 32-bit seed whose stream is unrelated to that of any other seed or branch."""
    return int(np.random.SeedSequence(seed, spawn_key=branch).generate_state(1)[0])


def new_generator(seed: int | None = None) -> np.random.Generator:
    """Return a stream of its own, whose seed is drawn from NumPy's global generator if None."""
    return np.random.default_rng(np.random.randint(2**31) if seed is None else seed)


class GlobalRandomState:
    """The global generators of Python, NumPy and torch, as one part of a checkpoint."""

    def state_dict(self) -> dict[str, Any]:
        """Return the state of every generator."""
        numpy_state: Any = np.random.get_state()
        state = {
            "python": random.getstate(),
            "numpy": [numpy_state[0], numpy_state[1].tolist(), *numpy_state[2:]],
            "torch": torch.get_rng_state(),
            "cuda": torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else [],
        }
        return state | {kind: module.get_rng_state() for kind, module in _other_devices().items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Set every generator to a state that `state_dict` returned."""
        version, words, gauss = state["python"]
        random.setstate((version, tuple(words), gauss))
        np.random.set_state(tuple(state["numpy"]))
        torch.set_rng_state(state["torch"])
        if torch.cuda.is_initialized():
            torch.cuda.set_rng_state_all(state["cuda"][: torch.cuda.device_count()])
        for kind, module in _other_devices().items():
            if kind in state:  # the run may have had another device
                module.set_rng_state(state[kind])

    @contextmanager
    def forked(self, seed: int) -> Iterator[None]:
        """Seed the generators inside the context, and put them back as they were afterwards."""
        before = self.state_dict()
        self.seed(seed)
        try:
            yield
        finally:
            self.load_state_dict(before)

    def seed(self, seed: int) -> None:
        """Start each generator on a stream of its own."""
        # All three are Mersenne Twisters, which one number would start on the same stream.
        python_seed, numpy_seed, torch_seed = (
            np.random.SeedSequence(seed).generate_state(3).tolist()
        )
        random.seed(python_seed)
        np.random.seed(numpy_seed)
        torch.manual_seed(torch_seed)


class OwnGenerator(TorchFunctionMode):
    """A context in which this thread's torch functions on the CPU draw from a stream of its own.

    Another thread may then save and restore the global generator, as tracing does.
    """

    def __init__(self) -> None:
        super().__init__()
        self._generator = torch.Generator().manual_seed(int(torch.randint(2**62, ())))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "").removesuffix("_like").removesuffix("_")
        if name in _DRAWING and kwargs.get("generator") is None:
            first = args[0] if args and torch.is_tensor(args[0]) else None
            device = kwargs.get("device") or ("cpu" if first is None else first.device)
            if torch.device(device).type == "cpu":
                kwargs = kwargs | {"generator": self._generator}
        return func(*args, **kwargs)


def _other_devices() -> dict[str, Any]:
    """The module of an accelerator other than CUDA, such as MPS, by its name."""
    device = torch.accelerator.current_accelerator()
    if device is None or device.type == "cuda":
        return {}
    module = torch.get_device_module(device)
    return {device.type: module} if module.is_available() else {}
