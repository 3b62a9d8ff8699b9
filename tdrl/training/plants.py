"""A run on a real plant: its one env, the driver of its collector, and its evaluations."""

import copy
import math
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from tensordict import TensorDictBase
from torchrl.envs import EnvBase

from tdrl.buffers import EpisodicBuffer
from tdrl.collectors.plant import PlantCollector
from tdrl.config.run_config import RunConfig
from tdrl.envs import FlatEnv
from tdrl.envs.evaluation import play, summarize
from tdrl.envs.plants import Plant, PlantEnv
from tdrl.envs.probes.lasting import lasting_state
from tdrl.errors import EnvError, log
from tdrl.modules import Policy
from tdrl.observers.evaluation import Evaluator
from tdrl.observers.metrics import RowWriter
from tdrl.protocols import RunView
from tdrl.randomness import derive_seed
from tdrl.training.envs import RunEnvs
from tdrl.training.folder import require_available
from tdrl.training.sources import RESTART_STREAM, SourceDriver

if TYPE_CHECKING:
    from tdrl.training.run import Run

_SECONDS_BETWEEN_CHECKPOINTS = 60
_SECONDS_BEHIND = 1.0


class PlantEnvs(RunEnvs):
    """Opens the plant, and gives an env to evaluate on and one to train on, which share it."""

    def __init__(self, config: RunConfig, cleanup: ExitStack) -> None:
        require_available(config)
        plant = Plant(config.env, config.env_kwargs, config.period, config.seed, config.pixels)
        self.plant: Plant = cleanup.enter_context(plant)
        super().__init__(config, cleanup)
        self.shared = True

    def admit(self, env: EnvBase) -> None:
        """Do nothing, since it is known that all share the plant."""

    def when_free(self, evaluate: Callable[[], None]) -> None:
        evaluate()  # a `PlantEvaluator` waits for its turn by itself

    def _make_evaluation(self, config: RunConfig) -> FlatEnv:
        return self.plant.env(self.evaluation_seed, **self._options(config))

    def _make_training(self, config: RunConfig) -> FlatEnv:
        return PlantEnv(self.plant, config.seed, **self._options(config))

    def _options(self, config: RunConfig) -> dict[str, Any]:
        return config.env_options() | {"costs": self._costs, "features": self._features}

    def _check_wrappers(self, config: RunConfig, source: Any, env: FlatEnv | None) -> None:
        if problem := lasting_state(env):
            raise EnvError(problem)


class PlantDriver(SourceDriver):
    """Drives a `PlantCollector` up to the run's last step, and sees that every step is kept."""

    source: PlantCollector

    def __init__(self, source: PlantCollector, buffer: EpisodicBuffer | None) -> None:
        super().__init__(source, buffer)
        self._clock, self._skipped = source.plant.clock, 0
        self._first_step = self._frames = 0
        self._saved_at, self._learns_at = time.monotonic(), math.inf
        self._unstored: tuple[TensorDictBase, int] | None = None

    def on_start(self, run: "Run[Any]") -> None:  # type: ignore[override]
        self._first_step, self._frames = run.step, run.config.frames_per_decision
        self.source.limit = -((run.step - run.config.steps) // self._frames)
        self.source.must_stop = lambda: run.signals.received
        if run.step:  # or it would repeat the first episodes
            self.source.env.set_seed(derive_seed(run.config.seed, RESTART_STREAM, run.step))

    def next(self, batches: Any) -> TensorDictBase | None:
        batch = super().next(batches)
        if batch is not None and self.buffer is not None:
            self._unstored = batch, self.buffer.write_count
        return batch

    @property
    def waiting(self) -> int:
        return self.source.waiting

    def halt(self) -> None:
        self.source.halt()

    def rescue(self) -> int | None:
        self.source.halt()
        buffer, source = self.buffer, self.source
        if buffer is not None:
            if self._unstored is not None and self._unstored[1] == buffer.write_count:
                buffer.extend(self._unstored[0])
            while source.waiting:
                buffer.extend(source.take(self.batch_steps))
        return self._first_step + source.taken * self._frames if source.taken else None

    def affordable(self, updates: int) -> int:
        """Return none while the steps of more than a second wait, but not for over a second."""
        if self._clock is None or not updates:
            return updates
        now, waiting = time.monotonic(), self.source.waiting
        backlog = waiting * self._frames * self._clock.period
        is_behind = waiting >= self.batch_steps and backlog > _SECONDS_BEHIND
        if not is_behind or now > self._learns_at:
            self._learns_at = math.inf
            return updates
        self._learns_at = min(self._learns_at, now + _SECONDS_BEHIND)
        if not self._skipped:
            log.warning(
                "Learning does not keep up with --period, so some updates are left out, and "
                "counted as clock/skipped_updates. Every step is still stored."
            )
        self._skipped += updates
        return 0

    def on_step(self, run: RunView) -> None:
        if time.monotonic() - self._saved_at > _SECONDS_BETWEEN_CHECKPOINTS:
            run.request_checkpoint()  # a plant's steps are too dear to lose to a power cut

    def on_checkpoint(self, run: RunView) -> None:
        self._saved_at = time.monotonic()

    def before_row(self, run: RunView) -> None:
        run.metrics.record({f"clock/{name}": value for name, value in self._counts().items()})

    def on_finish(self, run: RunView) -> None:
        self.source.plant.close()  # before the plot is drawn

    def state_dict(self) -> Any:
        return self._counts()

    def load_state_dict(self, state: Any) -> None:
        self._restart_all()
        if (clock := self._clock) is not None:
            clock.steps, clock.late_steps = state["steps"], state["late_steps"]
            clock.max_lateness, self._skipped = state["max_lateness"], state["skipped_updates"]

    def _counts(self) -> dict[str, float]:
        if (clock := self._clock) is None:
            return {}
        counts = {"steps": clock.steps, "late_steps": clock.late_steps}
        return counts | {"max_lateness": clock.max_lateness, "skipped_updates": self._skipped}


class PlantEvaluator(Evaluator):
    """Has a copy of the policy play between two training episodes, while learning goes on."""

    def __init__(self, run: "Run[Any]", rows: RowWriter, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._source, self._signals, self._rows = run.source.source, run.signals, rows
        self._plant: Any = run.setup.envs.plant

    def record(self, run: RunView) -> None:
        if not run.config.eval_episodes:
            return
        policy, step = copy.deepcopy(run.policy).eval(), run.step
        is_free = run.done or self._source is None

        def interlude() -> Callable[[], None]:
            try:
                played = self._play(policy, run.config.eval_episodes, is_free)
            except _StoppedError:
                return lambda: None
            return lambda: keep(played)

        def keep(played: list[Any]) -> None:
            results = summarize(self._env, played, policy, **self._diagnostic(policy))
            self._keep(run, policy, step, results)
            if not is_free:
                self._rows.write(run)

        if is_free:
            interlude()()
        else:
            self._source.between_episodes(interlude)

    def _play(self, policy: Policy, episodes: int, is_free: bool) -> list[Any]:
        is_stopping = (lambda: self._signals.received) if is_free else self._source.is_stopping

        def act(entries: TensorDictBase) -> TensorDictBase:
            if not self._plant.may_act(is_stopping):
                raise _StoppedError
            return policy(entries)

        self._env.set_seed(self._seed)
        with self._plant.stepping():
            return play(self._env, act, episodes)


class _StoppedError(Exception):
    """The run is to stop, and does not wait for the end of an evaluation."""
