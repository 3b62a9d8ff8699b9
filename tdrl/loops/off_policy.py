"""The one off-policy loop. Variants swap its source, its replay or its learner."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from typing import Any, Protocol

from tensordict import TensorDictBase
from torchrl.collectors import Collector

from tdrl.errors import TdrlError
from tdrl.modules import Explorer
from tdrl.run.checkpoint import Stateful
from tdrl.run.run import Run

Schedule = Callable[[float], None]
"""Called before each batch with the share of the run that is done; it keeps no state."""


class Replay(Stateful, Protocol):
    def extend(self, batch: TensorDictBase, /) -> object: ...
    def sample(self, shape: tuple[int, int], /) -> TensorDictBase: ...
    def update_tensordict_priority(self, batch: TensorDictBase, /) -> None: ...


class Learner(Stateful, Protocol):
    loss: Any

    def update_many(self, batches: TensorDictBase, /) -> dict[str, float]: ...
    def start(self, batches: TensorDictBase, /) -> Callable[[], dict[str, float]]: ...


def train_off_policy(
    run: Run[Any],
    source: Iterable[TensorDictBase],
    replay: Replay,
    learner: Learner,
    explorer: Explorer,
    *,
    warmup: int,
    batch_size: int,
    updates_per_step: float = 1.0,
    schedules: Sequence[Schedule] = (),
    overlap: bool = False,
) -> None:
    """Collect, store and learn until the run is done.

    Actions are random and nothing is learned until there are `warmup` frames, reused ones included.
    After that, each decision earns `updates_per_step` updates.

    With `overlap`, a local collector's batch is collected while the updates that it earns are made,
    on a second core if there is one. They then sample from the data before that batch. This takes a
    learner with `start`.
    """
    parts: dict[str, Stateful] = {"learner": learner, "explorer": explorer, "replay": replay}
    check_room(run, source)
    run.begin(explorer.policy, learner.loss, source, parts)
    batches, has_learned = iter(source), False
    # Only a local collector's batch size is known beforehand, and ranks must keep in step.
    overlap = overlap and isinstance(source, Collector) and run.team.size == 1
    ahead = getattr(source, "requested_frames_per_batch", 0) * overlap

    def learn(sample: TensorDictBase, metrics: dict[str, float]) -> None:
        replay.update_tensordict_priority(sample)
        run.metrics.record({f"train/{name}": value for name, value in metrics.items()})

    while not run.done:
        explorer.step = run.step
        explorer.warming_up = run.step + run.reused_frames < warmup
        for schedule in schedules:
            schedule(run.step / run.config.steps)
        run.share_policy()
        # The first update compiles. With a checkpoint before it, a signal need not wait for that.
        compiling = not (explorer.warming_up or has_learned)
        if compiling:
            run.save()

        with run.signals.at_once() if compiling else nullcontext():
            early = _updates_earned(run, ahead, updates_per_step) if run.step else 0
            if early and not explorer.warming_up:
                sample = replay.sample((early, batch_size))
                finish = learner.start(sample)
                try:
                    batch = run.collect(batches)
                finally:  # if the env fails, a whole learner is saved
                    learn(sample, finish())
            else:
                batch = run.collect(batches)
            if not batch.is_empty():
                replay.extend(batch)
            for each in run.latest_batches:
                explorer.policy.observe(each)
            updates = _updates_earned(run, batch.numel(), updates_per_step)
            if updates and not (early or explorer.warming_up):
                sample = replay.sample((updates, batch_size))
                learn(sample, learner.update_many(sample))
            has_learned |= bool(updates) and not explorer.warming_up
        run.advance(batch)
    run.finish()


def _updates_earned(run: Run[Any], decisions: int, updates_per_step: float) -> int:
    """Worked out from the step, so that fractions carry over without being state."""
    before = run.step // run.frames_per_row
    return int((before + decisions) * updates_per_step + 1e-6) - int(
        before * updates_per_step + 1e-6
    )


def check_room(run: Run[Any], source: object) -> None:
    """A batch has to fit between two checkpoints, or resuming could not be exact."""
    size = getattr(source, "requested_frames_per_batch", 0)
    if run.buffer is not None and size > run.buffer.steps_between_commits:
        raise TdrlError(
            f"A batch of {size:,} steps is too large for a capacity of {run.buffer.capacity:,}. "
            f"Raise --capacity to {40 * size:,}, or lower --num-envs or --steps-per-batch."
        )
