"""One interface over Gymnasium envs, dm_envs and TorchRL envs."""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from types import MappingProxyType
from typing import Any

import dm_env
import gymnasium
import numpy as np
from PIL import Image
from tensordict import TensorDictBase
from torchrl.envs import EnvBase

from tdrl.envs.engine.flat_env import FlatEnv
from tdrl.envs.engine.info import lookup
from tdrl.envs.simulators.atari import speed_up_seeding
from tdrl.envs.simulators.mujoco_setup import cannot_render
from tdrl.envs.specs.reading import dm_spaces, gymnasium_spaces
from tdrl.envs.stock import progress
from tdrl.envs.stock.translation import Translation, require_single_agent, seeded_torch
from tdrl.errors import EnvError
from tdrl.internals.envs import wrapped_env
from tdrl.spaces import MASK, Feature, Spaces

_LAST = dm_env.StepType.LAST
_INFO = dict, Mapping  # the first is much quicker to check
_RESET = "In Gymnasium it is reset(self, *, seed=None, options=None), and gives observation, info."


class Simulator(ABC):
    """A single env with raw observations and actions, which `spaces` describe."""

    spaces: Spaces
    frames_per_second: float = 30.0
    time_limit: int | None = None
    cost: Any = None
    """What the last step gave as its cost or costs, if anything."""
    observes = True
    """False while an action repeats: unless the episode ends, `step` may then observe None."""
    may_hide_costs = False
    """Whether only stepping it can tell if it has costs. If not, `spaces` have their number."""
    info: Any = MappingProxyType({})
    """What the last reset or step gave as its `info`."""
    may_hide_masks = False
    """Whether only a reset can tell if its `info` has an action mask."""

    def __init__(self, env: Any) -> None:
        self.env = env

    @abstractmethod
    def reset(self, seed: int) -> Any:
        """Start the episode that `seed` determines, and return its first observation."""

    @abstractmethod
    def step(self, action: Any) -> tuple[Any, Any, bool, bool]:
        """Take the env's own action. Return observation, reward, terminated and truncated."""

    def declare_costs(self, count: int) -> None:
        """State that each step has `count` costs, so that the env is not tried out for them."""
        self.spaces, self.may_hide_costs = replace(self.spaces, costs=count), False

    def read_info(self, key: str) -> np.ndarray | None:
        """Return the numbers under a key of the last step's `info`, or None."""
        return lookup(self.info, key)

    def mask_method(self) -> Any:
        """Return the env's method `action_masks`, or None."""
        method = getattr(self.env, "action_masks", None)
        return method if callable(method) else None

    def save_start(self) -> dict[str, Any] | None:
        """Return what the episode that has just begun depends on, other than its seed."""
        return None

    def load_start(self, start: dict[str, Any]) -> Any:
        """Put back what `save_start` returned, after a `reset`. Return the first observation."""
        raise EnvError("The run's env had transforms with a state, and this env has none.")

    def render(self) -> np.ndarray | None:
        """Return a uint8 frame of shape [height, width, 3], or None if the env has none."""
        return _frame(self.env)

    def picture(self, size: int) -> np.ndarray:
        """Return a uint8 frame of shape [size, size, 3], to serve as an observation."""
        frame = self.render()
        if frame is None:
            raise EnvError("--pixels needs an env that renders. A factory can take render_mode.")
        return np.asarray(Image.fromarray(frame).resize((size, size), Image.Resampling.BOX))

    def agent_flags(self) -> dict[str, np.ndarray]:
        """Return `alive` and `agent_terminated`, each of shape [agents, 1], if there are agents."""
        return {}

    def close(self) -> None:
        self.env.close()


class GymnasiumSimulator(Simulator):
    """A Gymnasium env. It may give a cost as a sixth value, or as `info["cost"]`."""

    def __init__(self, env: gymnasium.Env[Any, Any]) -> None:
        super().__init__(env)
        self.spaces = gymnasium_spaces(env.observation_space, env.action_space)
        self.frames_per_second = _frame_rate(env)
        self.time_limit = env.spec.max_episode_steps if env.spec else None
        packages = {type(layer).__module__.partition(".")[0] for layer in _layers(env)}
        self.may_hide_costs = packages != {"gymnasium"}
        known = packages <= {"gymnasium", "ale_py"}
        self.may_hide_masks = not known or env.has_wrapper_attr("action_mask")  # as Taxi has
        speed_up_seeding(env.unwrapped)
        if env.has_wrapper_attr("num_costs"):
            self.declare_costs(int(env.get_wrapper_attr("num_costs")))

    def reset(self, seed: int) -> Any:
        try:
            result = self.env.reset(seed=seed)
        except TypeError as error:
            if not re.search(r"reset\(\) got an unexpected keyword argument", str(error)):
                raise
            raise EnvError(f"{error}. {_RESET}") from error
        if not isinstance(result, tuple | list):
            raise EnvError(f"The env's reset() returned a {type(result).__name__}. {_RESET}")
        self.info = result[-1]
        return result[0]

    def mask_method(self) -> Any:
        methods = (getattr(layer, "action_masks", None) for layer in _layers(self.env))
        return next(filter(callable, methods), None)

    def step(self, action: Any) -> tuple[Any, float, bool, bool]:
        result: Any = self.env.step(action)
        if len(result) == 5:
            observation, reward, terminated, truncated, info = result
            self.info = info = info if isinstance(info, _INFO) else {}
            self.cost = info.get("cost")
        elif len(result) == 6:  # Safety-Gymnasium puts it third
            result = list(result)
            self.cost = result.pop(2 if isinstance(result[5], _INFO) else 5)
            observation, reward, terminated, truncated, info = result
            self.info = info if isinstance(info, _INFO) else {}
        else:
            raise EnvError(
                f"The env's step() returned {len(result)} values. Gymnasium's interface has five: "
                "observation, reward, terminated, truncated, info. A cost may follow the reward."
            )
        reward = reward if isinstance(reward, float) else _scalar(reward)
        return observation, reward, bool(terminated), bool(truncated)


class DmEnvSimulator(Simulator):
    """A dm_env. If its task was `built_with_seed`, that seed's first episode is kept."""

    def __init__(self, env: dm_env.Environment, built_with_seed: int | None = None) -> None:
        super().__init__(env)
        # dm_env has no seeding interface: these are the generators of suite and composer tasks.
        task = getattr(env, "task", None)
        found = getattr(task, "random", None) or getattr(env, "random_state", None)
        self._generator = found if isinstance(found, np.random.RandomState) else None
        # Some tasks draw their model from the generator first, and the episode from what follows.
        self._first_seed = built_with_seed
        self._first_state: Any = self._generator and self._generator.get_state()
        self.spaces = dm_spaces(env)
        if _is_dm_controls(env.step):
            is_endless = _is_dm_controls(getattr(task, "get_termination", None))
            self.spaces = replace(self.spaces, is_endless=is_endless)
            limit = env._step_limit
            self.time_limit = math.ceil(limit) if math.isfinite(limit) else None
        self.frames_per_second = _frame_rate(env)

    def reset(self, seed: int) -> Any:
        if self._generator is not None and seed == self._first_seed:
            self._generator.set_state(self._first_state)
        elif self._generator is not None:
            self._generator.seed(seed)
        return self.env.reset().observation

    def step(self, action: Any) -> tuple[Any, float, bool, bool]:
        """Step the env. A last step terminates if its discount is 0, and truncates otherwise."""
        try:
            if self.observes or self._first_seed is None:
                step = self.env.step(action)
            else:
                step = self._step_unobserved(action)
        except RuntimeError as error:
            if type(error).__name__ != "PhysicsError":  # by name: importing it would load MuJoCo
                raise
            raise EnvError(f"The simulation became unstable: {error}") from error
        last = step.step_type == _LAST
        terminated = last and bool(step.discount == 0)
        return step.observation, _scalar(step.reward), terminated, last and not terminated

    def _step_unobserved(self, action: Any) -> Any:
        """A task of the suite takes about as long to observe as to simulate."""
        task = self.env.task
        task.get_observation = lambda physics: None
        try:
            step = self.env.step(action)
        finally:
            del task.get_observation
        if step.step_type == _LAST:
            return step._replace(observation=task.get_observation(self.env.physics))
        return step

    def picture(self, size: int) -> np.ndarray:
        frame = _frame(self.env, size, size)
        return super().picture(size) if frame is None else frame


class TorchRLSimulator(Simulator):
    """An unbatched `EnvBase` on any device, with all of its transforms."""

    def __init__(self, env: EnvBase) -> None:
        super().__init__(env)
        self._translation = Translation(env)
        self.spaces = self._translation.spaces
        base = progress.layers(env)[-1]
        if isinstance(base, FlatEnv):  # it has no simulator here if that is in another process
            self._inner = next(iter(base.episodes.batch.envs), None)
        else:
            self._inner = wrapped_env(base)
        self.frames_per_second = _frame_rate(self._inner)
        if isinstance(base, FlatEnv) and base.spaces.agents:
            size = env.observation_spec["observation"].shape[1:]
            features = tuple(Feature((agent,), tuple(size)) for agent in base.spaces.agents)
            action = base.spaces.action.flattened()
            self.spaces = replace(base.spaces, features=features, action=action)
        else:
            require_single_agent(env)

    def reset(self, seed: int) -> Any:
        with seeded_torch(seed):
            self.env.set_seed(seed)
            self._carried = self.env.reset()
        return self._observe(self._carried)

    def step(self, action: Any) -> tuple[Any, Any, bool, bool]:
        agents = self.spaces.agents
        action = np.stack([action[agent] for agent in agents]) if agents else action
        step = self.env.step(self._translation.set_action(self._carried, action))
        self._carried, self.info = self.env.step_mdp(step), step["next"]
        reward, terminated, truncated, cost = self._translation.outcome(step["next"])
        self.cost = cost[0] if cost.size else None
        total = reward[0].astype(float) if agents else float(reward.item())
        return self._observe(step["next"]), total, terminated.item(), truncated.item()

    def mask_method(self) -> Any:
        """Return the env's method `action_masks`, or one that reads its agents' masks, or None."""
        if self.spaces.agents and MASK in self.env.observation_spec:
            agents = self.spaces.agents
            return lambda: dict(zip(agents, self._carried[MASK].numpy(force=True), strict=True))
        return super().mask_method()

    def save_start(self) -> dict[str, Any] | None:
        """Return the state of the transforms and the first entries, if the former have any."""
        state = progress.transform_state(self.env)
        if not any(state):
            return None
        return {"transforms": state, "entries": progress.save_entries(self._carried)}

    def load_start(self, start: dict[str, Any]) -> Any:
        progress.load_transform_state(self.env, start["transforms"])
        progress.load_entries(self._carried, start["entries"])
        return self._observe(self._carried)

    def render(self) -> np.ndarray | None:
        """Return a frame of the simulator under the transforms, or else the env's own image."""
        frame = _frame(self._inner)
        if frame is None and self.spaces.images:
            image = next(iter(self.spaces.images.values())).encode(self._carried.cpu())
            channels = image[-3:] if len(image) % 3 == 0 else image[[-1] * 3]
            return np.moveaxis(channels, 0, -1)
        return frame

    def agent_flags(self) -> dict[str, np.ndarray]:
        keys = ("alive", "agent_terminated") if self.spaces.agents else ()
        return {key: self._carried[key].numpy(force=True).copy() for key in keys}

    def close(self) -> None:
        self.env.close(raise_if_closed=False)

    def _observe(self, entries: TensorDictBase) -> Any:
        if self.spaces.agents:
            rows = entries["observation"].numpy(force=True)
            return dict(zip(self.spaces.agents, rows, strict=True))
        return entries.detach().cpu()


def _is_dm_controls(method: Any) -> bool:
    """Whether it is that of dm_control's `Environment` or `Task`, which no class has replaced."""
    return getattr(method, "__module__", "") == "dm_control.rl.control"


def _frame_rate(env: Any) -> float:
    if isinstance(env, Simulator):
        return env.frames_per_second
    if isinstance(env, gymnasium.Env):
        return float(env.metadata.get("render_fps") or Simulator.frames_per_second)
    if hasattr(env, "control_timestep"):
        return 1 / float(env.control_timestep())
    return Simulator.frames_per_second


def _frame(env: Any, height: int = 240, width: int = 320) -> np.ndarray | None:
    """Render a simulator, a Gymnasium env or a dm_control env, if it can."""
    frame: Any = None
    if isinstance(env, Simulator):
        frame = env.render()
    elif isinstance(env, gymnasium.Env):
        if env.render_mode is None and "rgb_array" in env.metadata.get("render_modes", ()):
            env.unwrapped.render_mode = "rgb_array"  # its factory took no render_mode
        frame = env.render() if env.render_mode == "rgb_array" else None
    elif (physics := getattr(env, "physics", None)) is not None:
        try:
            frame = physics.render(height, width, 0 if physics.model.ncam else -1)
        except RuntimeError as error:
            raise cannot_render(error) from error
    return None if frame is None else np.asarray(frame)


def _layers(env: Any) -> list[Any]:
    return [env, *_layers(env.env)] if isinstance(env, gymnasium.Wrapper) else [env]


def _scalar(reward: Any) -> float:
    try:
        return float(reward.item() if isinstance(reward, np.ndarray) else reward)
    except (RuntimeError, TypeError, ValueError):
        raise EnvError(
            f"The env's reward is {reward!r:.80}, and must be one number. Sum its parts, and give "
            'what is to be limited as info["cost"].'
        ) from None
