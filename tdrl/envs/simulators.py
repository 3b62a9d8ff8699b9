"""One interface over Gymnasium envs, dm_envs and TorchRL envs."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import dm_env
import gymnasium
import numpy as np
import torch
from PIL import Image
from torchrl.data import OneHot
from torchrl.envs import EnvBase

from tdrl.envs.foreign_spaces import dm_spaces, gymnasium_spaces, torchrl_spaces
from tdrl.envs.mujoco_setup import cannot_render
from tdrl.errors import EnvError
from tdrl.spaces import Spaces


class Simulator(ABC):
    """A single env with raw observations and actions."""

    spaces: Spaces
    frames_per_second: float = 30.0
    time_limit: int | None = None
    cost: Any = None
    """What the last step gave as its cost or costs, if anything."""
    observes = True
    """False while an action repeats: unless the episode ends, `step` may then observe None."""
    may_hide_costs = False
    """Whether only stepping it can tell if it has costs."""

    def __init__(self, env: Any) -> None:
        self.env = env

    @abstractmethod
    def reset(self, seed: int) -> Any:
        """Start the episode that `seed` determines, and return its first observation."""

    @abstractmethod
    def step(self, action: Any) -> tuple[Any, Any, bool, bool]:
        """Return observation, reward, terminated and truncated."""

    def declare_costs(self, count: int) -> None:
        self.spaces, self.may_hide_costs = replace(self.spaces, costs=count), False

    def render(self) -> np.ndarray | None:
        return None

    def picture(self, size: int) -> np.ndarray:
        """[size, size, 3], as an observation."""
        frame = self.render()
        if frame is None:
            raise EnvError("--pixels needs an env that renders. A factory can take render_mode.")
        return np.asarray(Image.fromarray(frame).resize((size, size), Image.Resampling.BOX))

    def agent_flags(self) -> dict[str, np.ndarray]:
        return {}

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
        self.spaces = dm_spaces(env)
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
        except RuntimeError as error:
            if type(error).__name__ != "PhysicsError":  # by name: importing it would load MuJoCo
                raise
            raise EnvError(f"The simulation became unstable: {error}") from error
        terminated = step.last() and bool(step.discount == 0)
        return step.observation, _scalar(step.reward), terminated, step.last() and not terminated

    def render(self, height: int = 240, width: int = 320) -> np.ndarray | None:
        physics = getattr(self.env, "physics", None)
        if physics is None:
            return None
        try:
            frame: np.ndarray = physics.render(height, width, 0 if physics.model.ncam else -1)
        except RuntimeError as error:
            raise cannot_render(error) from error
        return frame

    def picture(self, size: int) -> np.ndarray:
        frame = self.render(size, size)
        return super().picture(size) if frame is None else frame


class TorchRLSimulator(Simulator):
    def __init__(self, env: EnvBase) -> None:
        super().__init__(env)
        self.spaces = torchrl_spaces(env)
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


def _layers(env: Any) -> list[Any]:
    return [env, *_layers(env.env)] if isinstance(env, gymnasium.Wrapper) else [env]


def _is_gymnasiums_own(layer: object) -> bool:
    return type(layer).__module__.startswith("gymnasium.")


def _scalar(reward: Any) -> float:
    return float(reward.item() if isinstance(reward, np.ndarray) else reward)
