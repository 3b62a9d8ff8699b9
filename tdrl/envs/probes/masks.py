"""Action masks that a simulator gives beside its observation."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from tdrl.envs.building.factory import SimulatorFactory
from tdrl.envs.building.nesting import nested
from tdrl.envs.simulators.adapters import Simulator
from tdrl.randomness import GlobalRandomState
from tdrl.spaces import MASK, Feature, Spaces


def with_side_masks(spaces: Spaces, first: Simulator, factory: SimulatorFactory) -> Spaces:
    """Return the spaces with the masks of an `action_masks()` method or of `info`, if any."""
    if spaces.masks or spaces.action.kind == "continuous":
        return spaces
    if first.mask_method() is not None:
        return _with_masks(spaces, "method")
    if first.may_hide_masks and _info_has_mask(first, factory):
        return _with_masks(spaces, "info")
    return spaces


def with_vector_masks(spaces: Spaces, env: Any) -> Spaces:
    """Return what `with_side_masks` does, for a Gymnasium vector env. That may reset it."""
    if spaces.masks or spaces.action.kind == "continuous":
        return spaces
    if _vector_method(env):
        return _with_masks(spaces, "method")
    with suppress(Exception), GlobalRandomState().forked(0):
        if MASK in env.reset()[1]:
            return _with_masks(spaces, "info")
    return spaces


def _with_masks(spaces: Spaces, source: str) -> Spaces:
    paths: list[Any] = [(agent, MASK) for agent in spaces.agents] or [(MASK,)]
    masks = tuple(Feature(path, (spaces.action.mask_size,)) for path in paths)
    return replace(spaces, masks=masks, mask_source=source)


def vector_mask(env: Any, spaces: Spaces, info: Mapping[str, Any]) -> Any:
    """Return the masks that a vector env gives beside its observations, or None."""
    return info.get(MASK) if spaces.mask_source == "info" else _vector_method(env)()


def _vector_method(env: Any) -> Any:
    batches = (layer for layer in nested(env) if hasattr(layer, "num_envs"))
    own = (getattr(batch, "action_masks", None) for batch in batches)
    method, base = next(filter(callable, own), None), env.unwrapped
    is_loop = isinstance(base, SyncVectorEnv | AsyncVectorEnv)
    if method is None and is_loop and all(base.call("has_wrapper_attr", "action_masks")):
        return lambda: np.array(base.call("action_masks"))
    return method


def present_mask(simulator: Simulator, spaces: Spaces, raw: Any, over: bool = False) -> np.ndarray:
    """Return the actions that are allowed now, as [choices] or [agents, choices].

    `raw` is what the simulator has just observed. A mask of the wrong size is a `ValueError`, and
    so is a missing one, unless the episode is `over`.
    """
    if spaces.mask_source == "observation":
        return spaces.flatten(raw, spaces.masks) != 0
    given = _given_mask(simulator, spaces)
    if given is None and not over:
        raise ValueError(f"it gave no {MASK}, as it did before")
    return spaces.encode_mask(given)


def _given_mask(simulator: Simulator, spaces: Spaces) -> Any:
    if spaces.mask_source == "method":
        method = simulator.mask_method()
        return method and method()
    info = simulator.info
    if not spaces.agents:
        return info.get(MASK) if isinstance(info, Mapping) else None
    return {a: info[a][MASK] for a in spaces.agents if MASK in info.get(a, ())} or None


def _info_has_mask(first: Simulator, factory: SimulatorFactory) -> bool:
    """No space declares `info`, so an env has to be reset: a spare one, if there can be one."""

    def shows_mask(simulator: Simulator) -> bool:
        simulator.reset(0)
        return _given_mask(simulator, simulator.spaces) is not None

    if (found := factory.try_spare(first, shows_mask)) is None:
        with GlobalRandomState().forked(0), suppress(Exception):
            found = shows_mask(first)
    return bool(found)
