"""A run's observers: those that it was given, and those that every run has."""

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from tdrl.errors import TdrlError
from tdrl.observers.diagnosis import Diagnosis
from tdrl.observers.evaluation import Evaluator, FinishLine, StartEvaluation
from tdrl.observers.info import InfoObserver
from tdrl.observers.loggers import LoggerObserver
from tdrl.observers.metrics import Callback, CallbackObserver, RowWriter
from tdrl.observers.outputs import Summary
from tdrl.observers.progress import ProgressObserver
from tdrl.observers.provenance import SourceKeeper
from tdrl.observers.tracking import (
    BufferObserver,
    ConstraintObserver,
    EpisodeTracker,
    LearnerObserver,
)
from tdrl.observers.video import VideoObserver
from tdrl.protocols import Observer, Stateful
from tdrl.training import ranks
from tdrl.training.kept import CheckpointKeeper
from tdrl.training.plants import PlantEvaluator

if TYPE_CHECKING:
    from tdrl.training.run import Run


def own_observers(
    given: Sequence[Any], callbacks: Sequence[Callback]
) -> tuple[list[Observer], list[str]]:
    """Return a run's arguments as observers, and the names of those that may change its course."""
    observers = [*map(_as_observer, given), *map(CallbackObserver, callbacks)]
    has = {"callbacks": callbacks, "observers": any(isinstance(each, Observer) for each in given)}
    return observers, [name for name, is_given in has.items() if is_given]


def standard_observers(run: "Run[Any]", loss: Any) -> tuple[list[Observer], dict[str, Stateful]]:
    """Return a run's observers in the order in which they act, and the parts with their state."""
    config, envs, source, constraint = run.config, run.setup.envs, run.source, run.constraint
    costs = 0 if config.offline else run.spaces.costs
    episodes = EpisodeTracker(
        run.metrics, costs, lambda: ranks.exchange(run.team, source.restarted)
    )
    rows = RowWriter()
    kind = Evaluator if envs.plant is None else partial(PlantEvaluator, run, rows)
    evaluator = kind(envs.evaluation, envs.evaluation_seed, loss, constraint, envs.when_free)
    video = VideoObserver(run.path, envs.evaluation_seed, envs.shared, run.signals.at_once)
    observers = [
        run.data,
        SourceKeeper(run.origin),
        episodes,
        InfoObserver(source.source),
        *([] if constraint is None else [ConstraintObserver(constraint, episodes)]),
        evaluator,
        LearnerObserver(),
        rows,
        *map(LoggerObserver, dict.fromkeys(config.logger)),
        ProgressObserver(),
        source,
        *([] if run.buffer is None else [BufferObserver(run.buffer)]),
        video,
        Summary(evaluator, video, constraint, run.signals.at_once),
        StartEvaluation(evaluator, rows),
        FinishLine(evaluator),
        Diagnosis(run.spaces, episodes, run.data.blocks, _changes_rewards(run)),
        CheckpointKeeper(run.checkpoint.path.parent, run.checkpoint.parts),
    ]
    parts = {"episodes": episodes, "evaluation": evaluator, "constraint": constraint}
    return observers, {name: part for name, part in parts.items() if isinstance(part, Stateful)}


def _changes_rewards(run: "Run[Any]") -> bool:
    rewards = None if run.agent is None else run.agent.rewards
    has_own = rewards is not None and rewards.own is not None
    return has_own or (run.buffer is not None and run.buffer.changes_rewards)


def _as_observer(given: Any) -> Observer:
    if isinstance(given, Observer):
        return given
    if hasattr(given, "log_scalar"):
        return LoggerObserver(given)
    raise TdrlError(
        f"An observer is an instance of a subclass of tdrl.Observer, or a TorchRL Logger; not "
        f"{given!r:.80}. A function of each row goes into `callbacks`."
    )
