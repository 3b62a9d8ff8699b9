"""Batches in the style of Isaac Lab and of Stable-Baselines3, as Gymnasium vector envs."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Box
from gymnasium.vector import AutoresetMode, VectorEnv

from tdrl.envs.engine.info import InfoRows

_BATCH_ATTRIBUTES = "num_envs", "single_observation_space", "single_action_space"


def is_gym_batch(env: object) -> bool:
    """Tell whether a `gymnasium.Env` is really a batch, as Isaac Lab's are."""
    if not isinstance(env, gymnasium.Env) or not all(map(env.has_wrapper_attr, _BATCH_ATTRIBUTES)):
        return False
    count, _, single = map(env.get_wrapper_attr, _BATCH_ATTRIBUTES)
    return bool(count > 1 or getattr(env, "action_space", None) != single)


def is_vec_env(env: object) -> bool:
    """Tell whether an env has the interface of Stable-Baselines3's `VecEnv`."""
    return hasattr(type(env), "env_method") and hasattr(type(env), "step_wait")


def is_dummy_vec_env(env: object) -> bool:
    """Tell whether an env is Stable-Baselines3's plain loop over its `envs`, and no subclass."""
    return is_vec_env(env) and type(env).__name__ == "DummyVecEnv"


def as_vector_env(env: Any) -> Any:
    """Return one of those batches as a Gymnasium vector env, and any other env as it is."""
    if is_gym_batch(env):
        return GymBatch(env)
    return VecEnvBatch(env) if is_vec_env(env) else env


class ForeignBatch(VectorEnv[Any, Any, Any]):
    """A vector env around another kind of batch, `env`."""

    def __init__(self, env: Any, mode: AutoresetMode = AutoresetMode.SAME_STEP) -> None:
        self.env, self.metadata = env, {"autoreset_mode": mode}

    def close_extras(self, **kwargs: Any) -> None:
        self.env.close()


class GymBatch(ForeignBatch):
    """A `gymnasium.Env` that is a batch. It resets in the same step, unless it says otherwise."""

    def __init__(self, env: gymnasium.Env[Any, Any]) -> None:
        super().__init__(env, env.metadata.get("autoreset_mode", AutoresetMode.SAME_STEP))
        self.num_envs, observations, actions = map(env.get_wrapper_attr, _BATCH_ATTRIBUTES)
        self.single_observation_space, self.single_action_space = observations, actions
        outer = getattr(env, "action_space", None)  # a wrapper changes only the batch's bounds
        if isinstance(outer, Box) and outer.shape == (self.num_envs, *actions.shape):
            self.single_action_space = Box(outer.low[0], outer.high[0], dtype=actions.dtype)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        return self.env.reset(seed=seed, options=options)

    def step(self, actions: Any) -> Any:
        return self.env.step(actions)


class VecEnvBatch(ForeignBatch):
    """A `VecEnv` of Stable-Baselines3, under any of its wrappers."""

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self.num_envs = env.num_envs
        self.single_observation_space = env.observation_space
        self.single_action_space = env.action_space
        if members_have(env, "num_costs"):
            self.num_costs = env.get_attr("num_costs")[0]
        if members_have(env, "action_masks"):
            self.action_masks = self._members_masks

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        if seed is not None:
            self.env.seed(seed)
        return self.env.reset(), InfoRows(self._reset_infos())

    def step(self, actions: Any) -> Any:
        """Step all envs, with Gymnasium's flags, and its keys for episodes that have ended."""
        observations, rewards, dones, infos = self.env.step(actions)
        dones, truncated = np.array(dones, bool), np.zeros(self.num_envs, bool)
        latest, ends = list(infos), dict[str, Any]()
        if ended := np.flatnonzero(dones).tolist():
            starts, ends["final_info"] = self._reset_infos(), InfoRows(infos)
            for index in ended:
                truncated[index] = infos[index].get("TimeLimit.truncated", False)
                latest[index] = starts[index]
            if all("terminal_observation" in infos[index] for index in ended):
                ends["final_obs"] = [info.get("terminal_observation") for info in infos]
        return observations, rewards, dones & ~truncated, truncated, InfoRows(latest, ends)

    def _reset_infos(self) -> list[Mapping[str, Any]]:
        base = getattr(self.env, "unwrapped", self.env)  # each wrapper has its own, which are empty
        return list(getattr(base, "reset_infos", [{}] * self.num_envs))

    def _members_masks(self) -> np.ndarray:
        return np.array(self.env.env_method("action_masks"))


def members_have(env: Any, name: str) -> bool:
    """Tell whether the members of a `VecEnv` have an attribute."""
    with suppress(Exception):  # a batch with no members often has a stub that fails, or says yes
        return bool(env.has_attr(name) and not env.has_attr("no such attribute"))
    return False
