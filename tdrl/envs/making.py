"""`make_env`."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from tdrl.envs.batched import SimulatorEnv, Stream
from tdrl.envs.costs import count_costs
from tdrl.envs.episodes import EpisodeStream, env_seeds
from tdrl.envs.mujoco_setup import enable_rendering
from tdrl.envs.processes import RemoteStream
from tdrl.envs.simulators import Simulator
from tdrl.envs.sources import EnvSource, Supply
from tdrl.errors import EnvError
from tdrl.spaces import Feature


def make_env(
    name_or_factory: EnvSource,
    seed: int = 0,
    *,
    num_envs: int | None = None,
    action_repeat: int = 1,
    max_episode_steps: int | None = None,
    reset_cost: float | None = None,
    kwargs: Mapping[str, Any] | None = None,
    pixels: int | None = None,
    frame_stack: int = 1,
    subprocess: bool = False,
    copies_only: bool = False,
    costs: int | None = None,
) -> SimulatorEnv:
    """Build an `EnvBase` with flat float32 observations, and uint8 images.

    Args:
        name_or_factory: `cheetah-run`, `Hopper-v5`, `module:factory`; or an env, or a function that
            returns one. That is a Gymnasium env or vector env, a dm_env, an `EnvBase` or a
            PettingZoo parallel env.
        seed: the first env's first episode is the simulator's own for this seed; every other
            episode has a seed derived from it.
        num_envs: the batch size. If None, it is a vector env's own, or else there is no batch.
        action_repeat: simulator frames per step; their rewards are summed.
        max_episode_steps: truncate episodes after this many frames, if they last that long.
        reset_cost: on termination, take this off the reward, reset, and go on with the episode.
        kwargs: for the env's constructor.
        pixels: observe only rendered frames, this many pixels wide and high.
        frame_stack: how many of the latest images are joined along their channels.
        subprocess: step each env in a process of its own.
        copies_only: leave an env that is given as an instance untouched.
        costs: how many a Gymnasium env has, if it does not say. If None, a spare env is tried out.
    """
    if not 0 <= seed < 2**32:
        raise EnvError(f"seed must be from 0 to {2**32 - 1}, not {seed}.")
    counts = {"num_envs": num_envs, "action_repeat": action_repeat, "frame_stack": frame_stack}
    for name, count in (
        counts | {"max_episode_steps": max_episode_steps, "pixels": pixels}
    ).items():
        if count is not None and count < 1:
            raise EnvError(f"{name} must be at least 1, not {count}.")
    if pixels:
        enable_rendering()
    supply = Supply(name_or_factory, kwargs, render=bool(pixels), copies_only=copies_only)
    first = supply.take(seed)
    members = supply.members
    seeds = env_seeds(seed, num_envs or members or 1)
    # An env may hold threads or a GL context, which a fork does not keep: a process builds its own.
    apart = subprocess and not (supply.is_instance or members)
    simulators = [first, *(supply.take(own) for own in seeds[1:] if not apart)]
    spaces = replace(first.spaces, costs=count_costs(first, supply, costs))
    if pixels:
        if spaces.agents:
            raise EnvError("Several agents cannot observe images; leave out --pixels.")
        spaces = replace(spaces, features=(Feature((), (pixels, pixels, 3), image=True),))
    spaces = replace(spaces, frame_stack=frame_stack if spaces.images else 1)

    def stream(simulator: Simulator | None, own: int) -> EpisodeStream:
        limits = action_repeat, max_episode_steps, reset_cost
        return EpisodeStream(simulator or supply.take(own), own, *limits, spaces, bool(pixels))

    if apart:
        first.close()
    pairs = zip([None] * len(seeds) if apart else simulators, seeds, strict=True)
    streams: list[Stream] = [
        RemoteStream(partial(stream, *pair), spaces) if subprocess else stream(*pair)
        for pair in pairs
    ]
    return SimulatorEnv(streams, batched=num_envs is not None or members > 0, members=members)
