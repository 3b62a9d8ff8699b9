"""Reading the action spaces of Gymnasium, dm_env and TorchRL."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import dm_env
import numpy as np
from gymnasium import spaces as gym_spaces
from torchrl import data
from torchrl.envs import EnvBase, TransformedEnv

from tdrl.errors import EnvError
from tdrl.spaces import ActionSpace, Leaf, Spaces

MAX_DEPTH = 32
_SUPPORTED = (
    "tdrl takes a Box, a Discrete, a MultiDiscrete or a MultiBinary, and Dicts and Tuples of them."
)
_Range = tuple[Leaf, Any, Any]
"""An array, with the least and the greatest values of its elements."""


def read_actions(space: Any) -> ActionSpace:
    """Describe the action space or spec of one env or agent. Keys are taken in sorted order."""
    ranges = list(_ranges(space, Leaf()))
    leaf, low, high = ranges[0]
    if leaf.path or (leaf.is_box and not leaf.dtype.startswith("float")):
        return ActionSpace.of_leaves(ranges)
    if leaf.is_discrete:
        return ActionSpace((), "int64", choices=int(high - low) + 1, start=int(low))
    if leaf.is_box:
        return ActionSpace(leaf.shape, leaf.dtype, leaf.row(low), leaf.row(high))
    return ActionSpace(leaf.shape, leaf.dtype, parts=leaf.row(high - low + 1), starts=leaf.row(low))


def torchrl_actions(env: EnvBase) -> ActionSpace:
    """Describe one env's actions. If it has several keys, those are the paths of the leaves."""
    if len(env.action_keys) > 1:
        return read_actions(env.full_action_spec_unbatched)
    spec, base = env.action_spec_unbatched, env
    while isinstance(base, TransformedEnv):
        base = base.base_env
    own = vars(base).get("spaces")  # a stock batch would ask its members for an attribute
    # Under transforms, one of our envs has a spec that does not show its choices and integers.
    is_ours = isinstance(own, Spaces) and (own.action.mixed or own.action.whole)
    if is_ours and own and spec.to("cpu") == own.action_spec().to("cpu"):
        return own.action.flattened()
    return read_actions(spec)


def _ranges(space: Any, place: Leaf) -> Iterator[_Range]:
    if len(place.path) > MAX_DEPTH:
        raise EnvError(f"The env's action is nested deeper than {MAX_DEPTH} levels.")
    is_tuple = isinstance(space, gym_spaces.Tuple | list | tuple)
    if not (is_tuple or isinstance(space, Mapping | data.Composite)):
        shape, dtype, is_box, low, high = _array(space, place.name)
        if 0 in shape:
            raise EnvError(f"The env's {place.name} is empty. Take it out of the action space.")
        dtype = np.dtype(dtype).name
        yield replace(place, shape=tuple(map(int, shape)), dtype=dtype, is_box=is_box), low, high
        return
    inner = dict(enumerate(space) if is_tuple else space.items())
    if not inner:
        raise EnvError(f"The env's {place.name} is empty. Take it out of the action space.")
    if not (all(type(key) is int for key in inner) or all(type(key) is str for key in inner)):
        raise EnvError(f"The keys of the env's {place.name} must be all strings or all integers.")
    for key in sorted(inner):
        yield from _ranges(inner[key], Leaf((*place.path, key), (*place.in_tuple, is_tuple)))


def _array(space: Any, name: str) -> tuple[Any, Any, bool, Any, Any]:
    """Return an array's shape and type, whether it is a box, and its least and greatest values."""
    kind = type(space)
    if isinstance(space, gym_spaces.Box):
        return space.shape, space.dtype, True, space.low, space.high
    if isinstance(space, gym_spaces.Discrete):
        return (), space.dtype, False, int(space.start), int(space.start) + int(space.n) - 1
    if isinstance(space, gym_spaces.MultiDiscrete):
        return space.shape, space.dtype, False, space.start, space.start + (space.nvec - 1)
    if isinstance(space, gym_spaces.MultiBinary):
        return space.shape, space.dtype, False, 0, 1
    if isinstance(space, dm_env.specs.DiscreteArray):
        return (), space.dtype, False, 0, int(space.num_values) - 1
    if isinstance(space, dm_env.specs.Array) and space.dtype.kind in "biuf":
        low, high = getattr(space, "minimum", -np.inf), getattr(space, "maximum", np.inf)
        return space.shape, space.dtype, True, low, high
    if (kind is data.OneHot and space.ndim == 1) or (
        kind is data.Categorical and space.shape.numel() == 1
    ):
        return (), "int64", False, 0, int(space.n) - 1
    if kind is data.MultiOneHot and space.ndim == 1:
        return (len(space.nvec),), "int64", False, 0, np.array(space.nvec) - 1
    if kind in (data.Categorical, data.MultiCategorical, data.Binary):
        counts = space.nvec.cpu().numpy() if kind is data.MultiCategorical else space.space.n
        return space.shape, "int64", False, 0, 1 if kind is data.Binary else counts - 1
    if isinstance(space, data.Bounded | data.Unbounded):
        dtype, box = space.zero().cpu().numpy().dtype, space.space
        return space.shape, dtype, True, box.low.cpu().numpy(), box.high.cpu().numpy()
    raise EnvError(f"The env's {name} is a {kind.__name__}; {_SUPPORTED}")
