"""The one off-policy loop. Variants swap its source, its replay or its learner."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from tensordict import TensorDictBase

from tdrl.agents import Agent, Rewards
from tdrl.buffers import EpisodicBuffer
from tdrl.errors import TdrlError, log
from tdrl.modules import Explorer
from tdrl.protocols import Source, Stateful
from tdrl.training.blocks import BlockLearner, BlockReplay
from tdrl.training.ranks import saving_together
from tdrl.training.rehearsal import EpisodeMaker
from tdrl.training.replays import SUMMED_REWARDS, ScaleFollower, relabel_in_buffers, stores_of
from tdrl.training.stock_replay import shift_terminations

if TYPE_CHECKING:
    from tdrl.training.run import Run

_BLOCK_BYTES = 64 << 20  # of the observations that are sampled at once
_REHEARSED_STEPS, _REHEARSED_UPDATES = 128, 8
_AS_USUAL = nullcontext()


class OffPolicyLoop:
    """Collects batches, stores them, and makes the updates that they earn.

    Attributes:
        parts: What joins the checkpoint, beside the agent's learner and explorer.
    """

    def __init__(self, run: "Run[Any]", agent: Agent, source: Source, replay: Any) -> None:
        if replay is None or agent.batch_size is None:
            raise TdrlError("An agent without rollouts needs a replay, and a batch_size.")
        self._run, self._agent, self._rewards = run, agent, agent.rewards or Rewards()
        self._replay, self._learner = BlockReplay(replay), BlockLearner(agent.learner)
        self._batch_size, self._warmup = agent.batch_size, agent.warmup or 0
        self._ratio = 1.0 if agent.updates_per_step is None else agent.updates_per_step
        self._block = _updates_per_block(run, agent.batch_size)
        self._has_learned = False
        self.parts = {"replay": self._replay.stored}
        self._relabels = False
        self._join_rewards(replay, source)
        # While the loop alone fills it, the scale need not wait for a GPU to look at samples.
        is_own = type(replay) is EpisodicBuffer and replay is run.buffer
        self._buffer = replay if is_own and run.config.device != "cpu" else None
        self._observed = 0 if self._buffer is None else self._buffer.write_count

    def batches(self, source: Source) -> Iterator[TensorDictBase]:
        """Start the source, once the run has begun."""
        run = self._run
        shift_terminations(getattr(source, "postproc", None))
        acts_at_random = (getattr(source, "init_random_frames", None) or 0) > 0
        is_ours = isinstance(self._agent.explorer, Explorer)
        if self._warmup and not (run.config.has_head_start or is_ours or acts_at_random):
            log.warning(
                f"In the {self._warmup:,} frames of warm-up this policy acts as it always does, "
                "and not at random. For random actions, give the collector init_random_frames."
            )
        # Only a local collector's batch size is known beforehand, and ranks must keep in step.
        may_overlap = self._agent.overlap and run.source.can_overlap and run.team.size == 1
        self._ahead = run.source.batch_steps if may_overlap and self._learner.can_start() else 0
        self._has_data = run.step > 0 and isinstance(self._replay.stored, Stateful)
        return iter(source)

    def rehearse(self, make_episode: EpisodeMaker) -> None:
        """Make updates from a made-up episode, so that all of them are compiled."""
        run, self._has_learned = self._run, True
        if run.buffer is None:
            return
        updates = min(max(self._earned(run.source.batch_steps), 1), self._block)
        with run.data.stand_in(2 * _REHEARSED_STEPS) as buffer:
            buffer.extend(episode := make_episode(_REHEARSED_STEPS))
            self._rewards.observe(episode, "0/")
            for _ in range(0, _REHEARSED_UPDATES, updates):
                self._learner.update_many(self._rewards(buffer.sample((updates, self._batch_size))))

    def turn(self, batches: Iterator[TensorDictBase]) -> None:
        """Collect and store one batch, and make the updates that it earns."""
        run, explorer = self._run, self._agent.explorer
        learning = run.step + run.data.reused_frames >= self._warmup
        if isinstance(explorer, Explorer):
            explorer.step = run.step
            explorer.warming_up = not (learning or run.config.has_head_start)
        run.share_policy()
        # The first update compiles. With a checkpoint before it, a signal need not wait for that.
        compiling = learning and not self._has_learned
        if compiling:
            with saving_together(run.team, run.checkpoint.path):
                run.save()
        with run.signals.at_once() if compiling else _AS_USUAL:
            early = self._earned(self._ahead) if learning and self._has_data else 0
            batch = self._collect_and_learn(batches, early) if early else run.collect(batches)
            self._store(batch)
            updates = run.source.affordable(self._earned(batch.numel())) if learning else 0
            if updates and not early:
                sample = self._last_block(updates)
                self._report(sample, self._learner.update_many(sample))
            self._has_data, self._has_learned = True, self._has_learned or updates > 0
        run.advance(batch)

    def _join_rewards(self, replay: Any, source: Source) -> None:
        """Have samples get the user's own rewards, and the scale start from the stored steps."""
        run, rewards = self._run, self._rewards
        buffers = [store for store in stores_of(replay) if isinstance(store, EpisodicBuffer)]
        if rewards.relabels:
            self._relabels = not relabel_in_buffers(rewards, replay, source)
        elif buffers and buffers[0].reward is not None:  # the scale has to be of what is sampled
            self._rewards = replace(rewards, own=buffers[0].reward)
        if rewards.scale is not None and rewards.learns and buffers:
            run.observers.append(ScaleFollower(rewards, buffers, run.team))
        elif rewards.scale is not None and not run.resuming:
            for steps in run.data.blocks():
                self._rewards.observe(steps, "earlier")

    def _collect_and_learn(self, batches: Iterator[TensorDictBase], updates: int) -> TensorDictBase:
        sample = self._last_block(updates)
        finish: Callable[[], Mapping[str, float]] = self._learner.start(sample)
        with ExitStack() as pending:  # if the env fails, a whole learner is saved
            pending.callback(lambda: self._report(sample, finish()))
            # An observer that changed the loss would undo what was learned meanwhile.
            return self._run.collect(batches, pending.close if self._learner.has_begun else None)

    def _store(self, batch: TensorDictBase) -> None:
        run, scale = self._run, self._rewards.scale
        if run.latest_batches:  # an offline run has none
            index = self._replay.extend(batch)
            self._observed += 0 if self._buffer is None else index.numel()
        for rank, each in enumerate(run.latest_batches):
            run.policy.observe(each)
            self._rewards.observe(each, f"{rank}/")
        if run.constraint is not None and scale is not None:
            run.constraint.reward_unit = scale.unit

    def _earned(self, decisions: int) -> int:
        """Worked out from the step, so that fractions carry over without being state."""
        run = self._run
        before = run.step // (run.config.frames_per_decision * run.team.size)
        return int((before + decisions) * self._ratio + 1e-6) - int(before * self._ratio + 1e-6)

    def _last_block(self, updates: int) -> TensorDictBase:
        """Make all updates but those of the last block, and return its rows."""
        for _ in range((updates - 1) // self._block):
            sample = self._sample(self._block)
            self._report(sample, self._learner.update_many(sample))
        return self._sample((updates - 1) % self._block + 1)

    def _sample(self, updates: int) -> TensorDictBase:
        sample, constraint = self._replay.sample(updates, self._batch_size), self._run.constraint
        if self._relabels:
            if (steps := sample.get("steps_to_next_obs", None)) is not None and steps.max() > 1:
                raise TdrlError(SUMMED_REWARDS)
            sample = self._rewards.relabel(sample)
        if (scale := self._rewards.scale) is not None and (buffer := self._buffer) is not None:
            scale.observes_all = buffer.write_count == self._observed and not buffer.changes_rewards
        sample = self._rewards(sample)
        return sample if constraint is None else constraint.clip_costs(sample)

    def _report(self, sample: TensorDictBase, metrics: Mapping[str, float]) -> None:
        self._replay.update_priorities(sample)
        metrics = self._rewards.unscale_metrics(metrics)
        self._run.metrics.record({f"train/{name}": value for name, value in metrics.items()})


def _updates_per_block(run: "Run[Any]", batch_size: int) -> int:
    sampler = getattr(run.buffer, "sampler", None)
    steps = batch_size * (getattr(sampler, "length", 1) + getattr(sampler, "burn_in", 0))
    observation = run.spaces.observation_spec().zero().bytes()
    return int(max(_BLOCK_BYTES // (2 * steps * observation), 1))  # with the next one
