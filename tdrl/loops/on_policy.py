"""The one on-policy loop. Variants swap its source, its rollouts or its learner."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

from torch import nn

from tdrl.loops.optional import stateful
from tdrl.loops.rollouts import Rollouts
from tdrl.protocols import RolloutLearner, Schedule, Source
from tdrl.run.capacity import check_room
from tdrl.run.init import catch_up_schedules
from tdrl.run.run import Run


def train_on_policy(
    run: Run[Any],
    source: Source,
    rollouts: Rollouts,
    learner: RolloutLearner,
    explorer: nn.Module,
    *,
    schedules: Sequence[Schedule] = (),
) -> None:
    """Collect and learn until the run is done. If the run has a buffer, it records every step.

    Args:
        run: The clock, the checkpoint and the observers.
        source: Yields the batches of steps, as a TorchRL collector does.
        rollouts: Turns batches into rollouts. `Rollouts()` hands each on as it is.
        learner: Learns from each rollout.
        explorer: The source's policy: an `Explorer`, or any `TensorDictModule`.
        schedules: Each is called before every batch with the share of the run that is done.
    """
    parts = stateful(run, {"learner": learner, "explorer": explorer, "rollouts": rollouts})
    if run.buffer is not None:
        parts["replay"] = run.buffer
    check_room(run, source)
    run.begin(explorer, getattr(learner, "loss", None), source, parts)
    schedules = [*schedules, *catch_up_schedules(run, learner)]
    run.share_policy()
    batches, first = iter(source), True
    while not run.done:
        for schedule in schedules:
            schedule(run.step / run.config.steps)
        # The first update compiles, just after a checkpoint: a signal need not wait for that.
        with run.signals.at_once() if first else nullcontext():
            batch, first = run.collect(batches), False
            if run.buffer is not None:
                run.buffer.extend(batch)
            stale = rollouts.stale
            rollout = rollouts(batch, run.latest_batches)
            if rollout is not None:
                metrics = learner.learn(rollout)
                run.metrics.record({f"train/{name}": value for name, value in metrics.items()})
                run.metrics.record({"workers/stale": rollouts.stale} if rollouts.stale else {})
                run.share_policy()
        run.advance(batch, counts=rollouts.stale == stale)
    run.finish()
