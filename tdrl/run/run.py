"""Everything around a training loop: its folder, logs, evaluations, checkpoints and outputs."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, Generic, Self, TypeVar

import torch
from tensordict import TensorDictBase
from torch import nn
from torchrl.collectors import BaseCollector

from tdrl.buffers import EpisodicBuffer
from tdrl.buffers.transfer import copy_episodes
from tdrl.collectors import RabbitMQCollector, make_collector
from tdrl.collectors.local import CollectorState
from tdrl.config.run_config import RunConfig
from tdrl.envs import SimulatorEnv
from tdrl.envs.episodes import derive_seed
from tdrl.errors import BrokerError, DivergedError, EnvError, TdrlError, log
from tdrl.learners.team import Team
from tdrl.modules import Explorer, Policy
from tdrl.objectives import Constraint
from tdrl.observers.evaluation import Evaluator
from tdrl.observers.loggers import require_loggers
from tdrl.observers.metrics import MetricsLog
from tdrl.observers.outputs import Callback, Outputs, headline
from tdrl.observers.progress import Notices, Progress
from tdrl.observers.tracking import EpisodeTracker
from tdrl.parallel import ranks
from tdrl.parallel.workers import dismiss, hire
from tdrl.randomness import GlobalRandomState
from tdrl.run import checkpoint
from tdrl.run.envs import RunEnvs
from tdrl.run.folder import RunFolder
from tdrl.run.signals import StopSignals

Config = TypeVar("Config", bound=RunConfig)
_GLOBAL_STREAM = 2  # a branch of the run's seed


class Run(Generic[Config]):
    """A context that seeds the process and owns the run's folder.

    Inside it, `config` has every setting filled in. Build the parts, then hand them to a loop,
    which calls `begin`, `collect` and `advance` for each batch, and `finish`.
    """

    def __init__(self, config: Config, callbacks: Sequence[Callback] = ()) -> None:
        self.config, self._callbacks = config, callbacks
        self._ended_early = False
        self.step = 0
        self.reused_frames = 0
        """Frames of earlier data that the buffer started with."""
        self.buffer: EpisodicBuffer | None = None
        self.constraint: Constraint | None = None
        """Set it before the loop, and the run keeps its multipliers current and reports on it."""
        self.latest_batches: list[TensorDictBase] = []
        """What `collect` last gave each rank, for statistics that all ranks must share."""
        self._evaluated_at = self._saved_at = -1
        self._begun = False
        self._saved: dict[str, Any] | None = None  # the checkpoint to resume from
        self._random = GlobalRandomState()

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            self._cleanup = stack
            require_loggers(self.config.logger)
            self.config = self.config.with_env()
            _check_device(self.config.device)
            self.team = stack.enter_context(Team.joined(self.config.device))
            notices = Notices()
            notices.install(logging.WARNING if self.team.rank else logging.INFO)
            stack.callback(notices.uninstall)
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(self.config.threads or 1)
            self._envs = RunEnvs(self.config, stack)
            self.spaces = self._envs.spaces
            if self._envs.vector_size:
                self.config = replace(self.config, num_envs=self._envs.vector_size)
            self.config = self.config.with_spaces(self.spaces)
            if self.team.rank == 0:
                self._open_folder()
            self.config = ranks.follow(
                self.config, self.team, None if self.team.rank else self.path
            )
            if self.team.rank:
                self._open_folder()
            self._random.seed(derive_seed(self.config.seed, _GLOBAL_STREAM))
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        with self._cleanup:
            if not self._begun or not isinstance(error, EnvError | BrokerError | DivergedError):
                return
            if not isinstance(error, DivergedError):  # the learner and the buffer are still sound
                try:
                    self.save()
                except DivergedError as cause:  # weights that are not finite upset the env
                    error = cause
            what = "diverged" if isinstance(error, DivergedError) else "stopped"
            raise type(error)(
                f"The run {what} at step {self.step:,}. {error}\nIts checkpoint of step "
                f"{self._saved_at:,} is kept, for --resume {self.path}"
            ) from error

    @property
    def path(self) -> Path:
        return self._folder.path

    @property
    def done(self) -> bool:
        return self.step >= self.config.steps or self._ended_early

    @property
    def frames_per_row(self) -> int:
        """How far each step of a batch advances the run; every rank has such a batch."""
        return self.config.frames_per_decision * self.team.size

    def make_env(self) -> SimulatorEnv:
        """The training env, closed with the run."""
        return self._envs.training(self.config)

    def make_collector(
        self, policy: nn.Module, steps_per_batch: int, queue_length: int = 4
    ) -> BaseCollector:
        """TorchRL's `Collector`, or a `RabbitMQCollector` if the run has workers or a broker."""
        if not self.config.distributed:
            if isinstance(policy, Explorer) and self.config.learner == "compiled":
                policy.use_compiler()
            return make_collector(self.make_env(), policy, steps_per_batch)
        collector = hire(
            self.config,
            policy,
            self.spaces.costs,
            steps_per_batch=steps_per_batch,
            queue_length=queue_length,
            label=f"rank{self.team.rank}" if self.team.rank else self.path.absolute().name,
            folder=self._folder.broker,
            commit=self.save,
            waiting=self._stop_if_asked,
        )
        self._cleanup.callback(collector.suspend)
        return collector

    def open_buffer(
        self, capacity: int | None, start_from: str | Path | None = None, **sampling: Any
    ) -> EpisodicBuffer:
        """The run's buffer: reopened, or new with a copy of the data in `start_from`."""
        config, example = self.config, self._envs.evaluation.fake_tensordict()
        sampling |= {"frame_stack": self.spaces.frame_stack, "stacked_input": True}
        if self._saved is not None:
            self.buffer = EpisodicBuffer.open(self._folder.buffer, write=True, **sampling)
        else:
            origin: dict[str, Any] = {"env": config.env_name, "action_repeat": config.action_repeat}
            self.buffer = EpisodicBuffer(
                self._folder.buffer, capacity or 10**6, **origin, **sampling
            )
        # Only checkpoints commit, or the buffer would get ahead of the rest of the run.
        self._cleanup.callback(self.buffer.close, commit=False)
        self.buffer.declare(example)
        if self._saved is not None:
            self.buffer.verify()
        elif start_from is not None:
            earlier = EpisodicBuffer.open(start_from)
            copied = copy_episodes(earlier, self.buffer)
            self.reused_frames = copied * self.buffer.action_repeat
            log.info(f"Starting from {copied:,} of the {len(earlier):,} steps in {earlier.path}.")
        return self.buffer

    def begin(
        self, policy: Policy, loss: Any, source: object, parts: Mapping[str, checkpoint.Stateful]
    ) -> None:
        """Restore `parts` if resuming. They are all that a checkpoint needs from an algorithm."""
        self._policy = policy
        self._evaluator = Evaluator(
            self._envs.evaluation,
            self._envs.evaluation_seed,
            policy,
            loss,
            self.path,
            self.constraint,
        )
        self._local = CollectorState(source, self.buffer) if hasattr(source, "env") else None
        self._workers = source if isinstance(source, RabbitMQCollector) else None
        self._collects = self._local is not None or self._workers is not None
        costs = self.spaces.costs * self._collects
        self._tracker = EpisodeTracker(self.metrics, costs, self.constraint)
        optional = {"source": self._local, "workers": self._workers, "constraint": self.constraint}
        self._parts: dict[str, checkpoint.Stateful] = {**parts, "episodes": self._tracker}
        self._parts |= {name: part for name, part in optional.items() if part is not None}
        self._parts |= {"run": self, "metrics": self.metrics, "random": self._random}
        if self._saved is None:
            if self.buffer is not None:
                for episode in self.buffer.episodes() if policy.normalizes else ():
                    policy.observe(episode)
            ranks.align(self.team, self._parts)
            self.save()
        else:
            checkpoint.restore(self._parts, self._saved)
            if len(set(ranks.exchange(self.team, self.step))) > 1:
                log.warning("The ranks' checkpoints are of different steps; all take rank 0's.")
                ranks.align(self.team, self._parts)
            restarted = ranks.exchange(self.team, self._local.restarted if self._local else [])
            for rank, envs in enumerate(restarted):
                self._tracker.forget(envs, rank)
            self.config.write(self.path)
            self._saved_at, self._saved = self.step, None
            log.info(f"Resuming {self.path} from step {self.step:,}.")
        self._folder.mark_started()
        self._begun = True
        own = self.config, self._folder, self.step, self._envs.evaluation_seed
        with self._random.forked(0):  # loggers may draw from the global generators
            self._outputs = Outputs(*own, self._callbacks, self._cleanup)
        self.signals = StopSignals(self._folder.path.parents[1] if self.team.rank else self.path)
        self._cleanup.callback(self.signals.restore)
        self._progress = Progress(self.step, self.config.steps, silent=self.team.rank > 0)
        self._cleanup.callback(self._progress.close)

    def share_policy(self) -> None:
        """Let workers have the policy as it is now. A local collector has it anyway."""
        if self._workers is not None:
            self._workers.update_policy_weights_()

    def collect(self, batches: Iterator[TensorDictBase]) -> TensorDictBase:
        try:
            batch = next(batches)
        except EnvError:
            if self._local is not None:
                self._local.failed = True
            raise
        self.latest_batches = [] if batch.is_empty() else ranks.batches_of_all(self.team, batch)
        for rank, each in enumerate(self.latest_batches):
            self._tracker.add(each, each.numel() * self.config.frames_per_decision, rank)
        return batch

    def advance(self, batch: TensorDictBase) -> None:
        """Count a batch that has been stored and learned from, and do whatever has come due."""
        config, before = self.config, self.step
        self.step += batch.numel() * self.frames_per_row

        def due(period: int) -> bool:
            return period > 0 and self.step // period > before // period

        evaluating = due(config.eval_every) or self.done
        if evaluating:
            self._evaluate()
        if evaluating or due(config.log_every):
            self._write_row()
        self._progress.show(self.step, self.metrics.latest, important=evaluating)
        crowded = self.buffer is not None and not self.buffer.can_take(batch.numel())
        # All ranks save, and stop, after the same batch.
        heard = self.team.gather(bytes([self.signals.received or 0, self._ended_early, crowded]))
        signal, ended, crowded = map(max, zip(*heard, strict=True))
        self._ended_early = bool(ended)
        filming = due(config.video_every) and not self.done
        if due(config.checkpoint_every) or crowded or filming or self.done:
            self.save()
        if filming and config.video:
            self._outputs.record_video(self.step)
        if signal:
            self.signals.note(signal)
            self._stop_if_asked()

    def save(self) -> None:
        checkpoint.save_checkpoint(self._folder.checkpoint, self._parts)
        self._saved_at = self.step
        self._policy.save(self.path)

    def finish(self) -> None:
        """Send the workers away; write the policy, the plot and the video; say where they are."""
        self._progress.close()
        if (
            self.config.eval_episodes and self._evaluated_at != self.step
        ):  # ended early, or resumed at its end
            self._evaluate()
            self._write_row()
            self.save()
        if self._workers is not None:
            dismiss(self._workers, self.buffer, self.save)
        if self.team.rank:
            return
        unit, best = "frames" if self._collects else "updates", self._evaluator.best
        with self.signals.at_once():
            self._policy.save(self.path)
            places = self._outputs.finish(self.step, unit, has_best=best is not None)
        results = self._evaluated_at == self.step, self.constraint, best
        print(headline(f"{self.step:,} {unit}", self.metrics, *results), *places, sep="\n")

    def state_dict(self) -> dict[str, Any]:
        return {
            "step": self.step,
            "reused_frames": self.reused_frames,
            "evaluated_at": self._evaluated_at,
            "best": self._evaluator.best,
            "ranks": self.team.size,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.step, self.reused_frames = state["step"], state["reused_frames"]
        self._evaluated_at, self._evaluator.best = state["evaluated_at"], state.get("best")

    def _open_folder(self) -> None:
        resuming = self.config.resume is not None
        if self.config.resume is not None:
            self.config.check_resumes(Path(self.config.resume).expanduser())
        self._folder = folder = RunFolder(self.config)
        self._cleanup.callback(
            lambda: folder.release() if resuming or self._begun else folder.abandon()
        )
        self.metrics = MetricsLog(folder.metrics)
        if resuming and folder.has_checkpoint():
            self._saved = checkpoint.read_checkpoint(folder.checkpoint)
            step, planned = self._saved["run"]["step"], self.config.from_run(folder.path).steps
            if self.config.steps <= step and self.config.steps != planned:
                raise TdrlError(f"The run is already at step {step:,}: --steps must be larger.")
            if (size := self._saved["run"].get("ranks", 1)) != self.team.size:
                raise TdrlError(
                    f"The run had {size} ranks, and cannot resume with {self.team.size}."
                )
        else:
            self.config.write(folder.path)

    def _stop_if_asked(self) -> None:
        if self.signals.received:
            if self._saved_at != self.step:
                self.save()
            self.signals.raise_if_received()

    def _write_row(self) -> None:
        self.metrics.record(self._tracker.cost_so_far(self.step))
        if self._workers is not None:
            self.metrics.record({f"workers/{k}": v for k, v in self._workers.metrics().items()})
        if row := self.metrics.write_row(self.step, discard=self.team.rank > 0):
            self._ended_early |= self._outputs.add_row(row)

    def _evaluate(self) -> None:
        if self.config.eval_episodes:
            results = self._evaluator(self.config.eval_episodes, self.step)
            self.metrics.record({f"eval/{name}": value for name, value in results.items()})
            self._evaluated_at = self.step


def _check_device(name: str) -> None:
    try:
        torch.ones(1, device=name).cpu()
    except Exception as error:
        accelerator = torch.accelerator.current_accelerator(check_available=True)
        choices = "cpu" if accelerator is None else f"cpu or {accelerator.type}"
        raise TdrlError(
            f"The device {name!r} is not available here. Use --device {choices}."
        ) from error
