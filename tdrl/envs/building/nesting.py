"""What is inside an env: its wrappers, and the simulators at the bottom."""

from collections.abc import Iterator
from typing import Any

import gymnasium
from gymnasium import vector
from torchrl.envs import EnvBase, TransformedEnv

from tdrl.envs.engine.flat_env import FlatEnv
from tdrl.envs.simulators.adapters import Simulator
from tdrl.envs.simulators.foreign_batches import ForeignBatch, is_dummy_vec_env, is_vec_env
from tdrl.internals.envs import wrapped_env


def nested(env: Any) -> Iterator[Any]:
    """Yield an env and all that it wraps, from the outside in. Of several members, the first."""
    yield env
    for part in _parts(env)[:1]:
        yield from nested(part)


def cores(env: Any) -> list[int]:
    """Return the identity of each simulator at the bottom of an env, in this process."""
    if parts := _parts(env):
        return [core for part in parts for core in cores(part)]
    if isinstance(env, EnvBase):
        return [] if isinstance(env, FlatEnv) else [id(env)]
    data = getattr(env, "data", None)  # a shallow copy of a MuJoCo env keeps the original's
    physics = data if type(data).__name__ == "MjData" else getattr(env, "physics", None)
    is_mujoco = type(physics).__name__ == "MjData" or hasattr(physics, "named")
    return [id(physics if is_mujoco else getattr(env, "unwrapped", env))]


def share_a_simulator(*envs: Any) -> bool:
    """Tell whether stepping one of these envs, or one of their members, would move another."""
    found = [core for env in envs for core in cores(env)]
    return len(set(found)) < len(found)


def _parts(env: Any) -> list[Any]:
    if isinstance(env, Simulator | gymnasium.Wrapper | vector.VectorWrapper | ForeignBatch):
        return [env.env]
    if isinstance(env, vector.SyncVectorEnv) or is_dummy_vec_env(env):
        return list(env.envs)
    if is_vec_env(env) and "venv" in vars(env):
        return [env.venv]
    if isinstance(env, TransformedEnv):
        return [env.base_env]
    if isinstance(env, FlatEnv):
        return env.episodes.batch.envs
    inner = wrapped_env(env) if isinstance(env, EnvBase) else None
    return [] if inner is None else [inner]
