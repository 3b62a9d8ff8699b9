"""How many steps a run's buffer needs room for."""

import math
from typing import Any

from tdrl.config.rules import Rules
from tdrl.spaces import Spaces

_BATCHES = 40  # a buffer can take a fortieth of its capacity between two commits


def default_capacity(config: Any, spaces: Spaces, usual: int | None = None) -> int:
    """Return `usual`, or more if the run's batches or its episodes in progress need it.

    Args:
        usual: By default 1,000,000, or 100,000 with images.
    """
    envs = max(config.workers, 1) * config.num_envs
    in_progress = envs * longest_episode(config, spaces.time_limit)
    whole_run = config.steps // config.frames_per_decision
    needed = ample(min(in_progress, whole_run), config.num_envs * config.steps_per_collection)
    return max(usual or (100_000 if spaces.images else 1_000_000), needed)


def replay_capacity(rules: Rules, usual: int | None = None) -> int:
    """Return `default_capacity`, or more if the earlier data that is copied in needs it."""
    copied = 0 if rules.config.buffer_share else rules.task.earlier_rows
    return max(default_capacity(rules.config, rules.spaces, usual), copied)


def longest_episode(config: Any, time_limit: int | None) -> int:
    """Return the most decisions of an episode, or 0 if there is no known limit."""
    frames = min(filter(None, (config.max_episode_steps, time_limit)), default=0)
    return math.ceil(frames / int(config.action_repeat))


def ample(in_progress: int, batch: int) -> int:
    """Return room for two rounds of episodes, since those that began together are evicted so."""
    return max(2 * (in_progress + batch), _BATCHES * batch)
