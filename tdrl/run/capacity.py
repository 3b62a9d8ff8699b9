"""Whether a run's buffer has room for its batches, and for its episodes in progress."""

import math
from typing import TYPE_CHECKING, Any

from tdrl.buffers.transfer import open_all, room_for
from tdrl.config.run_config import RunConfig
from tdrl.errors import TdrlError

if TYPE_CHECKING:
    from tdrl.run.run import Run

_BATCHES = 40  # a buffer can take a fortieth of its capacity between two commits


def default_capacity(config: RunConfig, usual: int, time_limit: int | None) -> int:
    """Return `usual`, or more if the run's batches, episodes in progress or earlier data need it.

    Args:
        time_limit: The frames after which the env ends an episode by itself, if that is known.
    """
    length = getattr(config, "steps_per_collection", getattr(config, "steps_per_batch", 1))
    batch = config.num_envs * length
    in_progress = max(config.workers, 1) * config.num_envs * _longest_episode(config, time_limit)
    whole_run = config.steps // config.frames_per_decision
    copies = config.resume is None and not getattr(config, "buffer_share", None)
    earlier = sum(map(room_for, open_all(*getattr(config, "buffers", ())))) if copies else 0
    return max(usual, earlier, _ample(min(in_progress, whole_run), batch))


def check_room(run: "Run[Any]", source: object) -> None:
    """Refuse a capacity that cannot work, before the first step.

    A batch has to fit between two checkpoints, and only finished episodes can be evicted. Where
    their length is not known beforehand, the buffer splits those that grow too long.
    """
    buffer, config = run.buffer, run.config
    if buffer is None:
        return
    batch, env = getattr(source, "requested_frames_per_batch", 0), getattr(source, "env", None)
    own = next((each for each in run.training_envs if each is env), None)
    envs, longest = 0, 0
    if own is not None:
        envs, longest = own.batch_size.numel(), _longest_episode(config, own.time_limit)
    in_progress, whole_run = envs * longest, config.steps // run.frames_per_row
    remedy = f"Raise --capacity to {_ample(in_progress, batch)}, or lower --num-envs"
    if batch > min(buffer.steps_between_commits, buffer.capacity):
        raise TdrlError(
            f"A batch of {batch:,} steps is too large for a capacity of {buffer.capacity:,}. "
            f"{remedy} or --steps-per-batch."
        )
    if buffer.capacity < min(in_progress, whole_run) and not run.resuming:
        raise TdrlError(
            f"{envs:,} episodes in progress, of up to {longest:,} decisions each, do not fit in a "
            f"capacity of {buffer.capacity:,}. {remedy} or --max-episode-steps."
        )
    # Splitting early leaves data to learn from when the oldest parts are evicted.
    fits = 0 < in_progress <= buffer.capacity
    buffer.split_after = buffer.capacity if fits else buffer.capacity * 3 // 4


def _longest_episode(config: RunConfig, time_limit: int | None) -> int:
    """In decisions, or 0 if there is no known limit."""
    frames = min(filter(None, (config.max_episode_steps, time_limit)), default=0)
    return math.ceil(frames / (config.action_repeat or 1))


def _ample(in_progress: int, batch: int) -> int:
    """Episodes that began together are evicted together, so there is room for two rounds."""
    return max(2 * (in_progress + batch), _BATCHES * batch)
