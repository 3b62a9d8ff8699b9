"""From a name, a factory or an instance to single simulators."""

import copy
import inspect
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import dm_env
import gymnasium
from gymnasium import vector
from torch.nn.parameter import is_lazy
from torchrl.envs import EnvBase, ParallelEnv, SerialEnv

from tdrl.envs.agents import ParallelSimulator
from tdrl.envs.registry import factory_of
from tdrl.envs.simulators import DmEnvSimulator, GymnasiumSimulator, Simulator, TorchRLSimulator
from tdrl.errors import EnvError

EnvSource = Any
"""A name, a function or class that builds an env, or an env."""


def is_env(source: object) -> bool:
    """Tell whether `source` is an env that is already built, and not a name or a factory."""
    kinds = gymnasium.Env | vector.VectorEnv | dm_env.Environment | EnvBase | Simulator
    is_class = isinstance(source, type)
    return isinstance(source, kinds) or (not is_class and hasattr(source, "possible_agents"))


def name_of(source: EnvSource) -> str:
    """Return the name under which a run records its env. An object's cannot be built from."""
    if isinstance(source, str):
        return source
    named = type(getattr(source, "unwrapped", source)) if is_env(source) else source
    return f"object:{getattr(named, '__name__', type(named).__name__)}"


def make_simulator(
    source: EnvSource, seed: int, render: bool = False, kwargs: Mapping[str, Any] | None = None
) -> Simulator:
    """Build one simulator. The arguments are those of `SimulatorFactory` and its `take`."""
    return SimulatorFactory(source, kwargs, render).take(seed)


class SimulatorFactory:
    """Makes simulators one by one: new ones, the members of a vector env, or copies of an instance.

    Args:
        source: A name, a function or class that builds an env, or an env.
        kwargs: Arguments for the function or class.
        render: Whether to ask for `render_mode="rgb_array"`.
        copies_only: Whether to leave an instance untouched. Otherwise it is the first simulator.
    """

    def __init__(
        self,
        source: EnvSource,
        kwargs: Mapping[str, Any] | None = None,
        render: bool = False,
        copies_only: bool = False,
    ) -> None:
        self._source = factory_of(source) if isinstance(source, str) else source
        self._kwargs, self._render = dict(kwargs or {}), render
        self.is_instance = is_env(self._source)
        if not self.is_instance and not callable(self._source):
            raise EnvError(f"Give an env, its name, or a function that builds one; not {source!r}.")
        if self.is_instance and kwargs:
            raise EnvError("The env is already built, so it takes no --env-kwargs.")
        self._used = copies_only
        self._ready: list[Callable[[], Any]] = []
        self.members = 0
        """How many envs the source has, if it has turned out to be a vector env."""

    def take(self, seed: int) -> Simulator:
        """Return the next simulator. A function that has a `seed` parameter is given `seed`."""
        made = self.take_any(seed)
        if not isinstance(made, Simulator):
            raise EnvError("The env is a batch with no members, so no single env of it can render.")
        return made

    def take_any(self, seed: int) -> Simulator | EnvBase:
        """Return the next simulator, or a whole batched `EnvBase` if that has no member envs."""
        if not self._ready:
            made = self._source if self.is_instance else self._build(seed)
            members = _members(made, copies=self.is_instance and self._used)
            self.members = len(members) if _is_vector(made) else 0
            self._ready, self._used = members, True
        env = self._ready.pop(0)()
        if not _is_native(env):
            return _adapt(env)
        if self._ready:
            raise EnvError("The env is a batch of batches. Give one batch, or single envs.")
        return env

    def _build(self, seed: int) -> Any:
        accepted = inspect.signature(self._source).parameters
        offered = {"seed": seed} | ({"render_mode": "rgb_array"} if self._render else {})
        arguments = {key: value for key, value in offered.items() if key in accepted}
        if self._render and any(p.kind is p.VAR_KEYWORD for p in accepted.values()):
            with suppress(TypeError):  # it may hand its arguments on to an env that renders
                return self._source(**arguments | {"render_mode": "rgb_array"} | self._kwargs)
        try:
            return self._source(**arguments | self._kwargs)
        except TypeError as error:
            if not self._kwargs and "required" not in str(error):
                raise
            raise EnvError(f"The env's arguments do not fit (--env-kwargs): {error}.") from error


class Supply(SimulatorFactory):
    """Another name for `SimulatorFactory`."""


def _is_vector(env: object) -> bool:
    return isinstance(env, vector.VectorEnv | SerialEnv | ParallelEnv)


def _is_native(env: object) -> bool:
    return isinstance(env, EnvBase) and bool(env.batch_size)


def _members(env: Any, copies: bool) -> list[Callable[[], Any]]:
    """A vector env's own stepping is left out, and with it every autoreset mode."""
    if isinstance(env, vector.SyncVectorEnv) or not _is_vector(env):
        singles = env.envs if _is_vector(env) else [env]
        return [lambda e=e: _copy(e) if copies else e for e in singles]  # type: ignore[misc]
    if isinstance(env, vector.AsyncVectorEnv):
        env.close()
        return list(env.env_fns)
    if isinstance(env, vector.VectorWrapper):
        raise EnvError(
            f"tdrl steps a vector env's members itself, which would leave out its "
            f"{type(env).__name__}. Wrap each member in its place."
        )
    if isinstance(env, vector.VectorEnv) and env.spec is not None and env.spec.entry_point:
        own = {
            k: v for k, v in env.spec.kwargs.items() if k not in ("vectorization_mode", "num_envs")
        }
        name = env.spec.id
        return [lambda: gymnasium.make(name, **own)] * env.num_envs
    if isinstance(env, SerialEnv | ParallelEnv):
        pairs = zip(env.create_env_fn, env.create_env_kwargs, strict=True)
        return [lambda f=f, k=k: f(**k) for f, k in pairs]  # type: ignore[misc]
    raise EnvError(
        f"A {type(env).__name__} is a batch that cannot be taken apart. Give a single env, a "
        "SyncVectorEnv, an AsyncVectorEnv or a batched TorchRL EnvBase."
    )


def _copy(env: Any) -> Any:
    # Until its first reset, a transform such as CatFrames has buffers that deepcopy refuses.
    lazy: Any = filter(is_lazy, env.buffers()) if isinstance(env, EnvBase) else ()
    blanks = {id(old): type(old)(device=old.device, dtype=old.dtype) for old in lazy}
    try:
        return copy.deepcopy(env, blanks)
    except Exception as error:
        raise EnvError(
            f"The env cannot be copied for evaluation or --num-envs ({error}). Give a function "
            "that builds it; or set num_envs=1 and give an eval_env."
        ) from error


def _adapt(env: object) -> Simulator:
    if isinstance(env, Simulator):
        return env
    if isinstance(env, gymnasium.Env):
        return GymnasiumSimulator(env)
    if isinstance(env, dm_env.Environment):
        return DmEnvSimulator(env)
    if isinstance(env, EnvBase):
        return TorchRLSimulator(env)
    if hasattr(env, "possible_agents"):
        return ParallelSimulator(env)
    raise EnvError(
        f"The factory returned a {type(env).__name__}. It must return a Gymnasium env, a dm_env, "
        "a TorchRL EnvBase or a PettingZoo parallel env."
    )
