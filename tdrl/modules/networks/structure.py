"""Telling whether a module has been edited, and working on it without leaving a trace."""

import copy
import dataclasses
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tdrl.modules.networks.layers import evaluating
from tdrl.randomness import GlobalRandomState

_MAX_NESTING = 4


def structure(module: nn.Module | None) -> list[Any]:
    """Summarise what a module is, apart from the values of its tensors and from its mode.

    The summary covers the classes, attributes and hooks of all layers, and their tensors' shapes.
    Two modules that were built in the same way have equal summaries.
    """
    layers = () if module is None else module.named_modules(remove_duplicate=False)
    return [(name, type(layer), _summary(vars(layer) | {"training": 0})) for name, layer in layers]


def device_of(module: nn.Module) -> torch.device:
    """Return the device of a module's parameters, or the CPU if it has none."""
    first = next(module.parameters(), None)
    return torch.device("cpu") if first is None else first.device


@contextmanager
def scratch_copy(module: nn.Module) -> Iterator[Any]:
    """Give a copy in evaluation mode to try things on, and restore the random generators after.

    A module that cannot be copied, because it holds a lock or a file, is given itself.
    """
    # deepcopy refuses attributes that are results with gradients, so it is given their copies.
    held = [value for layer in module.modules() for value in vars(layer).values()]
    with suppress(TypeError, RuntimeError, ValueError):
        memo = {id(x): x.detach().clone() for x in held if isinstance(x, Tensor) and not x.is_leaf}
        module = copy.deepcopy(module, memo)
    with GlobalRandomState().forked(0), evaluating(module):
        yield module


def _summary(value: Any, depth: int = 0) -> Any:
    if isinstance(value, Tensor):
        return None if nn.parameter.is_lazy(value) else (value.shape, value.dtype)
    if isinstance(value, np.ndarray):
        return value.tobytes()
    if value is None or isinstance(value, bool | int | float | str | np.generic | torch.dtype):
        return repr(value)
    if isinstance(value, nn.Module) or depth > _MAX_NESTING:
        return type(value)
    if isinstance(value, Mapping):
        return {key: _summary(part, depth + 1) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return [_summary(part, depth + 1) for part in value]
    if dataclasses.is_dataclass(value):
        return repr(value)
    return id(value) if callable(value) else type(value)
