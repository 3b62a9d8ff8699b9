"""`make_env`."""

import itertools
import multiprocessing
import operator
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from gymnasium.vector import VectorEnv

from tdrl.controllers import ControllerSource
from tdrl.envs.batches.controlled import NEEDS_SINGLES, make_member, with_correction
from tdrl.envs.batches.member import Member
from tdrl.envs.batches.native import NativeEnv
from tdrl.envs.batches.processes import RemoteMember
from tdrl.envs.batches.singles import SimulatorEnv, SingleEnvs, env_seeds
from tdrl.envs.batches.vector import GymVectorEnv, member_seed
from tdrl.envs.building.factory import EnvSource, SimulatorFactory
from tdrl.envs.building.registry import canonical_name, is_suite_task
from tdrl.envs.engine.episodes import Episodes
from tdrl.envs.engine.flat_env import FlatEnv
from tdrl.envs.probes.costs import count_costs
from tdrl.envs.probes.masks import with_side_masks
from tdrl.envs.simulators.adapters import Simulator, TorchRLSimulator
from tdrl.envs.simulators.mujoco_setup import enable_rendering
from tdrl.envs.simulators.pool import make_pool
from tdrl.envs.specs.reading import torchrl_entries
from tdrl.envs.specs.roles import NO_MASKS, with_roles
from tdrl.errors import EnvError
from tdrl.randomness import derive_seed
from tdrl.spaces import Feature, Spaces

_UNSEEDED_STREAM = 8  # a branch of the seed 0
_unseeded = itertools.count()
_Limits = tuple[int, int | None, int, float | None]


def make_env(
    name_or_factory: EnvSource,
    seed: int | None = None,
    *,
    num_envs: int | None = None,
    action_repeat: int = 1,
    max_episode_steps: int | None = None,
    reset_cost: float | None = None,
    kwargs: Mapping[str, Any] | None = None,
    pixels: int | None = None,
    frame_stack: int = 1,
    history: int = 1,
    last_action: bool = False,
    subprocess: bool = False,
    copies_only: bool = False,
    costs: int | None = None,
    features: Sequence[Feature] = (),
    action_masks: bool = True,
    privileged: Sequence[str] = (),
    info: Sequence[str] = (),
    simulator: str = "default",
    controller: ControllerSource = None,
    max_correction: Sequence[float] = (),
) -> FlatEnv:
    """Build an `EnvBase` with flat float32 observations, and uint8 images.

    Args:
        name_or_factory: `cheetah-run`, `Hopper-v5`, `module:factory`; or an env, or a function that
            returns one. That is a Gymnasium env or vector env, a dm_env, an `EnvBase` or a
            PettingZoo parallel env.
        seed: The first env's first episode is the simulator's own for this seed, and every other
            episode has a seed derived from it. If None, each call takes another, starting with 0.
        num_envs: The batch size. If None, it is a vector env's own, or else there is no batch.
            A batch that is stepped as it is given always keeps its own.
        action_repeat: Simulator frames per step. Their rewards are summed.
        max_episode_steps: Truncates episodes after this many frames, if they last that long.
        reset_cost: On termination, takes this off the reward, resets, and goes on with the episode.
        kwargs: Arguments for the env's constructor.
        pixels: Observes only rendered frames, this many pixels wide and high.
        frame_stack: How many of the latest images are joined along their channels.
        history: How many of the latest observations the vector holds, with the actions between
            them, as `History` describes.
        last_action: Whether it holds the latest action even with no history, as `Smoothness` needs.
        subprocess: Whether to step each env in a process of its own.
        copies_only: Whether to leave an env that is given as an instance untouched.
        costs: How many a Gymnasium env has, if it does not say. If None, a spare env is tried out.
        features: Those of a stored policy. A single `EnvBase` that has their keys observes them,
            in place of the entries that tdrl would choose. Images are laid out as they were.
        action_masks: Whether the env's masks, if it has any, become the entry `action_mask`.
        privileged: Keys of the observation that go into the entry `privileged`, for critics.
        info: Keys of the env's `info` that are summed up for each episode, as `evaluate` reports.
        simulator: "envpool" plays a named task on EnvPool, as a batch with the same spaces.
        controller: Acts at every frame. The observation then ends with its action, and the
            env's actions are corrections that are added to that.
        max_correction: Their bound, for all actions or for each. If empty, a fifth of the range.

    Returns:
        A `NativeEnv` for a batched `EnvBase` with no member envs, a `GymVectorEnv` for such a
        vector env and for EnvPool, and otherwise a `SimulatorEnv`.
    """
    seed = _next_seed() if seed is None else operator.index(seed)
    if not 0 <= seed < 2**32:
        raise EnvError(f"seed must be from 0 to {2**32 - 1}, not {seed}.")
    counts = {"num_envs": num_envs, "action_repeat": action_repeat, "frame_stack": frame_stack}
    counts |= {"max_episode_steps": max_episode_steps, "pixels": pixels, "history": history}
    for name, count in counts.items():
        if count is not None and count < 1:
            raise EnvError(f"{name} must be at least 1, not {count}.")
    num_envs, max_episode_steps, pixels = (
        count and int(count) for count in (num_envs, max_episode_steps, pixels)
    )
    action_repeat, frame_stack = int(action_repeat), int(frame_stack)
    limits = action_repeat, max_episode_steps, frame_stack, reset_cost
    roles: dict[str, Any] = {"action_masks": action_masks, "privileged": privileged, "info": info}
    roles |= {"history": int(history), "last_action": last_action}
    if simulator != "default":
        unfit = {"--env-kwargs": kwargs, "--pixels": pixels, "--subprocess-envs": subprocess}
        unfit["--controller"] = controller is not None
        _check_pool(simulator, name_or_factory, unfit)
        return _pool_env(canonical_name(name_or_factory), seed, num_envs or 1, limits, **roles)
    if pixels:
        enable_rendering()
    factory = SimulatorFactory(name_or_factory, kwargs, bool(pixels), copies_only)
    first = factory.take_any(seed)
    if not isinstance(first, Simulator):
        if pixels or subprocess:
            flag = "--pixels" if pixels else "--subprocess-envs"
            raise EnvError(f"{flag} needs single envs, and this is a batch with no members.")
        if controller is not None:
            raise EnvError(NEEDS_SINGLES)
        kind = GymVectorEnv if isinstance(first, VectorEnv) else NativeEnv
        return kind(first, seed, *limits, **roles)
    members = factory.members
    seeds = env_seeds(seed, num_envs or members or 1)
    # An env may hold threads or a GL context, which a fork does not keep: a process builds its own.
    apart = subprocess and not (factory.is_instance or members)
    simulators = [first] if apart else factory.take_beside(first, seeds[1:])
    features = features if controller is None else features[:-1]
    spaces = _spaces_of(first, features, pixels, action_masks, privileged)
    spaces = with_side_masks(spaces, first, factory) if action_masks else spaces
    costs = count_costs(first, factory, costs, spaces)
    spaces = replace(spaces, costs=costs, time_limit=first.time_limit)
    spaces = spaces if controller is None else with_correction(spaces, max_correction)

    def member(made: Simulator | None, own: int) -> Member:
        # Forks would all draw the same numbers from the global generators.
        options = {"pixels": bool(pixels), "seeds_globals": subprocess}
        return make_member(
            made or factory.take(own), spaces, controller, seeds.index(own), **options
        )

    if apart:
        first.close()
    pairs = zip([None] * len(seeds) if apart else simulators, seeds, strict=True)
    if subprocess:
        batch = SingleEnvs([RemoteMember(partial(member, *p), spaces, info) for p in pairs], seed)
    else:
        batch = SingleEnvs([member(*pair) for pair in pairs], seed)
    batched = num_envs is not None or members > 0
    return SimulatorEnv(Episodes(batch, *limits, info, int(history), last_action), batched, members)


def _spaces_of(
    first: Simulator,
    stored: Sequence[Feature],
    pixels: int | None,
    action_masks: bool,
    privileged: Sequence[str],
) -> Spaces:
    """Choose what the policy observes, and set masks and privileged entries apart."""
    spaces, as_stored = first.spaces, {(f.path, f.shape): f for f in stored}
    features = offered = [as_stored.get((f.path, f.shape), f) for f in spaces.features]
    if isinstance(first, TorchRLSimulator) and not spaces.agents:
        offered = torchrl_entries(first.env)
        if stored and {f.path for f in stored} <= {f.path for f in offered}:
            features = list(stored)
    if pixels:
        if spaces.agents:
            raise EnvError("Several agents cannot observe images; leave out --pixels.")
        features = [Feature((), (pixels, pixels, 3), image=True)]
    return with_roles(replace(spaces, features=tuple(features)), action_masks, privileged, offered)


def _check_pool(simulator: str, source: EnvSource, unfit: dict[str, Any]) -> None:
    if simulator != "envpool":
        raise EnvError(f"The simulator must be default or envpool, not {simulator!r}.")
    if not isinstance(source, str) or ":" in source:
        raise EnvError("--simulator envpool takes a dm_control task or a Gymnasium id by its name.")
    for flag, is_given in unfit.items():
        if is_given:
            raise EnvError(f"--simulator envpool takes no {flag}. Leave one of them out.")


def _pool_env(name: str, seed: int, count: int, limits: _Limits, **roles: Any) -> FlatEnv:
    usual = SimulatorFactory(name).take(seed)  # it gives the layout
    usual.close()
    if usual.may_hide_masks and roles["action_masks"] and usual.spaces.action.discrete:
        raise EnvError(f"EnvPool gives no action masks for {name}. {NO_MASKS}")
    pool = make_pool(name, is_suite_task(name), usual.spaces, count, member_seed(seed))
    spaces = replace(usual.spaces, time_limit=usual.time_limit)
    return GymVectorEnv(pool, seed, *limits, spaces=spaces, **roles)


def _next_seed() -> int:
    """Return 0, and then other seeds: a script repeats itself, and yet its envs differ."""
    if multiprocessing.parent_process() is not None:  # its siblings count from the same number
        return secrets.randbits(32)
    count = next(_unseeded)
    return derive_seed(0, _UNSEEDED_STREAM, count) if count else 0
