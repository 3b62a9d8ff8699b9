"""A brief trial of an env, for the usual mistakes."""

import time
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import gymnasium
import numpy as np
import torch

from tdrl.envs.lasting import lasting_state, remembering_wrapper
from tdrl.envs.lockstep import LockstepEnv
from tdrl.envs.making import make_env
from tdrl.envs.pool import is_pool
from tdrl.envs.simulators import Simulator
from tdrl.envs.sources import SimulatorFactory
from tdrl.errors import EnvError
from tdrl.spaces import MASK, Spaces


@dataclass
class Trial:
    """What `try_out` found: the env's spaces and speed, its finished episodes, and problems."""

    spaces: Spaces
    steps: int = 0
    seconds: float = 0.0
    lengths: list[int] = field(default_factory=list)
    returns: list[float] = field(default_factory=list)
    problems: dict[str, str] = field(default_factory=dict)
    """The first example of each kind of problem."""


def try_out(source: Any, steps: int = 2_000, seconds: float = 10, **options: Any) -> Trial:
    """Act at random for that many steps, or seconds if they are over first.

    `source` and `options` are the arguments of `make_env`.
    """
    env = make_env(source, **{"seed": 0, "num_envs": 1, **options})
    trial, native = Trial(env.spaces), isinstance(env, LockstepEnv)
    stream: Any = _FirstEnv(env) if native else env.streams[0]
    spares = SimulatorFactory(source, options.get("kwargs"), copies_only=True)
    make_spare = partial(spares.take_any, 0)
    if lasting := lasting_state(env, make_spare) or remembering_wrapper(env, make_spare):
        trial.problems["wrapper"] = lasting
    if not native:
        _watch(stream.simulator, trial)
    try:
        _play(stream, trial, steps, seconds)
        if not trial.lengths and (native or not stream.simulator.time_limit):
            trial.problems["endless"] = (
                f"No episode ended in {trial.steps:,} steps. If none does, set --max-episode-steps."
            )
        if not (native and is_pool(env.env)):  # a pool is seeded when it is built
            _check_seeds(stream, trial)
    except EnvError as error:
        trial.problems["failure"] = str(error)
    except Exception as error:
        trial.problems["failure"] = f"The env raised {error!r:.300}."
    finally:
        env.close()
    return trial


class _FirstEnv:
    """The first env of a native batch, played like an `EpisodeStream`. The others act alike."""

    def __init__(self, env: LockstepEnv) -> None:
        self._env, self.reseed = env, env.set_seed

    def reset(self) -> None:
        self.frames, self._state = 0, self._env.reset()

    def step(self, action: np.ndarray) -> tuple[float, bool]:
        actions = torch.from_numpy(action).expand(self._env.action_spec.shape)
        if self._env.spaces.masks:  # what the first env allows, another may forbid
            generator, masks = np.random.default_rng(self.frames), self._state[MASK].numpy()
            others = [self._env.spaces.random_action(generator, mask) for mask in masks[1:]]
            actions = torch.from_numpy(np.stack([action, *others]))
        step, self._state = self._env.step_and_maybe_reset(self._state.set("action", actions))
        self.frames += 1
        return float(step["next", "reward"][0].sum()), bool(step["next", "done"][0])

    @property
    def entries(self) -> dict[str, np.ndarray]:
        return {key: self._state[key][0].numpy() for key in self._env.spaces.keys}


def _watch(simulator: Simulator, trial: Trial) -> None:
    """Have each raw observation compared with its space; the time that takes does not count."""
    env, reset, step = simulator.env, simulator.reset, simulator.step

    def check(raw: Any) -> Any:
        started, pairs = time.perf_counter(), []
        if simulator.spaces.agents:
            pairs = [(env.observation_space(agent), own) for agent, own in raw.items()]
        elif isinstance(env, gymnasium.Env):
            pairs = [(env.observation_space, raw)]
        for space, value in pairs:
            if found := _outside(space, value, "observation"):
                trial.problems.setdefault(
                    "bounds", f"Outside its space at step {trial.steps}: {found}."
                )
        trial.seconds -= time.perf_counter() - started
        return raw

    def checked_step(action: Any) -> Any:
        raw, *rest = step(action)
        return check(raw), *rest

    vars(simulator).update(reset=lambda seed: check(reset(seed)), step=checked_step)


def _outside(space: Any, value: Any, name: str) -> str | None:
    if isinstance(space, gymnasium.spaces.Dict | gymnasium.spaces.Tuple):
        parts = space.spaces.items() if isinstance(space.spaces, dict) else enumerate(space.spaces)
        found = (_outside(part, value[key], f"{name}[{key!r}]") for key, part in parts)
        return next(filter(None, found), None)
    if isinstance(space, gymnasium.spaces.Box) and np.shape(value) == space.shape:
        own = np.asarray(value, space.dtype if space.dtype.kind == "f" else float)
        for index in np.flatnonzero((own < space.low) | (own > space.high)):
            low, high = space.low.flat[index], space.high.flat[index]
            return f"{name} holds {own.flat[index]:g}, where the bounds are {low:g} to {high:g}"
    return None


def _random_action(stream: Any, spaces: Spaces, generator: np.random.Generator) -> np.ndarray:
    return spaces.random_action(generator, stream.entries[MASK] if spaces.masks else None)


def _play(stream: Any, trial: Trial, steps: int, seconds: float) -> None:
    generator, started, total = np.random.default_rng(0), time.perf_counter(), 0.0
    stream.reset()
    try:
        while trial.steps < steps and time.perf_counter() < started + seconds:
            trial.steps += 1
            reward, *flags = stream.step(_random_action(stream, trial.spaces, generator))
            total += float(np.sum(reward))
            if any(flags):
                trial.lengths.append(stream.frames)
                trial.returns.append(total)
                total = 0.0
                stream.reset()
    finally:
        trial.seconds += time.perf_counter() - started


def _check_seeds(stream: Any, trial: Trial) -> None:
    def trajectory() -> list[bytes]:
        generator = np.random.default_rng(1)
        stream.reseed(1)
        stream.reset()
        seen = [value.tobytes() for value in stream.entries.values()]
        for _ in range(20):
            reward, *flags = stream.step(_random_action(stream, trial.spaces, generator))
            seen += [np.asarray(value).tobytes() for value in (reward, *stream.entries.values())]
            if any(flags):
                break
        return seen

    seconds = trial.seconds
    if trajectory() != trajectory():
        trial.problems["seeds"] = (
            "The same seed and actions gave two different episodes, so runs will neither repeat "
            "nor resume exactly. In Gymnasium: super().reset(seed=seed), then self.np_random."
        )
    trial.seconds = seconds
