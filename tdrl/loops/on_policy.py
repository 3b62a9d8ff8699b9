"""The one on-policy loop. Variants swap its source, its rollouts or its learner."""

from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from typing import Any, Protocol

from tensordict import TensorDictBase

from tdrl.loops.off_policy import Schedule, check_room
from tdrl.loops.rollouts import Rollouts
from tdrl.modules import Explorer
from tdrl.run.checkpoint import Stateful
from tdrl.run.run import Run


class RolloutLearner(Stateful, Protocol):
    loss: Any

    def learn(self, rollout: TensorDictBase, /) -> dict[str, float]: ...


def train_on_policy(
    run: Run[Any],
    source: Iterable[TensorDictBase],
    rollouts: Rollouts,
    learner: RolloutLearner,
    explorer: Explorer,
    *,
    schedules: Sequence[Schedule] = (),
) -> None:
    """Collect and learn until the run is done. If the run has a buffer, it records every step."""
    parts: dict[str, Stateful] = {"learner": learner, "explorer": explorer, "rollouts": rollouts}
    if run.buffer is not None:
        parts["replay"] = run.buffer
    check_room(run, source)
    run.begin(explorer.policy, learner.loss, source, parts)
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
            rollout = rollouts(batch, run.latest_batches)
            if rollout is not None:
                metrics = learner.learn(rollout)
                run.metrics.record({f"train/{name}": value for name, value in metrics.items()})
                run.metrics.record({"workers/stale": rollouts.stale} if rollouts.stale else {})
                run.share_policy()
        run.advance(batch)
    run.finish()
