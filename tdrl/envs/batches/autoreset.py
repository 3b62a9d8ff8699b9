"""How a Gymnasium vector env resets its members, and how to reset only some of them."""

import inspect
from typing import Any

import numpy as np
from gymnasium import vector
from gymnasium.vector import AutoresetMode
from gymnasium.wrappers.vector import NormalizeObservation, NormalizeReward

from tdrl.envs.building.nesting import nested
from tdrl.envs.simulators.pool import is_pool
from tdrl.errors import EnvError


def autoreset_mode(env: Any) -> AutoresetMode:
    """Return the mode that a vector env declares, or else Gymnasium's default, next-step."""
    base = env.unwrapped
    size = base.config["batch_size"] if is_pool(base) else vars(base).get("batch_size")
    if isinstance(size, int) and 0 < size < env.num_envs:
        raise EnvError("The vector env answers for some envs at a time. Leave out its batch_size.")
    declared = env.metadata.get("autoreset_mode")
    if not declared or env.metadata is vector.VectorEnv.metadata:  # ALE writes to that shared dict
        declared = getattr(base, "autoreset_mode", None) or declared
    return AutoresetMode(declared or AutoresetMode.NEXT_STEP)


def declares_mode(env: Any) -> bool:
    """Tell whether `autoreset_mode` is what the env itself says, and no guess."""
    in_metadata = env.metadata is not vector.VectorEnv.metadata and "autoreset_mode" in env.metadata
    return in_metadata or is_pool(env.unwrapped) or hasattr(env.unwrapped, "autoreset_mode")


def can_reset_some(env: Any) -> bool:
    """Tell whether a vector env and all of its wrappers are known to follow a `reset_mask`.

    Nothing declares that, and an env that ignores the mask restarts every episode unnoticed. So it
    counts only in the mode that depends on it, and for code that names it.
    """
    if autoreset_mode(env) is AutoresetMode.DISABLED:
        return True
    *wrappers, base = (layer for layer in nested(env) if isinstance(layer, vector.VectorEnv))
    if is_pool(base):  # it answers with only those rows, which a wrapper does not expect
        return not wrappers
    known = isinstance(base, vector.SyncVectorEnv | vector.AsyncVectorEnv) or _is_cartpole(base)
    return (known or _names_mask(base)) and all(map(_passes_mask, wrappers))


def reset_some(env: Any, mask: np.ndarray) -> Any:
    """Reset the envs that `mask` marks. Return observations and info, void in other rows."""
    base = env.unwrapped
    if _is_cartpole(base):  # Gymnasium's own vector env ignores the mask
        before = {name: getattr(base, name) for name in ("state", "steps", "prev_done")}
        result = env.reset(options={"reset_mask": mask})
        for name, old in before.items():
            setattr(base, name, np.where(mask, getattr(base, name), old))
        return result
    observation, info = env.reset(options={"reset_mask": mask})
    if not is_pool(base):
        return observation, info
    rows = np.maximum(mask.cumsum() - 1, 0)
    if isinstance(observation, dict):
        return {key: value[rows] for key, value in observation.items()}, {}
    return observation[rows], {}


def _is_cartpole(env: Any) -> bool:
    kind = type(env)
    return kind.__name__ == "CartPoleVectorEnv" and kind.__module__.startswith("gymnasium.")


def _names_mask(env: Any) -> bool:
    code = getattr(inspect.unwrap(type(env).reset), "__code__", None)
    return code is not None and "reset_mask" in code.co_consts


def _passes_mask(wrapper: Any) -> bool:
    if isinstance(wrapper, NormalizeObservation | NormalizeReward):
        return False
    methods = type(wrapper).reset, type(wrapper).step
    return all(m.__module__.startswith("gymnasium.") for m in methods) or _names_mask(wrapper)
