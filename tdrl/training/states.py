"""A part's state as tensors and JSON values, and back, with every type as it was."""

from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase

from tdrl.internals.layers import layer_versions, set_layer_versions

MAX_DEPTH = 64
_TYPE = "$type"


def to_plain(state: Any, path: str = "", depth: int = 0) -> Any:
    """Return `state` as nested dicts and lists of tensors and JSON values.

    Raises:
        TypeError: If it holds anything that could not be rebuilt without running stored code.
    """
    if depth > MAX_DEPTH:
        raise TypeError(f"{path:.80} is nested deeper than {MAX_DEPTH} levels")

    def inner(value: Any, key: object = None) -> Any:
        return to_plain(value, path if key is None else f"{path}[{key!r}]", depth + 1)

    if state is None or type(state) in (bool, int, float, str) or isinstance(state, torch.Tensor):
        return state
    if type(state) is list:
        return [inner(value, index) for index, value in enumerate(state)]
    if type(state) is dict and all(type(key) is str and key[:1] != "$" for key in state):
        return {key: inner(value, key) for key, value in state.items()}
    name, arguments = _taken_apart(state, path)
    return {_TYPE: name, "of": [inner(argument) for argument in arguments]}


def from_plain(plain: Any) -> Any:
    """Return the state that `to_plain` was given."""
    if isinstance(plain, list):
        return [from_plain(value) for value in plain]
    if not isinstance(plain, dict):
        return plain
    if _TYPE in plain:
        return _BUILDERS[plain[_TYPE]](*from_plain(plain["of"]))
    return {key: from_plain(value) for key, value in plain.items()}


def _taken_apart(state: Any, path: str) -> tuple[str, list[Any]]:
    """The name of one of `_BUILDERS`, and its arguments."""
    if isinstance(state, TensorDictBase):
        return "tensordict", [dict(state.items()), list(state.shape)]
    if isinstance(state, np.ndarray | np.generic) and state.dtype.kind in "biufc":
        return "array", [torch.from_numpy(np.array(state)), isinstance(state, np.generic)]
    if isinstance(state, Mapping):
        kind = type(state).__name__ if type(state) in (Counter, OrderedDict) else "dict"
        return kind, [list(state), list(state.values()), layer_versions(state)]
    if isinstance(state, deque):
        return "deque", [list(state), state.maxlen]
    if type(state) in (tuple, set, frozenset, bytes, torch.Size):
        return type(state).__name__, [list(state)]
    if isinstance(state, torch.device):
        return "device", [str(state)]
    raise TypeError(f"{path} is a {type(state).__name__}")


def _mapping(kind: type) -> Callable[..., Any]:
    def build(keys: list[Any], values: list[Any], metadata: Any) -> Any:
        mapping = kind(dict(zip(keys, values, strict=True)))
        if metadata is not None and kind is not dict:
            set_layer_versions(mapping, metadata)
        return mapping

    return build


_BUILDERS: dict[str, Callable[..., Any]] = {
    **{kind.__name__: kind for kind in (tuple, set, frozenset, bytes, deque, torch.Size)},
    **{kind.__name__: _mapping(kind) for kind in (dict, Counter, OrderedDict)},
    "device": torch.device,
    "tensordict": TensorDict,
    "array": lambda tensor, is_scalar: tensor.numpy()[()] if is_scalar else tensor.numpy(),
}
