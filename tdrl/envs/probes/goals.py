"""Finding an env's functions of goals, below whatever wraps it."""

from collections.abc import Callable
from functools import partial
from itertools import takewhile
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import VectorEnv

from tdrl.envs.building.nesting import nested
from tdrl.envs.engine.flat_env import FlatEnv
from tdrl.errors import EnvError


def goal_functions(env: Any) -> tuple[Any, Any, Any]:
    """Return the outermost `compute_reward` and `compute_terminated`, and the type of goals.

    The last two are None if the env does not have them. The reward passes through the
    `RewardWrapper`s around its owner.
    """
    found = []
    for layer in nested(env):
        found.append(layer)
        if isinstance(layer, VectorEnv | FlatEnv):  # it may change what its members pay
            break

    def outermost(name: str) -> Any:
        own = (getattr(layer, name) for layer in found if hasattr(layer, name))
        return next((f for f in own if not getattr(f, "__isabstractmethod__", False)), None)

    reward, terminated = outermost("compute_reward"), outermost("compute_terminated")
    if reward is None:
        raise EnvError(
            "--her needs an env with compute_reward(achieved_goal, desired_goal, info), as in "
            "Gymnasium-Robotics, and this one has none."
        )
    around = takewhile(lambda layer: not hasattr(layer, "compute_reward"), found)
    for wrapper in reversed([each for each in around if isinstance(each, gymnasium.RewardWrapper)]):
        reward = partial(_wrapped, wrapper.reward, reward)
    space = outermost("observation_space")
    is_dict = isinstance(space, gymnasium.spaces.Dict) and "achieved_goal" in space.spaces
    return reward, terminated, space["achieved_goal"].dtype if is_dict else None


def _wrapped(change: Callable[[Any], Any], reward: Callable[..., Any], *goals: Any) -> Any:
    return change(np.asarray(reward(*goals))[()])
