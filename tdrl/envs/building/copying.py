"""Copies of an env that keep what was changed in it after it was built."""

import copy
import re
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import gymnasium
import numpy as np
from gymnasium import vector
from gymnasium.utils import EzPickle
from torch.nn.parameter import is_lazy
from torchrl.envs import EnvBase

from tdrl.envs.building.nesting import nested
from tdrl.envs.simulators.foreign_batches import is_dummy_vec_env, is_vec_env
from tdrl.envs.simulators.pool import is_pool, reseeded
from tdrl.errors import EnvError
from tdrl.randomness import GlobalRandomState

_FOR_RENDERING = re.compile("screen|clock|surf|viewer|window|render")
_settings_of_workers: WeakKeyDictionary[Any, list[dict[str, Any]]] = WeakKeyDictionary()
_compared: WeakSet[Any] = WeakSet()  # only once, since by a later copy it may be in training
_SAMPLE_STEPS = 50


def members_of(env: vector.AsyncVectorEnv[Any, Any]) -> list[Callable[[], Any]]:
    """Return functions that build the members in this process, with what `set_attr` has set."""
    if env not in _settings_of_workers and not env.closed:
        _settings_of_workers[env] = _ask_workers(env)
    settings = _settings_of_workers.get(env) or [{}] * env.num_envs
    return [partial(_build, *pair) for pair in zip(env.env_fns, settings, strict=True)]


def checked_members_of(env: vector.AsyncVectorEnv[Any, Any]) -> list[Callable[[], Any]]:
    """Return `members_of(env)`, unless they lack a change. The trial may end its workers."""
    members = members_of(env)
    if not env.closed:
        _require_alike(
            env, lambda: vector.SyncVectorEnv(members, autoreset_mode=env.autoreset_mode)
        )
    return members


def sample_episode(env: Any) -> list[float]:
    """Return the observations and rewards at the start of a fixed episode of a Gymnasium env."""
    actions = copy.deepcopy(env.action_space)
    actions.seed(0)

    def flat(observation: Any) -> list[float]:
        numbers = np.asarray(gymnasium.spaces.flatten(env.observation_space, observation), float)
        return [float(part.sum()) for part in np.array_split(numbers, min(numbers.size, 64))]

    with GlobalRandomState().forked(0):
        seen = flat(env.reset(seed=0)[0])
        for _ in range(_SAMPLE_STEPS):
            observation, reward, *_, terminated, truncated, _ = env.step(actions.sample())
            seen += [*flat(observation), *np.ravel(reward).tolist(), float(np.sum(terminated))]
            if np.any(terminated) or np.any(truncated):
                break
    return seen


def _require_alike(env: Any, rebuild: Callable[[], Any]) -> None:
    """Refuse an env that plays otherwise than the copies which its constructor gives."""
    if env in _compared:
        return

    def alike(first: list[float], second: list[float]) -> bool:
        return len(first) == len(second) and np.allclose(first, second, 1e-5, 1e-5)

    twin, differs = rebuild(), False
    with suppress(Exception):  # the env's faults are reported where it is really used
        theirs, own = sample_episode(twin), sample_episode(env)
        differs = not alike(own, theirs) and alike(own, sample_episode(env))
    twin.close()
    if differs:
        raise EnvError(
            f"This {type(env).__name__} was changed after it was built, in a way that its copies "
            "would lack. Make the change inside the function that builds each single env"
        )
    _compared.add(env)


def copy_env(env: Any) -> Any:
    """Return an independent copy of an env of any kind, with its wrappers."""
    memo: dict[int, Any] = {}  # copies of the parts that `deepcopy` refuses or gets wrong
    for layer in nested(env):
        if is_vec_env(layer):
            memo[id(layer)] = _copy_vec_env(layer)
            break
        if isinstance(layer, EnvBase):  # before a first reset, CatFrames has such buffers
            lazy: Any = filter(is_lazy, layer.buffers())
            memo |= {id(old): type(old)(device=old.device, dtype=old.dtype) for old in lazy}
        elif isinstance(layer, vector.SyncVectorEnv):
            memo |= {id(member): copy_env(member) for member in layer.envs}
            break
        elif isinstance(layer, vector.VectorEnv) and layer is layer.unwrapped:
            memo[id(layer)] = _copy_vector(layer)
        elif isinstance(layer, EzPickle):
            memo[id(layer)] = _copy_attributes(layer)
    return copy.deepcopy(env, memo)


def _copy_vec_env(env: Any) -> Any:
    """`VecNormalize` leaves its env out of a copy, and a copy of a pipe would close the pipe."""
    state, twin = dict(vars(env)), object.__new__(type(env))
    if "remotes" in state:
        raise EnvError("its members are in other processes")
    if "class_attributes" in state:  # a wrapper, which cannot look up anything without them
        vars(twin)["class_attributes"] = state.pop("class_attributes")
    inner = env.envs if is_dummy_vec_env(env) else [state["venv"]] if "venv" in state else []
    vars(twin).update(copy.deepcopy(state, {id(part): copy_env(part) for part in inner}))
    return twin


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
    return _rebuilt(env, lambda: gymnasium.make_vec(env.spec).unwrapped)


def _copy_attributes(env: Any) -> Any:
    """`EzPickle` would build the env again from its constructor's arguments."""
    twin = object.__new__(type(env))
    with suppress(Exception):
        vars(twin).update(copy.deepcopy(vars(env), {id(env): twin}))
        return twin
    return _rebuilt(env, lambda: copy.deepcopy(env))


def _rebuilt(env: Any, build: Callable[[], Any]) -> Any:
    """Build it again and give it the plain attributes, which must be all that was changed."""

    def twin() -> Any:
        made = build()
        for name, value in vars(env).items():
            if _is_plain(value):
                vars(made)[name] = copy.deepcopy(value)
            elif _is_model(value):
                _copy_model(value, getattr(made, name))
        return made

    _require_alike(env, twin)
    return twin()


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
