"""The observers that every run has."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from tdrl.errors import TdrlError
from tdrl.observers.costs import ConstraintObserver
from tdrl.observers.evaluation import Evaluator, StartEvaluation
from tdrl.observers.info import InfoObserver
from tdrl.observers.loggers import NamedLogger, TorchRLLogger
from tdrl.observers.metrics import Callback, RowWriter
from tdrl.observers.outputs import Summary
from tdrl.observers.progress import ProgressObserver
from tdrl.observers.provenance import SourceKeeper
from tdrl.observers.tracking import BufferObserver, EpisodeTracker
from tdrl.observers.video import VideoObserver
from tdrl.protocols import Observer

if TYPE_CHECKING:
    from tdrl.run.run import Run


def standard_observers(run: "Run[Any]", loss: Any, callbacks: Sequence[Callback]) -> list[Observer]:
    """Return a run's observers in the order in which they act, and register those with state."""
    config, envs, constraint = run.config, run.envs, run.constraint
    episodes = EpisodeTracker(run.metrics, run.spaces.costs * (run.source.unit == "frames"))
    evaluator = Evaluator(
        envs.evaluation, envs.evaluation_seed, run.policy, loss, run.path, constraint
    )
    rows = RowWriter(callbacks)
    video = VideoObserver(run.path, envs.evaluation_seed)
    run.register("episodes", episodes)
    run.register("evaluation", evaluator)
    if constraint is not None:
        run.register("constraint", constraint)
    return [
        SourceKeeper(),
        episodes,
        InfoObserver(),
        *([] if constraint is None else [ConstraintObserver(constraint, episodes)]),
        evaluator,
        rows,
        *(NamedLogger(name) for name in dict.fromkeys(config.logger)),
        ProgressObserver(),
        run.source,
        BufferObserver(),
        video,
        Summary(evaluator, video),
        StartEvaluation(evaluator, rows),
    ]


def as_observer(given: Any) -> Observer:
    """Return an `Observer` as it is, and one that logs to a TorchRL `Logger`."""
    if isinstance(given, Observer):
        return given
    if hasattr(given, "log_scalar"):
        return TorchRLLogger(given)
    raise TdrlError(
        f"An observer is an instance of a subclass of tdrl.Observer, or a TorchRL Logger; not "
        f"{given!r:.80}. A function of each row goes into `callbacks`."
    )
