"""One interface over Gymnasium envs, dm_envs and TorchRL envs."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import dm_env
import gymnasium
import numpy as np
import torch
from dm_control.rl.control import PhysicsError
from gymnasium import spaces as gym_spaces
from torchrl.data import Bounded, Categorical, OneHot, Unbounded
from torchrl.envs import EnvBase

from tdrl.errors import EnvError
from tdrl.spaces import ActionSpace, Feature, Spaces

Path = tuple[str | int, ...]
_SUPPORTED_ACTIONS = "tdrl takes a box of floats or one discrete choice."


class Simulator(ABC):
    """A single env with raw observations and actions."""

    spaces: Spaces
    frames_per_second: float = 30.0
    time_limit: int | None = None
    cost: Any = None
    """What the last step gave as its cost or costs, if anything."""
    may_hide_costs = False
    """Whether only stepping it can tell if it has costs."""

    def __init__(self, env: Any) -> None:
        self.env = env

    @abstractmethod
    def reset(self, seed: int) -> Any:
        """Start the episode that `seed` determines, and return its first observation."""

    @abstractmethod
    def step(self, action: Any) -> tuple[Any, float, bool, bool]:
        """Return observation, reward, terminated and truncated."""

    def declare_costs(self, count: int) -> None:
        self.spaces, self.may_hide_costs = replace(self.spaces, costs=count), False

    def render(self) -> np.ndarray | None:
        return None

    def close(self) -> None:
        self.env.close()


class GymnasiumSimulator(Simulator):
    def __init__(self, env: gymnasium.Env[Any, Any]) -> None:
        super().__init__(env)
        self.spaces = gymnasium_spaces(env.observation_space, env.action_space)
        self.frames_per_second = env.metadata.get("render_fps") or self.frames_per_second
        self.time_limit = env.spec.max_episode_steps if env.spec else None
        self.may_hide_costs = not all(map(_is_gymnasiums_own, _layers(env)))
        if env.has_wrapper_attr("num_costs"):
            self.declare_costs(int(env.get_wrapper_attr("num_costs")))

    def reset(self, seed: int) -> Any:
        return self.env.reset(seed=seed)[0]

    def step(self, action: Any) -> tuple[Any, float, bool, bool]:
        result = list(self.env.step(action))
        if len(result) == 6:  # Safety-Gymnasium puts it third
            self.cost = result.pop(2 if isinstance(result[5], Mapping) else 5)
        elif len(result) == 5:
            self.cost = result[4].get("cost") if isinstance(result[4], Mapping) else None
        else:
            raise EnvError(
                f"The env's step() returned {len(result)} values. Gymnasium's interface has five: "
                "observation, reward, terminated, truncated, info. A cost may follow the reward."
            )
        return result[0], _scalar(result[1]), bool(result[2]), bool(result[3])

    def render(self) -> np.ndarray | None:
        return self.env.render() if self.env.render_mode == "rgb_array" else None


class DmEnvSimulator(Simulator):
    def __init__(self, env: dm_env.Environment, built_with_seed: int | None = None) -> None:
        super().__init__(env)
        # dm_env has no seeding interface: these are the generators of suite and composer tasks.
        task = getattr(env, "task", None)
        found = getattr(task, "random", None) or getattr(env, "random_state", None)
        self._generator = found if isinstance(found, np.random.RandomState) else None
        # Some tasks draw their model from the generator first, and the episode from what follows.
        self._as_built: tuple[int | None, Any]
        self._as_built = built_with_seed, self._generator and self._generator.get_state()
        self.spaces = Spaces(tuple(_dm_features(env.observation_spec())), _dm_action(env))
        if hasattr(env, "control_timestep"):
            self.frames_per_second = 1 / env.control_timestep()

    def reset(self, seed: int) -> Any:
        if self._generator is not None and seed == self._as_built[0]:
            self._generator.set_state(self._as_built[1])
        elif self._generator is not None:
            self._generator.seed(seed)
        return self.env.reset().observation

    def step(self, action: Any) -> tuple[Any, float, bool, bool]:
        try:
            step = self.env.step(action)
        except PhysicsError as error:
            raise EnvError(f"The simulation became unstable: {error}") from error
        terminated = step.last() and bool(step.discount == 0)
        return step.observation, _scalar(step.reward), terminated, step.last() and not terminated

    def render(self) -> np.ndarray | None:
        physics = getattr(self.env, "physics", None)
        if physics is None:
            return None
        frame: np.ndarray = physics.render(240, 320, camera_id=0 if physics.model.ncam else -1)
        return frame


class TorchRLSimulator(Simulator):
    def __init__(self, env: EnvBase) -> None:
        super().__init__(env)
        if env.batch_size:
            raise EnvError(
                f"The factory returned an EnvBase with batch size {list(env.batch_size)}. "
                "Return a single env, and batch it with --num-envs."
            )
        self.spaces = Spaces(tuple(_torchrl_features(env)), _torchrl_action(env))
        for specs in (env.observation_spec, env.full_reward_spec):
            if "cost" in specs:
                self.declare_costs(specs["cost"].shape.numel())
        self._reward_key = next(key for key in env.reward_keys if key != "cost")

    def reset(self, seed: int) -> Any:
        # Many EnvBases seed, and draw from, torch's global generator, which the learner also uses.
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)
            self.env.set_seed(seed)
            self._state = self.env.reset()
        return self._state.cpu()

    def step(self, action: Any) -> tuple[Any, float, bool, bool]:
        spec = self.env.action_spec
        action = torch.as_tensor(action, device=spec.device)
        if isinstance(spec, OneHot):
            action = torch.nn.functional.one_hot(action, spec.shape[-1])
        self._state.set(self.env.action_key, action.to(spec.dtype).reshape(spec.shape))
        step = self.env.step(self._state)
        self._state = self.env.step_mdp(step)
        after = step["next"].cpu()
        terminated = bool(after["terminated"])
        truncated = bool(after.get("truncated", False) or (after["done"] and not terminated))
        self.cost = after["cost"].numpy() if self.spaces.costs else None
        return after, float(after[self._reward_key]), terminated, truncated


def adapt(env: object) -> Simulator:
    if isinstance(env, gymnasium.Env):
        return GymnasiumSimulator(env)
    if isinstance(env, dm_env.Environment):
        return DmEnvSimulator(env)
    if isinstance(env, EnvBase):
        return TorchRLSimulator(env)
    raise EnvError(
        f"The factory returned a {type(env).__name__}. It must return a single Gymnasium env, "
        "a dm_env or a TorchRL EnvBase; --num-envs does the batching."
    )


def gymnasium_spaces(observation: gymnasium.Space[Any], action: gymnasium.Space[Any]) -> Spaces:
    return Spaces(tuple(_gym_features(observation)), _gym_action(action))


def _layers(env: Any) -> list[Any]:
    return [env, *_layers(env.env)] if isinstance(env, gymnasium.Wrapper) else [env]


def _is_gymnasiums_own(layer: object) -> bool:
    return type(layer).__module__.startswith("gymnasium.")


def _scalar(reward: Any) -> float:
    return float(reward.item() if isinstance(reward, np.ndarray) else reward)


def _box(shape: tuple[int, ...], dtype: Any, low: Any, high: Any) -> ActionSpace:
    if not np.issubdtype(dtype, np.floating):
        raise EnvError(f"The env's actions are a box of {np.dtype(dtype)}; {_SUPPORTED_ACTIONS}")
    low, high = (tuple(np.broadcast_to(bound, shape).ravel().tolist()) for bound in (low, high))
    return ActionSpace(tuple(shape), np.dtype(dtype).name, low, high)


def _gym_features(space: gymnasium.Space[Any], path: Path = ()) -> Iterator[Feature]:
    if isinstance(space, gym_spaces.Dict):
        for key in sorted(space.spaces):
            yield from _gym_features(space[key], (*path, key))
    elif isinstance(space, gym_spaces.Tuple):
        for index, part in enumerate(space.spaces):
            yield from _gym_features(part, (*path, index))
    elif isinstance(space, gym_spaces.Discrete):
        yield Feature(path, (), (int(space.n),), (int(space.start),))
    elif isinstance(space, gym_spaces.MultiDiscrete):
        sizes, starts = (tuple(array.ravel().tolist()) for array in (space.nvec, space.start))
        yield Feature(path, space.shape, sizes, starts)
    elif isinstance(space, gym_spaces.Box | gym_spaces.MultiBinary):
        yield Feature(path, space.shape)
    else:
        raise EnvError(f"The env observes a {type(space).__name__}, which has no fixed size.")


def _gym_action(space: gymnasium.Space[Any]) -> ActionSpace:
    if isinstance(space, gym_spaces.Discrete):
        return ActionSpace((), "int64", choices=int(space.n), start=int(space.start))
    if isinstance(space, gym_spaces.Box):
        return _box(space.shape, space.dtype, space.low, space.high)
    raise EnvError(f"The env's action space is {space}; {_SUPPORTED_ACTIONS}")


def _dm_features(spec: Any, path: Path = ()) -> Iterator[Feature]:
    if isinstance(spec, Mapping | list | tuple):
        for key, part in spec.items() if isinstance(spec, Mapping) else enumerate(spec):
            yield from _dm_features(part, (*path, key))
    elif isinstance(spec, dm_env.specs.DiscreteArray):
        yield Feature(path, (), (int(spec.num_values),), (0,))
    else:
        yield Feature(path, tuple(spec.shape))


def _dm_action(env: dm_env.Environment) -> ActionSpace:
    spec = env.action_spec()
    if isinstance(spec, dm_env.specs.DiscreteArray):
        return ActionSpace((), "int64", choices=int(spec.num_values))
    if isinstance(spec, dm_env.specs.Array):
        low, high = getattr(spec, "minimum", -np.inf), getattr(spec, "maximum", np.inf)
        return _box(spec.shape, spec.dtype, low, high)
    raise EnvError(f"The env's action spec is {spec}; {_SUPPORTED_ACTIONS}")


def _torchrl_features(env: EnvBase) -> Iterator[Feature]:
    specs = {
        (key,) if isinstance(key, str) else key: spec
        for key, spec in env.observation_spec.items(True, True)
        if key != "cost"
    }
    # With an "observation" entry, the others are bookkeeping such as a step count.
    paths = [path for path in specs if path[0] == "observation"] or list(specs)
    for path in sorted(paths):
        shape = tuple(specs[path].shape)
        if type(specs[path]) is Categorical and specs[path].dtype != torch.bool:
            count = specs[path].shape.numel()
            yield Feature(path, shape, (int(specs[path].n),) * count, (0,) * count)
        else:
            yield Feature(path, shape)


def _torchrl_action(env: EnvBase) -> ActionSpace:
    spec = env.action_spec
    if (type(spec) is OneHot and spec.ndim == 1) or (
        type(spec) is Categorical and spec.shape.numel() == 1
    ):
        return ActionSpace((), "int64", choices=int(spec.n))
    if isinstance(spec, Bounded | Unbounded):
        dtype = spec.zero().cpu().numpy().dtype
        return _box(tuple(spec.shape), dtype, spec.space.low.cpu(), spec.space.high.cpu())
    raise EnvError(f"The env's action spec is {type(spec).__name__}; {_SUPPORTED_ACTIONS}")
