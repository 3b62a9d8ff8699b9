"""Finding wrappers whose state outlives `reset`, which no evaluation or saved policy has."""

import random
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium import vector
from torchrl import envs

from tdrl.envs.building.copying import copy_env, sample_episode
from tdrl.envs.building.factory import SimulatorFactory
from tdrl.envs.building.nesting import nested, share_a_simulator
from tdrl.envs.simulators.foreign_batches import is_vec_env, members_have
from tdrl.envs.stock.progress import taken_apart

_GENERATORS = np.random.Generator, np.random.RandomState, random.Random, torch.Generator
_KNOWN = "gymnasium.", "safety_gymnasium.", "stable_baselines3."
_LEAVE_OUT = "Leave it out, since tdrl normalises by itself, or give it fixed statistics"


def parts_of(env: Any) -> Iterator[Any]:
    """Yield an env and its wrappers and transforms. Of a batch, those of its first member."""
    for layer in nested(env):
        yield layer
        if isinstance(layer, envs.TransformedEnv):
            yield from taken_apart(layer.transform)
        elif isinstance(layer, envs.SerialEnv | envs.ParallelEnv):  # its members are out of sight
            member = layer.create_env_fn[0](**layer.create_env_kwargs[0])
            yield from parts_of(member)
            member.close(raise_if_closed=False)


def lasting_state(env: Any, factory: SimulatorFactory | None = None) -> str | None:
    """Say which normaliser of an env has statistics that its copies lack, if one does.

    `factory` builds another like it, whose frozen statistics must be the same.
    """
    parts = list(parts_of(env))
    for part in parts:
        if running := _running_normalizer(part):
            return (
                f"The env's {running[0]} changes its statistics as it goes, and evaluation and the "
                f"saved policy would not have them. {_LEAVE_OUT}, with {running[1]}."
            )
    if factory is None or not (own := _statistics(parts)):
        return None
    theirs = factory.try_spare(env, lambda spare: _statistics(list(parts_of(spare))))
    for (name, first), (_, second) in zip(own, theirs or (), strict=False):
        if first != second:
            return (
                f"The env's {name} has other statistics in each copy, so evaluation would see "
                f"other numbers than training. {_LEAVE_OUT}, measured once and stored."
            )
    return None


def remembering_wrapper(env: Any, factory: SimulatorFactory) -> str | None:
    """Say which of the user's wrappers makes an episode depend on earlier ones, if one does."""

    def culprit(spare: Any) -> str | None:
        wrappers = _users_wrappers(spare)
        outer, core = wrappers[0], wrappers[-1].env
        if share_a_simulator(env, spare) or sample_episode(outer) == sample_episode(outer):
            return None
        if not _remembers(outer) or _remembers(core):
            return None
        return type(next(filter(_remembers, reversed(wrappers)))).__name__

    name = factory.try_spare(env, culprit) if _users_wrappers(env) else None
    return name and (
        f"The env's {name} keeps state from one episode to the next, which evaluation and the "
        "saved policy would not have. Clear it in reset, or leave the wrapper out. If it is only "
        "for training, as a curriculum is, give --eval-env without it."
    )


def _running_normalizer(part: Any) -> tuple[str, str] | None:
    """Return the name of a normaliser that is not frozen, and what freezes it."""
    name, switch = type(part).__name__, "update_running_mean"
    if isinstance(part, envs.VecNorm | envs.VecNormV2):
        return None if part.frozen else (name, "freeze()")
    if is_vec_env(part) and "ret_rms" in vars(part):
        acts = part.training and (part.norm_obs or part.norm_reward)
        return (name, "training=False") if acts else None
    if isinstance(part, gymnasium.Wrapper | vector.VectorWrapper):
        runs = hasattr(type(part), switch) and getattr(part, switch)
        return (name, f"{switch} = False") if runs else None
    if isinstance(part, vector.AsyncVectorEnv):
        is_in_members = not part.closed and all(part.call("has_wrapper_attr", switch))
    else:
        is_in_members = is_vec_env(part) and "remotes" in vars(part) and members_have(part, switch)
    if is_in_members and any(part.get_attr(switch)):
        return "NormalizeObservation or NormalizeReward", f"{switch} = False"
    return None


def _statistics(parts: list[Any]) -> list[tuple[str, Any]]:
    """Return the name of each normaliser, and its numbers."""
    found = []
    for part in parts:
        if isinstance(part, envs.ObservationNorm | envs.VecNorm | envs.VecNormV2):
            with suppress(Exception):  # it has none yet
                found.append((type(part).__name__, _numbers([part.loc, part.scale])))
        for name in ("obs_rms", "return_rms", "ret_rms"):
            if name in vars(part):
                found.append((type(part).__name__, _numbers(vars(part)[name])))
    return found


def _numbers(value: Any) -> Any:
    if hasattr(value, "items"):
        return [_numbers(part) for _, part in value.items()]
    if isinstance(value, list):
        return [_numbers(part) for part in value]
    return value.tolist() if hasattr(value, "tolist") else _numbers([value.mean, value.var])


def _users_wrappers(env: Any) -> list[Any]:
    """One with a generator of its own is left out, as no seed would repeat its episodes."""
    return [
        each
        for each in nested(env)
        if isinstance(each, gymnasium.Wrapper | vector.VectorWrapper)
        if not type(each).__module__.startswith(_KNOWN)
        if not any(isinstance(value, _GENERATORS) for value in vars(each).values())
    ]


def _remembers(env: Any) -> bool:
    """Whether a seed's episode changes with the steps before it, and with nothing else."""
    played, idle = copy_env(env), copy_env(env)
    first = sample_episode(played)
    idle.reset(seed=0)
    return first == sample_episode(copy_env(env)) and sample_episode(played) != sample_episode(idle)
