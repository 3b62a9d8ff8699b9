"""Everything around a training loop: its folder, logs, evaluations, checkpoints and outputs."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Generic, Self, TypeVar

import torch
from tensordict import TensorDictBase

from tdrl.buffers import EpisodicBuffer, copy_episodes
from tdrl.collectors import CollectorState
from tdrl.envs import SimulatorEnv, make_env
from tdrl.envs.episodes import derive_seed
from tdrl.errors import DivergedError, EnvError, TdrlError, log
from tdrl.modules import Policy
from tdrl.modules.policy import POLICY_FILE
from tdrl.objectives import Constraint
from tdrl.training import checkpoint
from tdrl.training.config import RunConfig
from tdrl.training.costs import CostLedger, per_cost, verdict
from tdrl.training.evaluator import Evaluator
from tdrl.training.folder import RunFolder
from tdrl.training.metrics import EpisodeTracker, MetricsLog, read_metrics
from tdrl.training.plot import plot_curves
from tdrl.training.progress import Notices, Progress
from tdrl.training.signals import StopSignals
from tdrl.training.video import record_video

Config = TypeVar("Config", bound=RunConfig)
# Branches of the run's seed; the training envs have 0 and 1.
_GLOBAL_STREAM, _EVALUATION_STREAM = 2, 3
_MAX_EVALUATION_ENVS = 10


class Run(Generic[Config]):
    """A context that seeds the process and owns the run's folder.

    Inside it, `config` has every setting filled in. Build the parts, then hand them to a loop,
    which calls `begin`, `collect` and `advance` for each batch, and `finish`.
    """

    def __init__(self, config: Config) -> None:
        self.config = config
        self.step = 0
        self.reused_frames = 0
        """Frames of earlier data that the buffer started with."""
        self.buffer: EpisodicBuffer | None = None
        self.constraint: Constraint | None = None
        """Set it before the loop, and the run keeps its multipliers current and reports on it."""
        self._evaluated_at = self._saved_at = -1
        self._begun = False
        self._saved: dict[str, Any] | None = None  # the checkpoint to resume from
        self._random = checkpoint.GlobalRandomState()
        self._tracker = EpisodeTracker()

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            self._cleanup = stack
            notices = Notices()
            notices.install()
            self._cleanup.callback(notices.uninstall)
            self.config = self.config.with_env()
            _check_device(self.config.device)
            self._cleanup.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(self.config.threads or 1)
            self._evaluation_seed = derive_seed(self.config.seed, _EVALUATION_STREAM)
            count = min(max(self.config.eval_episodes, 1), _MAX_EVALUATION_ENVS)
            self._evaluation_env = self._make_env(self._evaluation_seed, count)
            self.spaces = self._evaluation_env.spaces
            self.config = self.config.with_spaces(self.spaces)
            self._open_folder()
            self._random.seed(derive_seed(self.config.seed, _GLOBAL_STREAM))
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        with self._cleanup:
            if not self._begun or not isinstance(error, EnvError | DivergedError):
                return
            if isinstance(error, EnvError):  # the learner and the buffer are still sound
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
        return self.step >= self.config.steps

    def make_env(self) -> SimulatorEnv:
        """The training env, closed with the run."""
        return self._make_env(self.config.seed, self.config.num_envs)

    def open_buffer(
        self, capacity: int, start_from: str | Path | None = None, **sampling: Any
    ) -> EpisodicBuffer:
        """The run's buffer: reopened, or new with a copy of the data in `start_from`."""
        config, example = self.config, self._evaluation_env.fake_tensordict()
        if self._saved is not None:
            self.buffer = EpisodicBuffer.open(self._folder.buffer, write=True, **sampling)
        else:
            origin: dict[str, Any] = {"env": config.env, "action_repeat": config.action_repeat}
            self.buffer = EpisodicBuffer(self._folder.buffer, capacity, **origin, **sampling)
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
            self._evaluation_env, self._evaluation_seed, policy, loss, self.path, self.constraint
        )
        self._source = CollectorState(source, self.buffer) if hasattr(source, "env") else None
        self._parts: dict[str, checkpoint.Stateful] = {**parts, "episodes": self._tracker}
        self._ledger = CostLedger(self.spaces.costs) if self.spaces.costs and self._source else None
        optional = {"source": self._source, "costs": self._ledger, "constraint": self.constraint}
        self._parts |= {name: part for name, part in optional.items() if part is not None}
        self._parts |= {"run": self, "metrics": self.metrics, "random": self._random}
        if self._saved is None:
            if self.buffer is not None:
                for episode in self.buffer.episodes() if policy.normalizes else ():
                    policy.observe(episode)
            self.save()
        else:
            checkpoint.restore(self._parts, self._saved)
            self._tracker.forget(self._source.restarted if self._source else [])
            self.config.write(self.path)
            self._saved_at, self._saved = self.step, None
            log.info(f"Resuming {self.path} from step {self.step:,}.")
        self._folder.mark_started()
        self._begun = True
        self.signals = StopSignals(self.path)
        self._cleanup.callback(self.signals.restore)
        self._progress = Progress(self.step, self.config.steps)
        self._cleanup.callback(self._progress.close)

    def collect(self, batches: Iterator[TensorDictBase]) -> TensorDictBase:
        try:
            batch = next(batches)
        except EnvError:
            if self._source is not None:
                self._source.failed = True
            raise
        if not batch.is_empty():
            self._track(batch)
        return batch

    def advance(self, batch: TensorDictBase) -> None:
        """Count a batch that has been stored and learned from, and do whatever has come due."""
        config, before = self.config, self.step
        self.step += batch.numel() * config.frames_per_decision

        def due(period: int) -> bool:
            return period > 0 and self.step // period > before // period

        evaluating = due(config.eval_every) or self.done
        if evaluating:
            self._evaluate()
        if evaluating or due(config.log_every):
            self._write_row()
        self._progress.show(self.step, self.metrics.latest, important=evaluating)
        crowded = self.buffer is not None and not self.buffer.can_take(batch.numel())
        if due(config.checkpoint_every) or crowded or self.done or self.signals.received:
            self.save()
        self.signals.raise_if_received()

    def save(self) -> None:
        checkpoint.save_checkpoint(self._folder.checkpoint, self._parts)
        self._saved_at = self.step
        self._policy.save(self.path)

    def finish(self) -> None:
        """Write the policy, the plot and the video, and say where they are."""
        config, folder = self.config, self._folder
        self._progress.close()
        if config.eval_episodes and self._evaluated_at != self.step:  # resumed at its last step
            self._evaluate()
            self._write_row()
            self.save()
        outputs = {"policy": self.path / POLICY_FILE}
        outputs |= {"best": self._evaluator.best_file} if self._evaluator.best else {}
        outputs |= {"curves": folder.curves, "metrics": folder.metrics}
        outputs |= {"buffer": folder.buffer} if self.buffer else {}
        lines = {name: str(path) for name, path in outputs.items()}
        with self.signals.at_once():
            self._policy.save(self.path)
            title = f"{config.algorithm} on {config.env}, seed {config.seed}"
            unit = "frames" if self._source else "updates"
            plot_curves(read_metrics(folder.metrics), title, unit, folder.curves)
            if config.video:
                problem = record_video(self.path, folder.video, self._evaluation_seed)
                lines["video"] = f"none: {problem}" if problem else str(folder.video)
        minutes, seconds = divmod(round(self.metrics.seconds), 60)
        summary = f"Trained for {self.step:,} {unit} in {minutes} min {seconds} s."
        if self._evaluated_at == self.step:
            mean, spread = (self.metrics.latest[f"eval/{key}"] for key in ("return", "return_std"))
            summary += f" Return {mean:.1f}, with standard deviation {spread:.1f}."
            final = {key.removeprefix("eval/"): x for key, x in self.metrics.latest.items()}
            if self.constraint is not None:
                summary += "\n" + verdict(self.constraint, final, self._evaluator.best)
            elif "cost" in final:
                summary += f" Cost {final['cost']:.1f}."
        print(summary, *(f"  {name:8}{text}" for name, text in lines.items()), sep="\n")

    def state_dict(self) -> dict[str, Any]:
        return {
            "step": self.step,
            "reused_frames": self.reused_frames,
            "evaluated_at": self._evaluated_at,
            "best": self._evaluator.best,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.step, self.reused_frames = state["step"], state["reused_frames"]
        self._evaluated_at = state["evaluated_at"]
        self._evaluator.best = state.get("best")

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
        else:
            self.config.write(folder.path)

    def _make_env(self, seed: int, count: int) -> SimulatorEnv:
        env = make_env(str(self.config.env), seed, num_envs=count, **self.config.env_options())
        self._cleanup.callback(env.close)
        return env

    def _track(self, batch: TensorDictBase) -> None:
        finished = self._tracker.finished_in(batch)
        for total, decisions, *costs in finished:
            self.metrics.record({"train/return": total, "train/length": decisions})
            self.metrics.record(per_cost("train/cost", costs))
        if self._ledger is not None:
            self._ledger.add(batch)
        if self.constraint is not None:
            frames = batch.numel() * self.config.frames_per_decision
            self.constraint.update(batch, [episode[2:] for episode in finished], frames)
            self.metrics.record(per_cost("train/multiplier", self.constraint.multipliers))

    def _write_row(self) -> None:
        if self._ledger is not None:
            self.metrics.record(self._ledger.metrics(self.step))
        self.metrics.write_row(self.step)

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
