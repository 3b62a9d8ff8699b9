"""The rules by which the `fast` preset suits its settings to a large batch of envs."""

import math
from typing import Any

from tdrl.algorithms.rules import open_to_rules
from tdrl.spaces import Spaces

MANY_ENVS = 64
"""Up to this many envs, no setting depends on their number."""


def ppo_scaling(config: Any) -> dict[str, Any]:
    """Return those of PPO's settings that follow from the number of envs and were not chosen.

    Rollouts get shorter, down to 16 steps, and each is cut into 32 minibatches. So the updates
    that a rollout takes stay the same, and a run has at least 100 rollouts.
    """
    envs = config.num_envs
    if envs <= MANY_ENVS or config.preset != "fast" or config.episodes_per_batch:
        return {}
    length = max(
        _power_of_two(128 * MANY_ENVS / envs), 16, math.ceil((config.batch_size or 0) / envs)
    )
    if config.recurrent:
        length += -length % config.sequence_length
    settings = open_to_rules(config, {"steps_per_batch": length})
    rows = envs * settings.get("steps_per_batch", config.steps_per_batch)
    rules = {"batch_size": max(rows // 32, min(rows, 128)), "epochs": 4, "lr": 1e-3}
    frames = rows * config.frames_per_decision
    return settings | open_to_rules(config, rules | _lengths(config, 100 * frames, 20 * frames))


def sac_scaling(config: Any, spaces: Spaces) -> dict[str, Any]:
    """Return those of SAC's settings that follow from the number of envs and were not chosen.

    With g the square root of envs / 64, minibatches grow g times, and each step of all envs earns
    64 / g updates, or at least 16. The run and the buffer have room for each env's whole episode.
    """
    envs = config.num_envs
    if envs <= MANY_ENVS or config.preset != "fast":
        return {}
    growth, frames = math.sqrt(envs / MANY_ENVS), envs * config.frames_per_decision
    rules = {
        "steps_per_batch": 1,
        "batch_size": min(_power_of_two(config.batch_size * growth), 1024),
        "updates_per_step": config.updates_per_step * max(MANY_ENVS / growth, 16) / envs,
        "warmup": max(config.warmup or 0, 10 * frames),
    }
    if not spaces.images:
        rules["capacity"] = max(1_000_000, 1_250 * envs)
    return open_to_rules(config, rules | _lengths(config, 1_000 * frames, 200 * frames))


def _lengths(config: Any, run: int, period: int) -> dict[str, int]:
    periods = {
        name: max(getattr(config, name), period) for name in ("eval_every", "checkpoint_every")
    }
    return periods | {"steps": max(config.steps, run)}


def _power_of_two(value: float) -> int:
    return int(2 ** round(math.log2(value)))
