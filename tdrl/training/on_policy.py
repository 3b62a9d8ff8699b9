"""The one on-policy loop. Variants swap its source, its rollouts or its learner."""

from collections.abc import Iterator
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any

from tensordict import TensorDictBase

from tdrl.agents import Agent, Rewards, Rollouts
from tdrl.protocols import Source
from tdrl.training.rehearsal import EpisodeMaker

if TYPE_CHECKING:
    from tdrl.training.run import Run


class OnPolicyLoop:
    """Collects batches, and learns whenever they make up a rollout.

    Attributes:
        parts: What joins the checkpoint, beside the agent's learner and explorer.
    """

    def __init__(self, run: "Run[Any]", agent: Agent, replay: Any) -> None:
        self._run, self._learner = run, agent.learner
        self._rollouts, self._rewards = agent.rollouts or Rollouts(), agent.rewards or Rewards()
        self._record = replay
        self._is_first = True
        self.parts: dict[str, Any] = {"rollouts": self._rollouts}
        if self._record is not None:
            self.parts["replay"] = self._record

    def batches(self, source: Source) -> Iterator[TensorDictBase]:
        """Start the source, once the run has begun."""
        self._run.share_policy()
        return iter(source)

    def rehearse(self, make_episode: EpisodeMaker) -> None:
        """Learn from a rollout of made-up episodes, so that the updates are compiled."""
        rollout, self._is_first = None, False
        while rollout is None:
            rollout = self._rollouts(make_episode(self._run.source.batch_steps))
        self._learner.learn(rollout)

    def turn(self, batches: Iterator[TensorDictBase]) -> None:
        """Collect one batch, and learn if it completes a rollout."""
        run, rollouts, stale = self._run, self._rollouts, self._rollouts.stale
        # The first update compiles, just after a checkpoint: a signal need not wait for that.
        with run.signals.at_once() if self._is_first else nullcontext():
            batch, self._is_first = run.collect(batches), False
            if self._record is not None:
                self._record.extend(batch)
            of_ranks = [self._rewards.relabel(each) for each in run.latest_batches]
            own = of_ranks[run.rank] if self._rewards.relabels else batch
            is_cut_short = run.config.real and batch.numel() < run.source.batch_steps
            rollout = None if is_cut_short else rollouts(own, of_ranks)
            if rollout is not None and run.source.affordable(1):
                metrics = self._learner.learn(rollout)
                run.metrics.record({f"train/{name}": value for name, value in metrics.items()})
                run.metrics.record({"workers/stale": rollouts.stale} if rollouts.stale else {})
                run.share_policy()
        run.advance(batch, counts=rollouts.stale == stale)
