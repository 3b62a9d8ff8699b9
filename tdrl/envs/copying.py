"""Copies of an env that keep what was changed in it after it was built."""

import copy
import re
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import gymnasium
import numpy as np
from gymnasium import vector
from gymnasium.utils import EzPickle
from torch.nn.parameter import is_lazy
from torchrl.envs import EnvBase

from tdrl.envs.nesting import nested
from tdrl.envs.pool import is_pool, reseeded
from tdrl.errors import log

_FOR_RENDERING = re.compile("screen|clock|surf|viewer|window|render")
_settings_of_workers: WeakKeyDictionary[Any, list[dict[str, Any]]] = WeakKeyDictionary()


def copy_env(env: Any) -> Any:
    """Return an independent copy of an env of any kind, with its wrappers."""
    return copy.deepcopy(env, _copies_of_parts(env))


def members_of(env: vector.AsyncVectorEnv[Any, Any]) -> list[Callable[[], Any]]:
    """Return functions that build the members in this process, with what `set_attr` has set."""
    if env not in _settings_of_workers and not env.closed:
        _settings_of_workers[env] = _ask_workers(env)
    settings = _settings_of_workers.get(env) or [{}] * env.num_envs
    return [partial(_build, *pair) for pair in zip(env.env_fns, settings, strict=True)]


def _copies_of_parts(env: Any) -> dict[int, Any]:
    """Copy the parts that `deepcopy` refuses or gets wrong, as its memo."""
    memo: dict[int, Any] = {}
    for layer in nested(env):
        if isinstance(layer, EnvBase):  # before a first reset, CatFrames has such buffers
            lazy: Any = filter(is_lazy, layer.buffers())
            memo |= {id(old): type(old)(device=old.device, dtype=old.dtype) for old in lazy}
        elif isinstance(layer, vector.SyncVectorEnv):
            return memo | {id(member): copy_env(member) for member in layer.envs}
        elif isinstance(layer, vector.VectorEnv) and layer is layer.unwrapped:
            memo[id(layer)] = _copy_vector(layer)
        elif isinstance(layer, EzPickle):
            memo[id(layer)] = _copy_attributes(layer)
    return memo


def _copy_vector(env: Any) -> Any:
    if is_pool(env):
        return reseeded(env)
    if isinstance(env, vector.AsyncVectorEnv):
        return vector.SyncVectorEnv(members_of(env), autoreset_mode=env.autoreset_mode)
    try:
        return _copy_attributes(env) if isinstance(env, EzPickle) else copy.deepcopy(env)
    except Exception:
        if env.spec is None:
            raise
    return _with_settings_of(env, gymnasium.make_vec(env.spec).unwrapped)


def _copy_attributes(env: Any) -> Any:
    """`EzPickle` would build the env again from its constructor's arguments."""
    twin = object.__new__(type(env))
    with suppress(Exception):
        vars(twin).update(copy.deepcopy(vars(env), {id(env): twin}))
        return twin
    log.warning(
        f"A {type(env).__name__} can be copied only by building it again. The copies get its "
        "numbers and arrays, but no change inside its simulator: make those in a factory."
    )
    return _with_settings_of(env, copy.deepcopy(env))


def _with_settings_of(env: Any, twin: Any) -> Any:
    for name, value in vars(env).items():
        if _is_plain(value):
            vars(twin)[name] = copy.deepcopy(value)
        elif _is_model(value):
            _copy_model(value, getattr(twin, name))
    return twin


def _ask_workers(env: Any) -> list[dict[str, Any]]:
    # A worker dies of a request that it cannot answer, so it is asked only for plain values.
    example = env.env_fns[0]()
    names = {name for layer in nested(example) for name in _plain_names(layer)}
    added = set().union(*env.call("__dir__")) - set(dir(example))
    example.close()
    settings: list[dict[str, Any]] = [{} for _ in range(env.num_envs)]
    for name in sorted(names | added):
        if all(env.call("has_wrapper_attr", name)):
            for own, value in zip(settings, env.get_attr(name), strict=True):
                own[name] = value
    return settings


def _plain_names(layer: Any) -> set[str]:
    classes = reversed(type(layer).__mro__)
    values = {key: value for owner in (*classes, layer) for key, value in vars(owner).items()}
    return {
        name
        for name, value in values.items()
        if not name.startswith("__") and not hasattr(gymnasium.Env, name)
        if _is_model(value) or _is_plain(value)
        if value is not None or not (name.startswith("_") or _FOR_RENDERING.search(name))
    }


def _build(factory: Callable[[], Any], settings: dict[str, Any]) -> Any:
    env = factory()
    for name, value in settings.items():
        if _is_model(value):
            _copy_model(value, env.get_wrapper_attr(name))
        else:
            env.set_wrapper_attr(name, copy.deepcopy(value))
    return env


def _is_plain(value: Any) -> bool:
    if isinstance(value, list | tuple | dict):
        return all(map(_is_plain, value.values() if isinstance(value, dict) else value))
    return isinstance(value, int | float | str | np.generic | np.ndarray | None)


def _is_model(value: Any) -> bool:
    return type(value).__name__ == "MjModel"  # by name: importing it would load MuJoCo


def _copy_model(source: Any, target: Any) -> None:
    """In place, since the env's data and renderer refer to `target`."""
    for given, own in ((source, target), (source.opt, target.opt)):
        for name in dir(given):
            value = getattr(given, name)
            if isinstance(value, np.ndarray) and value.shape == getattr(own, name).shape:
                with suppress(ValueError):  # some are read-only
                    getattr(own, name)[...] = value
            elif own is not target and isinstance(value, int | float):
                setattr(own, name, value)
