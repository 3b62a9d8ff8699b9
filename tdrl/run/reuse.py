"""What a run does with earlier data and with goals: `--buffer`, `--buffer-share` and `--her`."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from tensordict import TensorDictBase

from tdrl.buffers import EpisodicBuffer
from tdrl.buffers.hindsight import Hindsight
from tdrl.buffers.hindsight.goals import Goals
from tdrl.buffers.shared import PooledBuffers, SharedReplay, reading_like
from tdrl.buffers.storage.folders import buffer_folders
from tdrl.buffers.transfer import check_compatible, copy_episodes
from tdrl.envs.goals import goal_functions
from tdrl.envs.registry import NO_ENV
from tdrl.envs.sources import SimulatorFactory
from tdrl.errors import StorageError, TdrlError, log
from tdrl.protocols import Observer

if TYPE_CHECKING:
    from tdrl.run.run import Run


class Reuse(Observer):
    """Brings earlier data and relabelled goals into a run's buffer, and into its statistics.

    Attributes:
        shared: The earlier buffers that are sampled in place.
        goals: The env's goals, if they are relabelled.
    """

    def __init__(self, run: "Run[Any]") -> None:
        self._run = run
        self.shared: list[EpisodicBuffer] = []
        self.goals: Goals | None = None

    @property
    def share(self) -> float | None:
        """The part of every batch that comes from earlier buffers, if they are kept apart."""
        return getattr(self._run.config, "buffer_share", None)

    def hindsight(self) -> dict[str, Hindsight]:
        """Return the argument of `EpisodicBuffer` that relabels goals, if the run does that."""
        run, config = self._run, self._run.config
        if not getattr(config, "her", False):
            return {}
        if config.env_name == NO_ENV:
            raise TdrlError("--her needs an env, for its compute_reward: give --env.")
        if (config.action_repeat or 1) > 1 or config.reset_cost is not None:
            raise TdrlError(
                "--her takes neither an action repeat nor --reset-cost, since compute_reward "
                "could not give such a step's reward."
            )
        env = SimulatorFactory(config.env, config.env_kwargs, copies_only=True).take_any(0)
        run.cleanup.callback(env.close)
        reward, terminated, dtype = goal_functions(env)
        self.goals = Goals(run.spaces, reward, terminated, dtype or np.float32)
        return {"hindsight": Hindsight(self.goals, config.her_share)}

    def open_sources(
        self, paths: Sequence[str | Path], sampling: dict[str, Any]
    ) -> list[EpisodicBuffer]:
        """Open the earlier buffers that are needed: to be copied now, or sampled from now on."""
        paths = [folder for path in paths for folder in buffer_folders(path)]
        if self.share is None:
            return [] if self._run.resuming else [EpisodicBuffer.open(path) for path in paths]
        if not paths:
            raise TdrlError("This script opens its buffer without --buffer, so it has no share.")
        try:
            return [EpisodicBuffer.open(path, **reading_like(sampling)) for path in paths]
        except StorageError as error:
            if not self._run.resuming:
                raise
            raise StorageError(
                f"With --buffer-share, the run reads its earlier data in place. {error} Put it "
                "back to resume; or start a new run from this one, with --init and --buffer."
            ) from error

    def join(self, buffer: EpisodicBuffer, sources: Sequence[EpisodicBuffer]) -> Any:
        """Return the replay of `buffer` and its `sources`, whose frames count as reused."""
        if self.share is not None:
            self.shared, pool = list(sources), PooledBuffers(sources, buffer)
            self._run.reused_frames = len(pool) * buffer.action_repeat
            log.info(f"{self.share:.0%} of every batch is from {len(pool):,} earlier steps.")
            return SharedReplay(buffer, pool, self.share, buffer.batch_size)
        for source in sources:  # before any is copied, which takes a while
            check_compatible(source, buffer)
        for source in sources:
            copied = copy_episodes(source, buffer)
            log.info(f"Starting from {copied:,} of the {len(source):,} steps in {source.path}.")
        if len(buffer) < sum(map(len, sources)):
            log.warning(f"--capacity {buffer.capacity} keeps only the last {len(buffer):,} steps.")
        if sources:
            self._run.reused_frames = len(buffer) * buffer.action_repeat
        return buffer

    def blocks(self) -> Iterator[TensorDictBase]:
        """Yield the episodes that a new run starts with, copied or shared, several to a block."""
        for buffer in (self._run.buffer, *self.shared):
            yield from () if buffer is None else buffer.episodes().blocks()

    def check_applied(self) -> None:
        """Refuse settings that the script has given no chance to act."""
        wanted = {"--her": getattr(self._run.config, "her", False), "--buffer-share": self.share}
        for name in (name for name, value in wanted.items() if value and self._run.buffer is None):
            raise TdrlError(f"{name} acts on run.open_buffer's buffer, and this script has none.")

    def observe_earlier_data(self) -> None:
        """Start the policy's observation statistics from the episodes that the run starts with."""
        has_statistics = self._run.policy.normalizes or self._run.spaces.images
        for steps in self.blocks() if has_statistics else ():
            self._run.policy.observe(steps)
            self._observe_goals(steps)

    def on_batch(self, run: "Run[Any]", batch: TensorDictBase) -> None:
        for each in run.latest_batches:
            self._observe_goals(each)

    def _observe_goals(self, steps: TensorDictBase) -> None:
        """Relabelled goals may lie far from any that the env has set, and must not be clipped."""
        if self.goals is not None and self._run.policy.normalizes:
            self._run.policy.observe(self.goals.as_reached(steps))
