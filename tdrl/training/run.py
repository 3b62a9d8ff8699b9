"""A run: its folder, its clock, the parts in its checkpoint, and who observes it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, Generic, Self, TypeVar

from tensordict import TensorDictBase
from torch import nn
from torchrl.collectors import BaseCollector
from torchrl.envs import EnvBase

from tdrl.agents import Agent
from tdrl.buffers import EpisodicBuffer
from tdrl.config import stored
from tdrl.config.origin import Origin
from tdrl.config.own_code import own_code
from tdrl.config.record import read_config
from tdrl.config.run_config import RunConfig
from tdrl.config.same_code import require_class, resumed_origin
from tdrl.envs import FlatEnv
from tdrl.errors import TdrlError, log
from tdrl.modules import Policy, as_policy
from tdrl.modules.saving.form import POLICY_FILE
from tdrl.objectives import Constraint
from tdrl.observers.loggers import require_loggers
from tdrl.observers.metrics import Callback, MetricsLog
from tdrl.protocols import Replay, Source, Stateful
from tdrl.randomness import GlobalRandomState, derive_seed
from tdrl.training import ranks
from tdrl.training.checkpoint import Checkpoint, Clock
from tdrl.training.collecting import drive, make_source
from tdrl.training.data import Paths, RunData
from tdrl.training.failures import save_after
from tdrl.training.folder import RunFolder, is_finished, resumed_if_exists
from tdrl.training.init import start_policy
from tdrl.training.loop import train_agent
from tdrl.training.observers import own_observers, standard_observers
from tdrl.training.process import take_process
from tdrl.training.setup import ConfigPrinted, set_up
from tdrl.training.signals import StopSignals
from tdrl.training.sources import SourceDriver

Config = TypeVar("Config", bound=RunConfig)
_GLOBAL_STREAM = 2  # a branch of the run's seed


class Run(Generic[Config]):
    """A context that seeds the process, and gives training its folder and its clock.

    Build the parts inside it, and hand them to `train`. A loop of your own calls `begin`, then
    `collect` and `advance` for each batch, and at last `finish`. Evaluation, logs, progress and
    videos are observers, which the run tells of each of these.

    Args:
        config: The settings. Inside the context, `run.config` has every one decided.
        callbacks: Each gets every row of `metrics.jsonl`, and can return true to end the run.
        observers: `Observer`s of your own, and TorchRL `Logger`s. They hear of each event before
            the standard observers do.
        origin: What is recorded as having made the run; by default, the running script.
        measures: False for a trial of the set-up, which takes no step to decide settings by.

    Attributes:
        spaces: The env's observations and actions.
        agent: What `train` is training, with its loss and its learner; or None.
        policy: What is evaluated and saved, once the loop has begun.
        metrics: The log. Its `record` takes values for the next row.
        cleanup: An `ExitStack` that closes with the run.
        constraint: The cost limits, whose multipliers follow the episodes' costs.
        was_finished: Whether `resume_if_exists` has found the run finished. It is then done from
            the start: its parts are restored, and its observers hear nothing.
        latest_batches: What `collect` last gave each rank, for statistics that all must share.
    """

    policy: Policy

    def __init__(
        self,
        config: Config,
        callbacks: Sequence[Callback] = (),
        observers: Sequence[Any] = (),
        *,
        origin: Origin | None = None,
        measures: bool = True,
    ) -> None:
        self.config, self._measures = config, measures
        self.origin = Origin.of_script(type(config), config._launcher) if origin is None else origin
        self.observers, self._objects = own_observers(observers, callbacks)
        self.agent: Agent | None = None
        self.source = SourceDriver(None, None)
        self.constraint: Constraint | None = None
        self.latest_batches: list[TensorDictBase] = []
        self._begun = self._stopping = self._wants_checkpoint = self.was_finished = False

    def __enter__(self) -> Self:
        start = Path.cwd()  # an env may leave it
        with ExitStack() as on_failure:
            self.cleanup = stack = on_failure.enter_context(ExitStack())
            self.config = resumed_if_exists(self.config)
            resumed = Path(self.config.resume).expanduser() if self.config.resume else None
            if resumed:
                require_class(resumed, earlier := read_config(resumed), type(self.config))
                self.origin = resumed_origin(resumed, earlier, self.origin)
                self.was_finished = self.config.resume_if_exists and is_finished(
                    self.config, earlier
                )
            require_loggers(self.config.logger)
            self.team = take_process(self.config.device, self.config.thread_count, stack)
            self.was_finished = ranks.exchange(self.team, self.was_finished)[0]
            self._seed_generators()  # the env for evaluation may draw as it is built
            self.setup = set_up(self.config, stack)
            self.config, self.spaces = self.setup.config, self.setup.spaces
            self._own_code = own = own_code(self.config, self.origin, self._objects)
            if resumed:
                stored.check_resumes(self.config, self.origin, start / resumed, own["imports"])
            if self.config.print_config:
                print(self.setup.table())
                raise ConfigPrinted
            if self.rank == 0:
                self._open_folder(start)
            self.config = ranks.follow(self.config, self.team, None if self.rank else self.path)
            if self.rank:
                self._open_folder(start)
            saved = self.checkpoint.saved
            self.checkpoint.saved = ranks.common_checkpoint(self.team, self.checkpoint.path, saved)
            if not self.resuming:
                self._folder.start_anew()
                if self._measures:
                    self.setup = self.setup.measured(self.config, self.team)
                    self.config = self.setup.config
                self.setup.write(self.config, self.origin, self.path, self._own_code)
            elif self.was_finished:
                self._stopping = True
                log.info(f"{self.path} is finished, so there is nothing to do.")
            self._clock = Clock(self.team.size, self.setup.spent_frames)
            self.data = RunData(self.config, self.spaces, self._clock, self.resuming, stack)
            self.data.plant = self.setup.envs.plant
            if not self.resuming and (flags := self.setup.rules_chose()):
                log.info(f"Chosen for this task: {flags}")
            self._seed_generators()
            on_failure.pop_all()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        with self.cleanup:
            if self._begun and error is not None:
                save_after(error, self, self._clock, self._save_unplanned)

    @property
    def path(self) -> Path:
        """The run's folder."""
        return self._folder.path

    @property
    def step(self) -> int:
        """The frames so far, summed over envs and ranks; or the updates, when offline."""
        return self._clock.step

    @property
    def done(self) -> bool:
        """Whether the run has all of its steps, or was asked to stop."""
        return self.step >= self.config.steps or (self._stopping and not self.source.waiting)

    @property
    def resuming(self) -> bool:
        """Whether `begin` has a checkpoint to restore, or has restored one."""
        return self.checkpoint.saved is not None

    @property
    def rank(self) -> int:
        """Which of the run's learners this is; 0 if there is only one."""
        return self.team.rank

    @property
    def buffer(self) -> EpisodicBuffer | None:
        """The buffer that `open_buffer` has opened, if any."""
        return self.data.buffer

    def due(self, period: int) -> bool:
        """Tell whether the last batch passed a multiple of `period` steps. 0 is never due."""
        return period > 0 and self._clock.step // period > self._clock.before // period

    def stop(self) -> None:
        """End the run in good order after the present batch. It can be resumed."""
        self._stopping = True
        self.source.halt()

    def register(self, name: str, part: Stateful) -> None:
        """Keep the state of any object with `state_dict` and `load_state_dict` in the checkpoint.

        Call it before the loop begins, which restores the part if the run resumes.
        """
        if self._begun:
            raise TdrlError(f"Register {name} before the loop begins, or it cannot be restored.")
        self.checkpoint.add(name, part)

    def make_env(self) -> FlatEnv:
        """Build the training env that the config describes. It is closed with the run."""
        env = self.setup.envs.training(self.config)
        env.spaces = replace(env.spaces, action_range=self.spaces.action_range)
        return env

    def make_collector(
        self,
        policy: nn.Module,
        steps_per_batch: int | None = None,
        queue_length: int = 4,
        *,
        env: EnvBase | None = None,
        policy_factory: str | None = None,
    ) -> BaseCollector:
        """Build TorchRL's `Collector`, or a `RabbitMQCollector` if there are workers or a broker.

        An offline run gets a source that collects nothing, and one with `real` a `PlantCollector`.

        Args:
            policy: An `Explorer`, or any `TensorDictModule` that acts.
            steps_per_batch: The length of a batch, [envs, time]; by default, the config's.
            queue_length: The chunks that may wait in the broker before workers are held back.
            env: What a local collector steps; by default, a new `make_env()`.
            policy_factory: `module:function`, with which workers build a policy of your own.
        """
        steps = steps_per_batch or self.config.steps_per_collection
        options: dict[str, Any] = {"queue_length": queue_length, "policy_factory": policy_factory}
        options |= {"folder": self._folder.broker, "waiting": self._stop_if_signalled}
        collector: BaseCollector = make_source(self, policy, steps, env, **options)
        return collector

    def open_buffer(
        self, capacity: int | None = None, start_from: Paths | None = None, **sampling: Any
    ) -> EpisodicBuffer:
        """Open the buffer in the run's folder: a new one, or a resumed run's own.

        With `her` it relabels goals. With `buffer_share`, what is returned stands for the buffer,
        and samples that share of each batch from `start_from`, which is not copied.

        Args:
            capacity: The decisions that it holds; by default, the config's.
            start_from: Earlier runs or buffers, whose newest episodes a new buffer starts with; by
                default, those of `--buffer`.
            sampling: How it is read, as `EpisodicBuffer` takes it: `sampler`, `n_step` and so on.
                With `accept`, the data may differ from the run in these, as with `--accept`.
        """
        example = self.setup.envs.evaluation.fake_tensordict()
        return self.data.open(self._folder.buffer, example, capacity, start_from, sampling)

    def train(self, agent: Agent, source: Source, replay: Replay | None = None) -> None:
        """Collect and learn until the run is done.

        Args:
            agent: What it leaves open is taken from the config, and so are the schedules.
            source: Yields batches of steps, as a TorchRL collector does.
            replay: Stores them and samples rows, as a TorchRL replay buffer does. An on-policy
                agent needs none; if the run has a buffer, that records every step.
        """
        train_agent(self, agent, source, replay)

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
        config, envs = self.config, self.setup.envs
        self.data.check_applied()
        self.setup.require_repeat()
        self.policy = as_policy(policy, self.spaces)
        self.policy.file = self.path.absolute() / POLICY_FILE
        self.policy.hold_corrections(config.action_repeat)
        self.source = drive(source, config, envs, self.policy, self.buffer, self.cleanup)
        self.signals = StopSignals(self.path.parents[1] if self.rank else self.path)
        own = [observer for observer in self.observers if isinstance(observer, Stateful)]
        standard, their_parts = standard_observers(self, loss)
        self.observers += standard
        every: dict[str, Any] = {**(parts or {})}
        every |= {f"observer {number}": observer for number, observer in enumerate(own)}
        every |= their_parts | {"source": self.source, "run": self._clock, "metrics": self.metrics}
        every["random"] = GlobalRandomState()  # last, since restoring the others may draw
        for name, part in every.items():
            self.register(name, part)
        if self.resuming:
            self._restore()
        else:
            start_policy(config, self.policy, loss, self.checkpoint.parts, self.data)
            ranks.align(self.team, self.checkpoint.parts)
            self._write_checkpoint()
        self._folder.mark_started()
        self._begun = True
        if self.was_finished:
            self.observers = []
        self.cleanup.enter_context(self.signals)
        for observer in self.observers:
            observer.on_start(self)
            self.cleanup.callback(observer.on_close, self)
        self._stopping = any(ranks.exchange(self.team, self._stopping))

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
        if batch is None:
            self._stop_if_signalled()  # a plant stops by itself
            self._save_unplanned()
            raise TdrlError(
                f"The source ran out at step {self.step:,} of {self.config.steps:,}. Give the "
                f"collector total_frames=-1, and resume from step {self._clock.saved_at:,}."
            )
        self.latest_batches = [] if batch.is_empty() else ranks.batches_of_all(self.team, batch)
        if self.latest_batches:
            self.notify("on_batch", batch)
        return batch

    def advance(self, batch: TensorDictBase, counts: bool = True) -> None:
        """Count a batch that has been stored and learned from, and do whatever has come due.

        One that was left out is given with `counts=False`.
        """
        self._clock.advance(batch.numel() * self.config.frames_per_decision if counts else 0)
        self.notify("on_step")
        crowded = self.buffer is not None and not self.buffer.can_take(batch.numel())
        wishes = [self.signals.received or 0, self._stopping, self._wants_checkpoint or crowded]
        # All ranks save, and stop, after the same batch.
        signal, stopping, saving = map(max, zip(*self.team.gather(bytes(wishes)), strict=True))
        self._stopping = bool(stopping)
        if saving or self.due(self.config.checkpoint_every) or self.done:
            with ranks.saving_together(self.team, self.checkpoint.path):
                self.save()
        if signal:
            self.signals.note(signal)
            self._stop_if_signalled()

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

    def _seed_generators(self) -> None:
        GlobalRandomState().seed(derive_seed(self.config.seed, _GLOBAL_STREAM))

    def _open_folder(self, start: Path) -> None:
        config = self.config
        self._folder = folder = RunFolder(config, start)
        self.cleanup.callback(
            lambda: folder.release() if config.resume or self._begun else folder.abandon()
        )
        self.metrics = MetricsLog(folder.metrics)
        self.checkpoint = Checkpoint(
            folder.checkpoint, folder.read_checkpoint(config, self.team.size)
        )

    def _restore(self) -> None:
        self.checkpoint.restore()
        if len(set(ranks.exchange(self.team, self.step))) > 1:
            # Up to version 2 of the checkpoint, a rank could save alone.
            log.warning("The ranks' checkpoints are of different steps; all take rank 0's.")
            ranks.align(self.team, self.checkpoint.parts)
        if not self.was_finished:
            self.data.note_time_limit()
            self.setup.write(self.config, self.origin, self.path, self._own_code)
            log.info(f"Resuming {self.path} from step {self.step:,}.")

    def _write_checkpoint(self) -> None:
        self.checkpoint.save()
        self._clock.saved_at, self._wants_checkpoint = self.step, False
        self.policy.save(self.path)

    def _save_unplanned(self) -> None:
        if self.team.size == 1:  # ranks save only together, so that they resume from one step
            self.save()

    def _stop_if_signalled(self) -> None:
        if self.signals.received:
            self.source.halt()
        if self.signals.received and not self.source.waiting:
            if self._clock.saved_at != self.step:
                self._save_unplanned()
            self.signals.raise_if_received()
