"""A brief trial of an env, for the usual mistakes."""

import time
from dataclasses import dataclass, field
from typing import Any

import gymnasium
import numpy as np

from tdrl.envs.building.factory import SimulatorFactory
from tdrl.envs.engine.episodes import Episodes, any_of
from tdrl.envs.making import make_env
from tdrl.envs.plants import Plant
from tdrl.envs.probes.lasting import lasting_state, remembering_wrapper
from tdrl.envs.simulators.adapters import Simulator
from tdrl.envs.simulators.pool import is_pool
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
    trial, (first, *_) = Trial(env.spaces), env.episodes.batch.envs
    spares = SimulatorFactory(source, options.get("kwargs"), copies_only=True)
    if lasting := lasting_state(env, spares) or remembering_wrapper(env, spares):
        trial.problems["wrapper"] = lasting
    if isinstance(first, Simulator):
        _watch(first, trial)
    try:
        _play(env.episodes, trial, steps, seconds)
        if not trial.lengths and not env.time_limit:
            trial.problems["endless"] = (
                f"No episode ended in {trial.steps:,} steps. If none does, set --max-episode-steps."
            )
        if not is_pool(first):  # a pool is seeded when it is built
            _check_seeds(env.episodes, trial)
    except EnvError as error:
        trial.problems["failure"] = str(error)
    except Exception as error:
        trial.problems["failure"] = f"The env raised {error!r:.300}."
    finally:
        env.close()
    return trial


def look_at_plant(source: Any, kwargs: dict[str, Any] | None = None) -> Trial:
    """Find what can be known of a real plant without a reset or a step."""
    with Plant(source, kwargs) as plant:
        env = plant.env(0)
        lasting = lasting_state(env)
    return Trial(env.spaces, problems={"wrapper": lasting} if lasting else {})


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
                problem = f"Outside its space at step {trial.steps}: {found}."
                trial.problems.setdefault("bounds", problem)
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
        if (outside := (own < space.low) | (own > space.high)).any():
            index = outside.argmax()
            low, high = space.low.flat[index], space.high.flat[index]
            return f"{name} holds {own.flat[index]:g}, where the bounds are {low:g} to {high:g}"
    return None


def _random_step(episodes: Episodes, generator: np.random.Generator) -> tuple[float, int]:
    """Return the first env's return so far, and its episode's length if that has ended, or 0."""
    spaces, batch = episodes.spaces, episodes.batch
    if spaces.masks:
        actions = np.stack([spaces.random_action(generator, m) for m in episodes.entries[MASK]])
    else:  # the others act like the first
        actions = spaces.random_action(generator)[None].repeat(batch.size, 0)
    *_, done = episodes.step(actions)
    total = float(episodes.returns[0, 0])
    length = int(batch.frames[0, 0]) if done[0, 0] else 0
    if any_of(done):
        episodes.reset(done)
    return total, length


def _play(episodes: Episodes, trial: Trial, steps: int, seconds: float) -> None:
    generator, started = np.random.default_rng(0), time.perf_counter()
    episodes.reset()
    try:
        while trial.steps < steps and time.perf_counter() < started + seconds:
            trial.steps += 1
            total, length = _random_step(episodes, generator)
            if length:
                trial.lengths.append(length)
                trial.returns.append(total)
    finally:
        trial.seconds += time.perf_counter() - started


def _check_seeds(episodes: Episodes, trial: Trial) -> None:
    def trajectory() -> list[Any]:
        generator, seen = np.random.default_rng(1), list[Any]()
        episodes.batch.seed(1)
        episodes.reset()
        for _ in range(20):
            seen += [rows[0].tobytes() for rows in episodes.entries.values()]
            total, length = _random_step(episodes, generator)
            seen.append(total)
            if length:
                break
        return seen

    seconds = trial.seconds
    if trajectory() != trajectory():
        trial.problems["seeds"] = (
            "The same seed and actions gave two different episodes, so runs will neither repeat "
            "nor resume exactly. In Gymnasium: super().reset(seed=seed), then self.np_random."
        )
    trial.seconds = seconds
