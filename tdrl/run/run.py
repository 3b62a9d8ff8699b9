"""A run: its clock, its folder, the parts in its checkpoint, and who observes it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any, Generic, Self, TypeVar

from tensordict import TensorDictBase
from torch import nn
from torchrl.collectors import BaseCollector
from torchrl.envs import EnvBase

from tdrl.buffers import EpisodicBuffer
from tdrl.config.effects import warn_of_idle_settings
from tdrl.config.init import with_init
from tdrl.config.origin import opening_run
from tdrl.config.run_config import RunConfig
from tdrl.envs import FlatEnv, SimulatorEnv
from tdrl.envs.episodes import derive_seed
from tdrl.envs.registry import NO_ENV
from tdrl.errors import BrokerError, DivergedError, EnvError, TdrlError, log
from tdrl.modules import Policy, as_policy
from tdrl.modules.specs import with_action_range, with_stored_range
from tdrl.objectives import Constraint
from tdrl.observers.loggers import require_loggers
from tdrl.observers.metrics import Callback, MetricsLog
from tdrl.observers.standard import as_observer, standard_observers
from tdrl.parallel import ranks
from tdrl.protocols import Observer, Source, Stateful
from tdrl.randomness import GlobalRandomState
from tdrl.run import builders, checkpoint
from tdrl.run.capacity import default_capacity
from tdrl.run.devices import with_device
from tdrl.run.envs import RunEnvs
from tdrl.run.folder import RunFolder
from tdrl.run.init import start_from_init
from tdrl.run.no_env import NoEnvs
from tdrl.run.process import take_process
from tdrl.run.reuse import Reuse
from tdrl.run.signals import StopSignals
from tdrl.run.sources import drive

Config = TypeVar("Config", bound=RunConfig)
_GLOBAL_STREAM = 2  # a branch of the run's seed


class Run(Generic[Config]):
    """A context that seeds the process, and gives a training loop its folder and its clock.

    Build the parts inside it, and hand them to a loop. The loop calls `begin`, then `collect` and
    `advance` for each batch, and at last `finish`. Evaluation, logs, progress and videos are
    observers, which the run tells of each of these.

    Args:
        config: The settings. Inside the context, `run.config` has every one filled in.
        callbacks: Each gets every row of `metrics.jsonl`, and can return true to end the run.
        observers: `Observer`s of your own, and TorchRL `Logger`s. They hear of each event before
            the standard observers do.

    Attributes:
        step: The frames so far, summed over envs and ranks; or the updates, when offline.
        reused_frames: The frames of earlier data that the buffer started with.
        reuse: Joins that data to the buffer, and relabels goals.
        constraint: If it is set before the loop, its multipliers follow the episodes' costs.
        latest_batches: What `collect` last gave each rank, for statistics that all must share.
    """

    policy: Policy

    def __init__(
        self, config: Config, callbacks: Sequence[Callback] = (), observers: Sequence[Any] = ()
    ) -> None:
        self.config, self._callbacks = config, callbacks
        self.observers: list[Observer] = [as_observer(observer) for observer in observers]
        own = {
            "callbacks": callbacks,
            "observers": [o for o in observers if isinstance(o, Observer)],
        }
        self._objects = [name for name, given in own.items() if given]
        self.step = self.reused_frames = 0
        self.buffer: EpisodicBuffer | None = None
        self.reuse = Reuse(self)
        self.constraint: Constraint | None = None
        self.latest_batches: list[TensorDictBase] = []
        self.training_envs: list[FlatEnv] = []
        self._parts: dict[str, Stateful] = {}
        self._random = GlobalRandomState()
        self._step_before, self._saved_at = 0, -1
        self._begun = self._stopping = self._wants_checkpoint = False

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            self.cleanup = stack
            stack.enter_context(opening_run(type(self.config)))
            self.start_folder = Path.cwd()  # an env may leave it
            require_loggers(self.config.logger)
            given = self.config
            self.config = with_init(given).with_env()
            self.team = take_process(self.config, self.cleanup)
            if self.config.env_name == NO_ENV and self.config.eval_env is None:
                self.envs: RunEnvs | NoEnvs = NoEnvs(self.config)
                self.config = replace(self.config, eval_episodes=0, video=False)
            else:
                self.envs = RunEnvs(self.config, self.cleanup)
            bounds = self.config.action_low, self.config.action_high
            self.spaces = with_action_range(self.envs.spaces, *bounds)
            if self.config.resume or self.config.init:
                self.spaces = with_stored_range(self.spaces)
            if self.envs.vector_size:
                self.config = replace(self.config, num_envs=self.envs.vector_size)
            self._resolve_settings()
            warn_of_idle_settings(given, self.config)
            if self.team.rank == 0:
                self._open_folder()
            self.config = ranks.follow(
                self.config, self.team, None if self.team.rank else self.path
            )
            if self.team.rank:
                self._open_folder()
            self._saved = ranks.common_checkpoint(self.team, self.folder.checkpoint, self._saved)
            self._random.seed(derive_seed(self.config.seed, _GLOBAL_STREAM))
            self.cleanup = stack.pop_all()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        with self.cleanup:
            if not self._begun or not isinstance(error, EnvError | BrokerError | DivergedError):
                return
            if not isinstance(error, DivergedError):  # the learner and the buffer are still sound
                try:
                    self.save()
                except DivergedError as cause:  # weights that are not finite upset the env
                    error = cause
            what, advice = "stopped", f", for --resume {self.path}"
            if isinstance(error, DivergedError):  # resuming would repeat it
                what = "diverged"
                advice = f". To go on with other settings, such as a lower --lr: --init {self.path}"
            raise type(error)(
                f"The run {what} at step {self.step:,}. {error}\nIts checkpoint of step "
                f"{self._saved_at:,} is kept{advice}"
            ) from error

    @property
    def path(self) -> Path:
        """The run's folder."""
        return self.folder.path

    @property
    def resuming(self) -> bool:
        """Whether `begin` has a checkpoint to restore, or has restored one."""
        return self._saved is not None

    @property
    def done(self) -> bool:
        """Whether the run has all of its steps, or was asked to stop."""
        return self.step >= self.config.steps or self._stopping

    @property
    def frames_per_row(self) -> int:
        """How far each step of a batch advances the run; every rank has such a batch."""
        return self.config.frames_per_decision * self.team.size

    def due(self, period: int) -> bool:
        """Tell whether the last batch passed a multiple of `period` steps. 0 is never due."""
        return period > 0 and self.step // period > self._step_before // period

    def stop(self) -> None:
        """End the run in good order after the present batch. It can be resumed."""
        self._stopping = True

    def register(self, name: str, part: Stateful) -> None:
        """Keep a part's state in the checkpoint. A resumed run restores it when its loop begins.

        Args:
            name: The part's name in the checkpoint.
            part: Any object with `state_dict` and `load_state_dict`.
        """
        if not isinstance(part, Stateful):
            raise TdrlError(f"{name} needs state_dict and load_state_dict to join the checkpoint.")
        if self._begun:
            raise TdrlError(f"Register {name} before the loop begins, or it cannot be restored.")
        if self._parts.setdefault(name, part) is not part:
            raise TdrlError(f"The checkpoint has another part named {name!r}: choose a new name.")

    def make_env(self) -> SimulatorEnv:
        """Build the training env that the config describes. It is closed with the run."""
        self.training_envs.append(env := self.envs.training(self.config))
        env.spaces = replace(env.spaces, action_range=self.spaces.action_range)
        return env

    def make_collector(
        self,
        policy: nn.Module,
        steps_per_batch: int,
        queue_length: int = 4,
        *,
        env: EnvBase | None = None,
        policy_factory: str | None = None,
    ) -> BaseCollector:
        """Build TorchRL's `Collector`, or a `RabbitMQCollector` if there are workers or a broker.

        Args:
            policy: An `Explorer`, or any `TensorDictModule` that acts.
            steps_per_batch: Batches have the shape [envs, steps_per_batch].
            queue_length: The chunks that may wait in the broker before workers are held back.
            env: What a local collector steps; by default, a new `make_env()`.
            policy_factory: `module:function`, with which workers build a policy of your own.
        """
        if self.config.distributed:
            options = {"queue_length": queue_length, "policy_factory": policy_factory}
            return builders.remote_collector(self, policy, steps_per_batch, env, **options)
        return builders.local_collector(self, policy, steps_per_batch, env)

    def open_buffer(
        self,
        capacity: int | None,
        start_from: str | Path | Sequence[str | Path] | None = None,
        **sampling: Any,
    ) -> EpisodicBuffer:
        """Open the buffer in the run's folder: a new one, or a resumed run's own.

        With `her` it relabels goals. With `buffer_share`, what is returned stands for the buffer,
        and samples that share of each batch from `start_from`, which is not copied.

        Args:
            capacity: The decisions that it holds. If None, 1,000,000, or more if the run needs it.
            start_from: Earlier runs or buffers, whose newest episodes a new buffer starts with.
            sampling: How it is read, as `EpisodicBuffer` takes it: `sampler`, `n_step` and so on.
                With `accept`, the data may differ from the run in these, as with `--accept`.
        """
        sources = [start_from] if isinstance(start_from, str | PathLike) else start_from or []
        capacity = capacity or self._default_capacity(self.config, 10**6)
        buffer: EpisodicBuffer = builders.open_buffer(self, capacity, sources, sampling)
        return buffer

    def begin(
        self,
        policy: nn.Module,
        loss: Any = None,
        source: Source | None = None,
        parts: Mapping[str, Stateful] | None = None,
    ) -> None:
        """Restore the registered parts or save the first checkpoint, and start the observers.

        Args:
            policy: What is evaluated, saved and filmed: a `Policy`, or any `TensorDictModule`.
            loss: If it has `estimate_value`, evaluations include the value diagnostic.
            source: Where the batches will come from.
            parts: More parts to register, by name.
        """
        self.reuse.check_applied()
        self.policy = as_policy(policy, self.spaces)
        self.source = drive(source, self)
        for name, part in (parts or {}).items():
            self.register(name, part)
        for number, part in enumerate(o for o in self.observers if isinstance(o, Stateful)):
            self.register(f"observer {number}", part)
        self.observers += [self.reuse, *standard_observers(self, loss, self._callbacks)]
        self.register("source", self.source)
        self.register("run", self)
        self.register("metrics", self.metrics)
        self.register("random", self._random)  # last, since restoring the others may draw
        if self._saved is None:
            if self.config.init is None:
                self.reuse.observe_earlier_data()
            else:  # new statistics would change how its policy acts
                start_from_init(self, loss, self._parts)
            ranks.align(self.team, self._parts)
            self._write_checkpoint()
        else:
            self._restore(self._saved)
        self.folder.mark_started()
        self._begun = True
        self.signals = StopSignals(self.path.parents[1] if self.team.rank else self.path)
        self.cleanup.callback(self.signals.restore)
        for observer in self.observers:
            observer.on_start(self)
            self.cleanup.callback(observer.on_close, self)

    def share_policy(self) -> None:
        """Let the source act with the policy as it is now."""
        self.source.share_policy()

    def collect(
        self, batches: Iterator[TensorDictBase], finish: Callable[[], object] | None = None
    ) -> TensorDictBase:
        """Return the next batch of the source's iterator, once the observers have seen it.

        Args:
            batches: The source's iterator.
            finish: Completes what ran beside the collection, before the observers are called.
        """
        batch = self.source.next(batches)
        if finish is not None:
            finish()
        self.latest_batches = [] if batch.is_empty() else ranks.batches_of_all(self.team, batch)
        if self.latest_batches:
            self.notify("on_batch", batch)
        return batch

    def advance(self, batch: TensorDictBase, counts: bool = True) -> None:
        """Count a batch that has been stored and learned from, and do whatever has come due.

        One that was left out is given with `counts=False`.
        """
        frames = batch.numel() * self.frames_per_row if counts else 0
        self._step_before, self.step = self.step, self.step + frames
        self.notify("on_step")
        crowded = self.buffer is not None and not self.buffer.can_take(batch.numel())
        wishes = [self.signals.received or 0, self._stopping, self._wants_checkpoint or crowded]
        # All ranks save, and stop, after the same batch.
        signal, stopping, saving = map(max, zip(*self.team.gather(bytes(wishes)), strict=True))
        self._stopping = bool(stopping)
        if saving or self.due(self.config.checkpoint_every) or self.done:
            with ranks.saving_together(self.team, self.folder.checkpoint):
                self.save()
        if signal:
            self.signals.note(signal)
            self.stop_if_signalled()

    def finish(self) -> None:
        """Let the observers complete their work: the last evaluation, the plot and the video."""
        self.notify("on_finish")

    def notify(self, event: str, *details: Any) -> None:
        """Call the `Observer` method named `event` on every observer."""
        for observer in self.observers:
            getattr(observer, event)(self, *details)

    def request_checkpoint(self) -> None:
        """Have the run save after the present batch, when all parts are in step."""
        self._wants_checkpoint = True

    def save(self) -> None:
        """Write the checkpoint and the policy now. Call it only between two batches."""
        self._write_checkpoint()
        self.notify("on_checkpoint")

    def stop_if_signalled(self) -> None:
        """Save and raise `Interrupted`, if Ctrl-C or SIGTERM has come."""
        if self.signals.received:
            if self._saved_at != self.step:
                self.save()
            self.signals.raise_if_received()

    def state_dict(self) -> dict[str, Any]:
        """Return the clock's part of a checkpoint."""
        return {"step": self.step, "reused_frames": self.reused_frames, "ranks": self.team.size}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Set the clock from its part of a checkpoint."""
        self.step = self._step_before = state["step"]
        self.reused_frames = state["reused_frames"]

    def _resolve_settings(self) -> None:
        is_unset = getattr(self.config, "capacity", 0) is None
        config: Any = with_device(self.config.with_spaces(self.spaces), self.spaces)
        if is_unset and config.capacity:
            config = replace(config, capacity=self._default_capacity(config, config.capacity))
        self.config = config

    def _default_capacity(self, config: RunConfig, usual: int) -> int:
        return default_capacity(config, usual, getattr(self.envs.evaluation, "time_limit", None))

    def _open_folder(self) -> None:
        if self.config.resume is not None:
            self.config.check_resumes(self.start_folder / Path(self.config.resume).expanduser())
        self.folder = folder = RunFolder(self.config, self.start_folder)
        self.cleanup.callback(
            lambda: folder.release() if self.config.resume or self._begun else folder.abandon()
        )
        self.metrics = MetricsLog(folder.metrics)
        self._saved = folder.read_checkpoint(self.config, self.team.size)
        if self._saved is None:
            self.config.write(folder.path, bool(self.spaces.masks), self._objects)

    def _write_checkpoint(self) -> None:
        checkpoint.save_checkpoint(self.folder.checkpoint, self._parts)
        self._saved_at, self._wants_checkpoint = self.step, False
        self.policy.save(self.path)

    def _restore(self, states: dict[str, Any]) -> None:
        checkpoint.require_all(self._parts, states)
        checkpoint.restore(self._parts, states)
        states.clear()  # they are as large as the parts
        if len(set(ranks.exchange(self.team, self.step))) > 1:
            log.warning("The ranks' checkpoints are of different steps; all take rank 0's.")
            ranks.align(self.team, self._parts)
        if self.buffer is not None:
            builders.note_time_limit(self.buffer, self.config.max_episode_steps)
        self.config.write(self.path, bool(self.spaces.masks), self._objects)
        self._saved_at = self.step
        log.info(f"Resuming {self.path} from step {self.step:,}.")
