"""From a name, a factory or an instance to single simulators."""

import inspect
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import dm_env
import gymnasium
from gymnasium import vector
from torchrl.envs import EnvBase, ParallelEnv, SerialEnv

from tdrl.envs.building.copying import checked_members_of, copy_env
from tdrl.envs.building.nesting import share_a_simulator
from tdrl.envs.building.registry import factory_of
from tdrl.envs.simulators.adapters import (
    DmEnvSimulator,
    GymnasiumSimulator,
    Simulator,
    TorchRLSimulator,
)
from tdrl.envs.simulators.agents import ParallelSimulator
from tdrl.envs.simulators.foreign_batches import (
    as_vector_env,
    is_dummy_vec_env,
    is_gym_batch,
    is_vec_env,
)
from tdrl.envs.simulators.mujoco_setup import mend_robotics, refuse_without_labmaze
from tdrl.errors import EnvError
from tdrl.randomness import GlobalRandomState

EnvSource = Any
"""A name, a function or class that builds an env, or an env."""

_VECTOR_ARGUMENTS = ("vectorization_mode", "num_envs")
ONLY_ONE = (
    "Give a function that builds a new one each time. If there can be only one, give --real for a "
    "physical plant, or --num-envs 1 for a simulator: it is then evaluated between episodes."
)


class OnlyOneError(EnvError):
    """There cannot be two independent simulators of an env. `env` is the one that there is."""

    def __init__(self, message: str, env: Any = None) -> None:
        super().__init__(message)
        self.env = env


def is_env(source: object) -> bool:
    """Tell whether `source` is an env that is already built, and not a name or a factory."""
    kinds = gymnasium.Env | vector.VectorEnv | dm_env.Environment | EnvBase | Simulator
    if isinstance(source, kinds) or is_vec_env(source):
        return True
    return not isinstance(source, type) and hasattr(source, "possible_agents")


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
        kwargs: Arguments for a function or class that builds the env.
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
        return made if isinstance(made, Simulator) else _single_version(made)

    def take_beside(self, first: Simulator, seeds: list[int]) -> list[Simulator]:
        """Return `first` and a further simulator for each seed, none of which moves another."""
        simulators, only = [first], None if self.members > 1 else first
        try:
            simulators += (self.take(seed) for seed in seeds)
        except Exception as error:
            for other in simulators[1:]:
                other.close()
            cause = error if isinstance(error, EnvError) else f"{error!r:.300}. {ONLY_ONE}"
            raise OnlyOneError(f"A second env cannot be built: {cause}", only) from error
        if share_a_simulator(*simulators):
            raise OnlyOneError(f"Several envs share one simulator. {ONLY_ONE}", only)
        return simulators

    def take_only(self, seed: int) -> Simulator:
        """Return the source's one env, of which no copy is made. One that is refused is closed."""
        made = self._source if self.is_instance else self._build(seed)
        with ExitStack() as on_failure:
            on_failure.callback(getattr(made, "close", lambda: None))
            if is_batch(made) or _has_members(made):
                raise EnvError("--real takes a single env, and this is a batch. Give its member.")
            simulator = _adapt(made)
            on_failure.pop_all()
        return simulator

    def try_spare(self, beside: Any, trial: Callable[[Any], Any]) -> Any:
        """Return what `trial` finds on one more env, or None if that cannot be built or fails.

        It leaves no trace in the global generators, and does not close `beside`'s simulator.
        """
        found = None
        with GlobalRandomState().forked(0), suppress(Exception):  # faults are reported in real use
            spare = self.take_any(0)
            with suppress(Exception):
                found = trial(spare)
            if not share_a_simulator(spare, beside):
                spare.close()
        return found

    def take_any(self, seed: int) -> Simulator | EnvBase | vector.VectorEnv[Any, Any, Any]:
        """Return the next simulator, or a whole batch if that is stepped as it is given."""
        if not self._ready:
            made = self._source if self.is_instance else self._build(seed)
            members = _members(made, copies=self.is_instance and self._used)
            self.members = len(members) if _has_members(made) else 0
            self._ready, self._used = members, True
        env = self._ready.pop(0)()
        if not is_batch(env):
            return _adapt(env)
        if self._ready:
            raise EnvError("The env is a batch of batches. Give one batch, or single envs.")
        return as_vector_env(env)

    def _build(self, seed: int) -> Any:
        accepted = inspect.signature(self._source).parameters
        offered = {"seed": seed} | ({"render_mode": "rgb_array"} if self._render else {})
        arguments = {key: value for key, value in offered.items() if key in accepted}
        try:
            if self._render and any(p.kind is p.VAR_KEYWORD for p in accepted.values()):
                with suppress(TypeError):  # it may hand its arguments on to an env that renders
                    return self._source(**arguments | {"render_mode": "rgb_array"} | self._kwargs)
            return self._source(**arguments | self._kwargs)
        except AssertionError:
            if not mend_robotics():  # which the factory may have imported only now
                raise
            return self._build(seed)
        except ModuleNotFoundError as error:
            refuse_without_labmaze(error)
            raise
        except TypeError as error:
            if not self._kwargs and "required" not in str(error):
                raise
            raise EnvError(f"The env's arguments do not fit (--env-kwargs): {error}.") from error


def is_batch(env: object) -> bool:
    """Tell whether an env is a batch that is stepped as it is given."""
    batched = isinstance(env, vector.VectorEnv) or (isinstance(env, EnvBase) and env.batch_size)
    return bool(batched or is_gym_batch(env) or is_vec_env(env)) and not _has_members(env)


def _has_members(env: Any) -> bool:
    """Whether it is a plain loop over single envs, which tdrl's own loop can replay."""
    for loop in (vector.SyncVectorEnv, vector.AsyncVectorEnv):
        if isinstance(env, loop):
            return type(env).step is loop.step and type(env).reset is loop.reset
    return isinstance(env, SerialEnv | ParallelEnv) or is_dummy_vec_env(env)


def _members(env: Any, copies: bool) -> list[Callable[[], Any]]:
    """The loop's own stepping is left out, and with it every autoreset mode."""
    if isinstance(env, vector.SyncVectorEnv) or is_dummy_vec_env(env) or not _has_members(env):
        singles = env.envs if _has_members(env) else [env]
        if len(singles) > 1 and share_a_simulator(env):
            raise EnvError("The vector env's members share one simulator. Build one for each.")
        only = singles[0] if len(singles) == 1 else None
        return [lambda e=e: _copy(e, only) if copies else e for e in singles]  # type: ignore[misc]
    if isinstance(env, vector.AsyncVectorEnv):
        members = checked_members_of(env)
        env.close()
        return members
    pairs = zip(env.create_env_fn, env.create_env_kwargs, strict=True)
    return [partial(build, **kwargs) for build, kwargs in pairs]


def _copy(env: Any, only: Any) -> Any:
    try:
        return copy_env(env)
    except Exception as error:
        raise OnlyOneError(
            f"The env cannot be copied for evaluation or --num-envs ({error}). {ONLY_ONE}", only
        ) from error


def _single_version(batch: Any) -> Simulator:
    """The env that Gymnasium registers beside a vector env, if that has the same spaces."""
    if isinstance(batch, vector.VectorEnv) and batch is batch.unwrapped:
        with suppress(AttributeError, TypeError, gymnasium.error.Error):
            spec: Any = batch.spec
            own = {k: v for k, v in spec.kwargs.items() if k not in _VECTOR_ARGUMENTS}
            env = gymnasium.make(spec.id, **own)
            if env.observation_space == batch.single_observation_space:
                return GymnasiumSimulator(env)
    raise EnvError("The env is a batch with no members, so no single env of it can render.")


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
        "a TorchRL EnvBase, a PettingZoo parallel env or a Stable-Baselines3 VecEnv."
    )
