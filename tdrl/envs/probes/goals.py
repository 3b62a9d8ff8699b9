"""Finding an env's functions of goals, below whatever wraps it."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import takewhile
from typing import Any

import gymnasium
import numpy as np
from torchrl.envs import EnvBase

from tdrl.envs.simulators.adapters import Simulator
from tdrl.envs.stock.progress import layers
from tdrl.errors import EnvError
from tdrl.internals.envs import wrapped_env


def goal_functions(env: Simulator | EnvBase) -> tuple[Any, Any, Any]:
    """Return the outermost `compute_reward` and `compute_terminated`, and the type of goals.

    The last two are None if the env does not have them. The reward passes through the
    `RewardWrapper`s around its owner.

    Raises:
        EnvError: If it has no `compute_reward`.
    """
    found = list(_outside_in(env))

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


def _outside_in(env: Any) -> Iterator[Any]:
    if isinstance(env, Simulator):
        yield from _outside_in(env.env)
    elif isinstance(env, EnvBase):
        base = layers(env)[-1]
        yield base
        if (inner := wrapped_env(base)) is not None and inner is not base:
            yield from _outside_in(inner)
    else:
        yield env
        if isinstance(env, gymnasium.Wrapper):
            yield from _outside_in(env.env)
