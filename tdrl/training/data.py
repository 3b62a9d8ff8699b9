"""A run's buffer, with the earlier data of `--buffer` and the relabelled goals of `--her`."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from os import PathLike
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from tensordict import TensorDictBase

from tdrl.algorithms import AlgorithmConfig, OffPolicyConfig
from tdrl.algorithms.capacity import ample, default_capacity, longest_episode
from tdrl.buffers import EpisodicBuffer
from tdrl.buffers.hindsight import Hindsight
from tdrl.buffers.hindsight.goals import Goals
from tdrl.buffers.mixed import PooledBuffers, SharedReplay, reading_like
from tdrl.buffers.storage.folders import buffer_folders
from tdrl.buffers.transfer import check_compatible, copy_episodes, without_repeats
from tdrl.config.run_config import RunConfig
from tdrl.envs.building.factory import SimulatorFactory
from tdrl.envs.building.registry import NO_ENV
from tdrl.envs.plants import Plant
from tdrl.envs.probes.goals import goal_functions
from tdrl.errors import StorageError, TdrlError, log
from tdrl.modules import Policy
from tdrl.protocols import Observer, RunView
from tdrl.spaces import MASK, Spaces
from tdrl.training.checkpoint import Clock
from tdrl.training.data_origin import origin_of_run

Paths = str | PathLike[str] | Sequence[str | PathLike[str]]


class RunData(Observer):
    """Opens a run's buffer, and brings earlier data and goals into it and into the statistics.

    Attributes:
        buffer: The run's own, once it is open.
        replay: What a loop samples: that buffer, or with `buffer_share` the earlier ones too.
        plant: That of a run with `real`, which stands for any further env.
    """

    plant: Plant | None = None

    def __init__(
        self, config: RunConfig, spaces: Spaces, clock: Clock, resuming: bool, cleanup: ExitStack
    ) -> None:
        self._config, self._spaces, self._clock = config, spaces, clock
        self._resuming, self._cleanup = resuming, cleanup
        self._share = self._her_share = None
        if isinstance(config, OffPolicyConfig):
            self._share = config.buffer_share
            self._her_share = config.her_share if config.her else None
        self._shared: list[EpisodicBuffer] = []
        self._goals: Goals | None = None
        self.buffer: EpisodicBuffer | None = None
        self.replay: Any = None

    @property
    def reused_frames(self) -> int:
        """The frames of earlier data that the run started with."""
        return self._clock.reused_frames

    @property
    def buffers(self) -> list[EpisodicBuffer]:
        """The run's own buffer, and the earlier ones that it samples in place."""
        return [] if self.buffer is None else [self.buffer, *self._shared]

    def open(
        self,
        folder: Path,
        example: TensorDictBase,
        capacity: int | None,
        start_from: Paths | None,
        sampling: dict[str, Any],
    ) -> EpisodicBuffer:
        """Do the work of `Run.open_buffer`. `example` is a step of the run's env."""
        config, accept = self._config, sampling.pop("accept", ())
        sampling |= {"frame_stack": self._spaces.frame_stack, "stacked_input": True}
        sampling |= {"history": self._spaces.history} | self._hindsight()
        # Our envs and memories always give these, and our losses do not read them.
        unread = {"is_init", "recurrent_state"} if getattr(config, "recurrent", 0) else {"is_init"}
        sampling.setdefault("drop", sorted(unread - {*sampling.get("keep", ())}))
        if self.plant is not None:  # the others may learn from what they see
            plain = sampling.keys() - {"hindsight", "transform", "reward"}
            self._sampling = copy.deepcopy({name: sampling[name] for name in plain})
        earlier = self._open_earlier(config.buffers if start_from is None else start_from, sampling)
        if self._resuming:
            buffer = EpisodicBuffer.open(folder, write=True, **sampling)
        else:
            if capacity is None and isinstance(config, AlgorithmConfig):
                capacity = config.capacity
            origin = origin_of_run(config, self._spaces, earlier[0].origin if earlier else None)
            capacity = capacity or default_capacity(config, self._spaces, 1_000_000)
            buffer = EpisodicBuffer(folder, capacity, origin=origin.accepting(accept), **sampling)
        self.buffer = buffer
        # Only checkpoints commit, or the buffer would get ahead of the rest of the run.
        self._cleanup.callback(buffer.close, commit=False)
        # The files grow as they are filled, so a short run needs room only for its own steps.
        copied = 0 if self._share else sum(map(len, earlier))
        own = 0 if config.offline else self._decisions
        buffer.declare(example, max(copied + own, len(buffer), 1))
        if self._resuming:
            buffer.verify()
        self.replay = self._share_with(buffer, earlier) if self._share else _filled(buffer, earlier)
        if earlier:
            rows = sum(map(len, earlier)) if self._share else len(buffer)
            self._clock.reused_frames = rows * buffer.action_repeat
        replay: EpisodicBuffer = self.replay
        return replay

    @contextmanager
    def stand_in(self, capacity: int) -> Iterator[EpisodicBuffer]:
        """Give an empty buffer whose rows are laid out as those of a plant's own."""
        sampling = copy.deepcopy(self._sampling)
        with TemporaryDirectory() as folder, EpisodicBuffer(folder, capacity, **sampling) as buffer:
            yield buffer

    def blocks(self) -> Iterator[TensorDictBase]:
        """Yield the episodes that a new run starts with, copied or shared, several to a block."""
        for buffer in self.buffers:
            yield from buffer.episodes().blocks(buffer.history)

    def check_applied(self) -> None:
        """Refuse settings that the script has given no chance to act."""
        if self.buffer is None and (self._share or self._her_share is not None):
            name = "--buffer-share" if self._share else "--her"
            raise TdrlError(f"{name} acts on run.open_buffer's buffer, and this script has none.")

    def check_room(self, source: Any, is_own: Callable[[Any], bool]) -> None:
        """Refuse a capacity that cannot work, before the first step.

        A batch has to fit between two checkpoints, and only finished episodes can be evicted. Where
        their length is not known beforehand, the buffer splits those that grow too long.

        Args:
            is_own: Tells whether an env is the run's own, whose time limit is known.
        """
        if (buffer := self.buffer) is None:
            return
        batch, envs, longest = getattr(source, "requested_frames_per_batch", 0), 0, 0
        if is_own(getattr(source, "env", None)):
            envs = source.env.batch_size.numel()
            longest = longest_episode(self._config, source.env.time_limit)
        in_progress = envs * longest
        remedy = f"Raise --capacity to {ample(in_progress, batch)}, or lower --num-envs"
        if batch > min(buffer.steps_between_commits, buffer.capacity):
            raise TdrlError(
                f"A batch of {batch:,} steps is too large for a capacity of {buffer.capacity:,}. "
                f"{remedy} or --steps-per-batch."
            )
        if buffer.capacity < min(in_progress, self._decisions) and not self._resuming:
            raise TdrlError(
                f"{envs:,} episodes in progress, of up to {longest:,} decisions each, do not fit "
                f"in a capacity of {buffer.capacity:,}. {remedy} or --max-episode-steps."
            )
        # Splitting early leaves data to learn from when the oldest parts are evicted.
        fits = 0 < in_progress <= buffer.capacity
        buffer.split_after = buffer.capacity if fits else buffer.capacity * 3 // 4

    def note_time_limit(self) -> None:
        """Record in a resumed run's buffer that its episodes have a new time limit from now on."""
        if self.buffer is None:
            return
        origin, limit = self.buffer.origin, self._config.max_episode_steps
        played = origin.evaluation or origin
        if limit not in (None, origin.max_episode_steps, played.max_episode_steps):
            origin = replace(origin, max_episode_steps=limit).accepting("max-episode-steps")
            self.buffer.storage.ring.manifest.set_origin(origin)

    def observe_earlier_data(self, policy: Policy) -> None:
        """Start a policy's observation statistics from the episodes that the run starts with."""
        if policy.normalizes or self._spaces.images:
            for steps in self.blocks():
                policy.observe(steps)
                self._observe_goals(policy, steps)

    def on_batch(self, run: RunView, batch: TensorDictBase) -> None:
        for each in run.latest_batches:
            self._observe_goals(run.policy, each)

    @property
    def _decisions(self) -> int:
        """Those of this rank, in the whole run."""
        return self._config.steps // (self._config.frames_per_decision * self._clock.ranks)

    def _hindsight(self) -> dict[str, Hindsight]:
        config = self._config
        if self._her_share is None:
            return {}
        if config.env_name == NO_ENV:
            raise TdrlError("--her needs an env, for its compute_reward: give --env.")
        if config.action_repeat > 1 or config.reset_cost is not None:
            raise TdrlError(
                "--her takes neither an action repeat nor --reset-cost, since compute_reward "
                "could not give such a step's reward."
            )
        env: Any = self.plant and self.plant.simulator
        if env is None:
            env = SimulatorFactory(config.env, config.env_kwargs, copies_only=True).take_any(0)
            self._cleanup.callback(env.close)
        reward, terminated, dtype = goal_functions(env)
        self._goals = Goals(self._spaces, reward, terminated, dtype or np.float32)
        return {"hindsight": Hindsight(self._goals, self._her_share)}

    def _open_earlier(self, paths: Paths, sampling: dict[str, Any]) -> list[EpisodicBuffer]:
        """The earlier buffers that are needed: to be copied now, or sampled from now on."""
        if self._resuming and not self._share:
            return []
        several = [paths] if isinstance(paths, str | PathLike) else paths
        folders = [folder for path in several for folder in buffer_folders(path)]
        if self._share and not folders:
            raise TdrlError("This script opens its buffer without --buffer, so it has no share.")
        try:
            earlier = [
                EpisodicBuffer.open(folder, **(reading_like(sampling) if self._share else {}))
                for folder in folders
            ]
        except StorageError as error:
            if not self._resuming:
                raise
            raise StorageError(
                f"With --buffer-share, the run reads its earlier data in place. {error} Put it "
                "back to resume; or start a new run from this one, with --init and --buffer."
            ) from error
        for data in earlier:
            if self._spaces.masks and data.fields and (MASK,) not in {f.key for f in data.fields}:
                raise TdrlError(
                    f"The env has action masks, and {data.path} has none. Use data that was "
                    "collected with them. To ignore the masks and allow forbidden actions, give "
                    "--no-action-masks."
                )
        return without_repeats(earlier)

    def _share_with(self, buffer: EpisodicBuffer, earlier: list[EpisodicBuffer]) -> SharedReplay:
        self._shared, pool, share = earlier, PooledBuffers(earlier, buffer), self._share or 0.0
        log.info(f"{share:.0%} of every batch is from {len(pool):,} earlier steps.")
        return SharedReplay(buffer, pool, share, buffer.batch_size)

    def _observe_goals(self, policy: Policy, steps: TensorDictBase) -> None:
        """Relabelled goals may lie far from any that the env has set, and must not be clipped."""
        if self._goals is not None and policy.normalizes:
            policy.observe(self._goals.as_reached(steps))


def _filled(buffer: EpisodicBuffer, earlier: list[EpisodicBuffer]) -> EpisodicBuffer:
    for source in earlier:  # before any is copied, which takes a while
        check_compatible(source, buffer)
    for source in earlier:
        copied = copy_episodes(source, buffer)
        log.info(f"Starting from {copied:,} of the {len(source):,} steps in {source.path}.")
    if len(buffer) < sum(map(len, earlier)):
        log.warning(f"--capacity {buffer.capacity} keeps only the last {len(buffer):,} steps.")
    return buffer
