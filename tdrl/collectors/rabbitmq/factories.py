"""The functions that build a worker's env and policy: naming them, and calling them."""

import inspect
import json
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import nn
from torchrl.envs import EnvBase, InitTracker, SerialEnv, TransformedEnv

from tdrl.envs.building.registry import import_function
from tdrl.errors import BrokerError
from tdrl.modules import Explorer
from tdrl.spaces import Spaces

Factory = str | Callable[..., Any]
"""A function or class, or its name as `module:function`."""


def importable_name(factory: Factory) -> tuple[str, dict[str, Any]] | None:
    """Return the name and keyword arguments by which another process can call `factory`.

    The result is None for what has no such name: a lambda, a closure, a function of the main
    script, an `EnvCreator`, or a `partial` with other arguments than JSON values by keyword.
    """
    if isinstance(factory, str):
        return factory, {}
    kwargs: dict[str, Any] = {}
    if isinstance(factory, partial) and not factory.args:
        kwargs, factory = factory.keywords, factory.func
    module, name = getattr(factory, "__module__", ""), getattr(factory, "__qualname__", "")
    if module != "__main__" and getattr(sys.modules.get(module), name, None) is factory:
        with suppress(TypeError, ValueError):
            if json.loads(json.dumps(kwargs, allow_nan=False)) == kwargs:
                return f"{module}:{name}", dict(kwargs)
    return None


def build_policy(factory: Factory, env: EnvBase) -> nn.Module:
    """Call a policy's factory: with the env, or like TorchRL's without it if it takes nothing."""
    function = import_function(factory) if isinstance(factory, str) else factory
    takes_env = not isinstance(function, partial) or not _can_call(function)
    policy = function(env) if takes_env and _can_call(function, env) else function()
    if not isinstance(policy, nn.Module):
        raise BrokerError(f"The policy's factory has to return a module, not {policy!r:.80}.")
    return policy


def build_as_given(factory: Factory, kwargs: Mapping[str, Any]) -> EnvBase | None:
    """Return what the factory builds if that is a TorchRL env, and otherwise None."""
    function = import_function(factory) if isinstance(factory, str) else factory
    other_class = isinstance(function, type) and not issubclass(function, EnvBase)
    if other_class or isinstance(function, EnvBase) or not _can_call(function, **kwargs):
        return None
    env = function(**kwargs)
    if isinstance(env, EnvBase):
        return env
    getattr(env, "close", lambda: None)()
    return None


def as_batch(env: EnvBase, build: Callable[[], Any], num_envs: int, track_init: bool) -> EnvBase:
    """Make a TorchRL env the batch of envs that a worker steps.

    Args:
        env: What `build` has returned. If it is a batch already, it keeps its own size.
        track_init: Whether to add `is_init`, if the env lacks it.
    """
    spaces = getattr(env, "spaces", None)
    if not env.batch_size:
        env.close()
        env = SerialEnv(num_envs, build)
        if isinstance(spaces, Spaces):  # for a policy's factory
            env.spaces = spaces
    elif num_envs not in (1, env.batch_size.numel()):
        raise BrokerError(
            f"The factory builds {env.batch_size.numel()} envs, and num_envs is {num_envs}. "
            "Leave out num_envs."
        )
    if track_init and "is_init" not in env.observation_spec:
        env = TransformedEnv(env, InitTracker(), auto_unwrap=False)
    return env


def suits(policy: nn.Module | None, env: EnvBase) -> bool:
    """Tell whether the policy fits the env as it is, without the flattening of `make_env`."""
    if isinstance(policy, Explorer):
        return has_spaces(env, policy.policy.spaces)
    observed = env.observation_spec.get("observation", None)
    flat = observed is not None and observed.dtype == torch.float32
    return flat or "observation" not in getattr(policy, "in_keys", ())


def has_spaces(env: EnvBase, spaces: Spaces) -> bool:
    """Tell whether the env has these observations and actions, by key, shape and dtype."""
    batch = tuple(env.batch_size)
    wanted = {**dict(spaces.observation_spec(batch).items()), "action": spaces.action_spec(batch)}
    found = {**dict(env.observation_spec.items()), **dict(env.full_action_spec.items())}
    return all(
        key in found and (found[key].shape, found[key].dtype) == (spec.shape, spec.dtype)
        for key, spec in wanted.items()
    )


def _can_call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> bool:
    try:
        inspect.signature(function).bind(*args, **kwargs)
    except TypeError:
        return False
    return True
