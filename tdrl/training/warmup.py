"""A run's random warm-up, played before its parts are built so that rules can see it."""

import math
import time
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from tdrl.algorithms import OffPolicyConfig
from tdrl.algorithms.many_envs import MANY_ENVS
from tdrl.envs import FlatEnv
from tdrl.envs.probes.behaviour import LONG, Behaviour, behaviour_of
from tdrl.errors import EnvError, log
from tdrl.learners.team import Team
from tdrl.randomness import GlobalRandomState, derive_seed
from tdrl.spaces import MASK, UNBOUNDED, ActionSpace, Spaces
from tdrl.training import ranks
from tdrl.training.envs import RunEnvs

_WARMUP_STREAM = 11  # a branch of the run's seed
_MOST_FRAMES = 5_000  # unless each env would then have fewer than `LONG`
_SECONDS_BETWEEN_LINES = 15


def can_play_ahead(config: Any, envs: RunEnvs, spaces: Spaces) -> bool:
    """Tell whether a resolved config begins with random steps that can be played ahead."""
    if not isinstance(config, OffPolicyConfig) or spaces.images or spaces.agents:
        return False
    action = spaces.network_action
    is_random = config.warmup > 0 and config.init is None and not config.buffers
    is_out_of_reach = config.real or (config.distributed and config.eval_env is not None)
    is_large = config.num_envs > MANY_ENVS or envs.evaluation.episodes.batch.on_gpu
    is_bounded = all(abs(bound) <= UNBOUNDED for bound in (*action.low, *action.high))
    return is_random and is_bounded and not (is_out_of_reach or is_large)


def play_warmup(config: Any, envs: RunEnvs, spaces: Spaces, team: Team) -> tuple[Behaviour, int]:
    """Play the warm-up on the training env, which keeps the steps for its collector.

    Returns:
        What all ranks have seen, and the frames that this one has played.
    """
    env, repeat, length = envs.training_ahead(config), config.action_repeat, config.steps_per_batch
    if envs.shared:  # evaluations take their turns between its episodes
        return Behaviour(), 0
    per_env = min(config.warmup, config.steps) / (config.num_envs * team.size)
    per_env = min(per_env, max(_MOST_FRAMES / config.num_envs, LONG))
    space = spaces.network_action
    if spaces.corrected:  # as close to the controller as the exploration that follows
        high = tuple(bound / 2 for bound in space.high)
        space = replace(space, low=tuple(-bound for bound in high), high=high)
    with GlobalRandomState().forked(seed := derive_seed(config.seed, _WARMUP_STREAM)):
        env.played = _random_steps(env, space, math.ceil(per_env / (repeat * length)), length, seed)
    single, key = env.played.copy(), ("next", "observation")
    single[key] = single[key][..., : spaces.unstacked.observation_size]  # without any history
    frames, seen = single.numel() * repeat, behaviour_of(single, repeat)
    # Another repeat needs a second warm-up, and envs that can hold an action.
    if config.steps <= 2 * frames * team.size or env.fault or not envs.can_repeat():
        seen = replace(seen, time_scale=None)
    every = [Behaviour(**each) for each in ranks.exchange(team, vars(seen))]
    return next((each for each in every if each.terminates), every[0]), frames


def _random_steps(env: FlatEnv, space: ActionSpace, batches: int, length: int, seed: int) -> Any:
    """If the env fails, the run still gets the whole batches before that, and can be resumed."""
    steps: list[Any] = []
    now, last_line = env.reset(), time.monotonic()
    generator, dtype = np.random.default_rng(seed), env.action_spec.dtype
    for index in range(batches * length):
        masks = now[MASK].numpy() if MASK in now else [None] * len(now)
        actions = np.stack([space.random(generator, mask) for mask in masks])
        try:
            step, now = env.step_and_maybe_reset(
                now.set("action", torch.tensor(actions, dtype=dtype))
            )
        except EnvError as error:
            if index < length:
                raise
            steps, env.fault = steps[: index - index % length], error
            break
        steps.append(step)
        if time.monotonic() > last_line + _SECONDS_BETWEEN_LINES:
            log.info(f"{index / (batches * length):.0%} of the random warm-up is played.")
            last_line = time.monotonic()
    return torch.stack(steps, 1).contiguous()
