"""The one off-policy loop. Variants swap its source, its replay or its learner."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, nullcontext
from typing import Any

from tensordict import TensorDictBase
from torch import nn

from tdrl.errors import log
from tdrl.loops.optional import BlockLearner, BlockReplay, stateful
from tdrl.loops.rewards import Rewards
from tdrl.loops.stock_replay import shift_terminations
from tdrl.modules import Explorer
from tdrl.protocols import Learner, Replay, Schedule, Source
from tdrl.run.capacity import check_room
from tdrl.run.init import catch_up_schedules
from tdrl.run.run import Run

_BLOCK_BYTES = 64 << 20  # of the observations that are sampled at once


def train_off_policy(
    run: Run[Any],
    source: Source,
    replay: Replay,
    learner: Learner,
    explorer: nn.Module,
    *,
    warmup: int,
    batch_size: int,
    updates_per_step: float = 1.0,
    schedules: Sequence[Schedule] = (),
    overlap: bool = False,
    rewards: Rewards | None = None,
) -> None:
    """Collect, store and learn until the run is done.

    Args:
        run: The clock, the checkpoint and the observers.
        source: Yields the batches of steps, as a TorchRL collector does.
        replay: Stores them and samples rows, as a TorchRL replay buffer does.
        learner: Makes the updates.
        explorer: The source's policy: an `Explorer`, or any `TensorDictModule`.
        warmup: Nothing is learned until there are this many frames, reused ones included. An
            `Explorer` acts at random meanwhile, unless the run has an `init`.
        batch_size: The rows of each update.
        updates_per_step: The updates that each decision earns after the warm-up.
        schedules: Each is called before every batch with the share of the run that is done.
        overlap: Make the updates that a local collector's batch earns while it is collected, on a
            second core if there is one. They then sample from the data before that batch.
        rewards: Scales the sampled rewards, and adds a novelty bonus to them.
    """
    sampler, updater = BlockReplay(replay), BlockLearner(learner)
    shift_terminations(getattr(source, "postproc", None))
    parts = stateful(run, {"learner": learner, "explorer": explorer, "replay": sampler.stored})
    check_room(run, source)
    rewards = rewards or Rewards()
    rewards.join(run)
    run.begin(explorer, rewards.unscale_values(getattr(learner, "loss", None)), source, parts)
    schedules = [*schedules, *catch_up_schedules(run, learner, max(warmup - run.reused_frames, 0))]
    is_new = run.config.init is None
    if warmup and is_new and not isinstance(explorer, Explorer):
        _check_warmup(source, warmup)
    # Only a local collector's batch size is known beforehand, and ranks must keep in step.
    overlap = overlap and run.source.can_overlap and run.team.size == 1 and updater.can_start()
    batches, has_data, has_learned = iter(source), run.step > 0 and "replay" in parts, False
    block = _updates_per_block(run, batch_size)

    def report(sample: TensorDictBase, metrics: Mapping[str, float]) -> None:
        sampler.update_priorities(sample)
        metrics = rewards.unscale_metrics(metrics)
        run.metrics.record({f"train/{name}": value for name, value in metrics.items()})

    def complete(sample: TensorDictBase, finish: Callable[[], Mapping[str, float]]) -> None:
        report(sample, finish())

    def last_block(updates: int) -> TensorDictBase:
        """Make all updates but those of the last block, and return its rows."""
        for _ in range((updates - 1) // block):
            sample = rewards(sampler.sample(block, batch_size))
            report(sample, updater.update_many(sample))
        return rewards(sampler.sample((updates - 1) % block + 1, batch_size))

    while not run.done:
        learning = run.step + run.reused_frames >= warmup
        if isinstance(explorer, Explorer):
            explorer.step, explorer.warming_up = run.step, is_new and not learning
        for schedule in schedules:
            schedule(run.step / run.config.steps)
        run.share_policy()
        # The first update compiles. With a checkpoint before it, a signal need not wait for that.
        compiling = learning and not has_learned
        if compiling:
            run.save()

        with run.signals.at_once() if compiling else nullcontext():
            ahead = run.source.batch_steps * (overlap and learning and has_data)
            if early := _updates_earned(run, ahead, updates_per_step):
                sample = last_block(early)
                with ExitStack() as pending:  # if the env fails, a whole learner is saved
                    pending.callback(complete, sample, updater.start(sample))
                    # An observer that changed the loss would undo what was learned meanwhile.
                    batch = run.collect(batches, pending.close if updater.has_begun else None)
            else:
                batch = run.collect(batches)
            if not batch.is_empty():
                sampler.extend(batch)
            for each in run.latest_batches:
                run.policy.observe(each)
            rewards.observe(run)
            updates = _updates_earned(run, batch.numel() * learning, updates_per_step)
            if updates and not early:
                sample = last_block(updates)
                report(sample, updater.update_many(sample))
            has_data, has_learned = True, has_learned or updates > 0
        run.advance(batch)
    run.finish()


def _updates_per_block(run: Run[Any], batch_size: int) -> int:
    sampler = getattr(run.buffer, "sampler", None)
    steps = batch_size * (getattr(sampler, "length", 1) + getattr(sampler, "burn_in", 0))
    observation = run.spaces.observation_spec().zero().bytes()
    return int(max(_BLOCK_BYTES // (2 * steps * observation), 1))  # with the next one


def _updates_earned(run: Run[Any], decisions: int, updates_per_step: float) -> int:
    """Worked out from the step, so that fractions carry over without being state."""
    before = run.step // run.frames_per_row
    return int((before + decisions) * updates_per_step + 1e-6) - int(
        before * updates_per_step + 1e-6
    )


def _check_warmup(source: Source, warmup: int) -> None:
    if (getattr(source, "init_random_frames", None) or 0) <= 0:
        log.warning(
            f"In the {warmup:,} frames of warm-up this policy acts as it always does, and not at "
            "random. For random actions, give the collector init_random_frames."
        )
