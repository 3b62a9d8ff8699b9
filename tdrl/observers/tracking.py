"""What a run learns from its batches about episodes and costs, and how far its parts are."""

from collections.abc import Callable
from typing import Any

import numpy as np
from tensordict import TensorDictBase

from tdrl.buffers import EpisodicBuffer
from tdrl.buffers.storage.schema import array_of, source_of
from tdrl.envs.probes.costs import per_cost
from tdrl.objectives import Constraint
from tdrl.observers.metrics import MetricsLog
from tdrl.protocols import AUTORESET, Observer, RunView

_UNREAD_BATCHES = 256


class EpisodeTracker(Observer):
    """Adds up each env's rewards and costs across batches, and records each finished episode.

    Args:
        metrics: Gets each episode's return, length and cost, and how it ended.
        costs: How many costs each step has.
        restarted: Gives for each rank the envs whose episodes a resumed run had to give up.

    Attributes:
        latest_costs: For each rank, the costs of the episodes that ended in its latest batch.
    """

    def __init__(self, metrics: MetricsLog, costs: int, restarted: Callable[[], list[Any]]) -> None:
        self._metrics, self._restarted = metrics, restarted
        self._running: dict[str, np.ndarray] = {}  # return, decisions and costs, by source
        self._total_cost = np.zeros(costs)
        self.latest_costs: list[list[list[float]]] = []
        self._range: list[float] = []
        self._unread: list[np.ndarray] = []  # a copy takes far less time than a minimum

    @property
    def reward_range(self) -> list[float]:
        """The lowest and the highest reward so far, or nothing before the first."""
        self._read_rewards()
        return self._range

    def on_start(self, run: RunView) -> None:
        for rank, envs in enumerate(self._restarted()):  # None stands for all of them
            if (running := self._running.get(f"{rank}/")) is not None:
                running[slice(None) if envs is None else envs] = 0.0

    def on_batch(self, run: RunView, batch: TensorDictBase) -> None:
        self.latest_costs = [self.count(each, rank) for rank, each in enumerate(run.latest_batches)]

    def before_row(self, run: RunView) -> None:
        self._metrics.record(per_cost("train/cumulative_cost", self._total_cost))
        self._metrics.record(per_cost("train/cost_rate", self._total_cost / run.step))

    def count(self, batch: TensorDictBase, rank: int = 0) -> list[list[float]]:
        """Take in a rank's batch of [envs, time], and return the costs of episodes that ended."""
        after, length = batch.get("next"), batch.batch_size[-1]
        dones = array_of(after.get("done")).reshape(-1, length)
        rewards = array_of(after.get("reward")).reshape(len(dones), length, -1)
        self._unread.append(rewards.flatten())
        if len(self._unread) >= _UNREAD_BATCHES:
            self._read_rewards()
        source, has_costs = f"{rank}/{source_of(batch)}", len(self._total_cost) > 0
        if (running := self._running.get(source)) is None:
            running = self._running[source] = np.zeros((len(dones), 2 + len(self._total_cost)))
        if not (has_costs or np.count_nonzero(dones)):  # most batches
            running[:, 0] += np.add.reduce(rewards, (1, 2), float)
            running[:, 1] += length
            return []
        # Each env's steps, between its sums so far and a 0, are cut where an episode begins.
        steps = np.zeros((len(dones), length + 2, running.shape[1]))
        steps[:, 0], steps[:, 1:-1, 0], steps[:, 1:-1, 1] = running, np.add.reduce(rewards, 2), 1
        if has_costs:
            steps[:, 1:-1, 2:] = array_of(after.get("cost")).reshape(len(dones), length, -1)
            self._total_cost += steps[:, 1:-1, 2:].sum((0, 1))
        begins = np.ones((len(dones), length + 2), bool)
        begins[:, 1], begins[:, 2:] = False, dones
        cuts = begins.reshape(-1).nonzero()[0]
        sums = np.add.reduceat(steps.reshape(-1, running.shape[1]), cuts)
        has_ended = np.zeros(len(cuts), bool)
        has_ended[:-1] = cuts[1:] % (length + 2) > 0  # the next piece is the same env's
        running[:], episodes = sums[~has_ended], sums[has_ended]
        ends = dones.nonzero()
        terminated = array_of(after.get("terminated", after.get("done"))).reshape(*dones.shape, -1)
        endings = np.column_stack([terminated[ends].any(1), rewards[ends].sum(1)])
        if (marks := batch.get(AUTORESET, None)) is not None:
            marked = array_of(marks).reshape(dones.shape)[ends]
            played = ~marked | (episodes[:, 1] > 1)  # a reset by itself is no episode
            episodes, endings = episodes[played], endings[played]
        self._record(episodes, endings)
        costs: list[list[float]] = episodes[:, 2:].tolist()
        return costs

    def _read_rewards(self) -> None:
        if self._unread:
            rewards, self._unread = np.concatenate([self._range, *self._unread]), []
            self._range = [float(rewards.min()), float(rewards.max())]

    def _record(self, episodes: np.ndarray, endings: np.ndarray) -> None:
        self._metrics.record_each("train/return", episodes[:, 0])
        self._metrics.record_each("train/length", episodes[:, 1])
        self._metrics.record_each("train/terminated", endings[:, 0])
        self._metrics.record_each("train/last_reward", endings[:, 1])
        if (costs := episodes[:, 2:]).size:
            names = per_cost("train/cost", self._total_cost)
            for name, column in zip(names, [costs.sum(1), *costs.T], strict=False):
                self._metrics.record_each(name, column)

    def state_dict(self) -> dict[str, Any]:
        """Return the sums so far."""
        running = {source: sums.tolist() for source, sums in self._running.items()}
        return {"running": running, "cost": self._total_cost.tolist(), "rewards": self.reward_range}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take over the sums that `state_dict` returned."""
        running = state["running"]
        if isinstance(running, list):  # a checkpoint with one source and no costs
            running = {"0/": running} if running else {}
        self._running = {source: np.array(sums, float) for source, sums in running.items()}
        self._total_cost = np.array(state.get("cost", self._total_cost))
        self._range = state.get("rewards", [])


class ConstraintObserver(Observer):
    """Steers the multipliers by the costs of the episodes that `episodes` has seen end."""

    def __init__(self, constraint: Constraint, episodes: EpisodeTracker) -> None:
        self._constraint, self._episodes = constraint, episodes

    def on_batch(self, run: RunView, batch: TensorDictBase) -> None:
        rewards = run.agent and run.agent.rewards  # multipliers weigh costs against the user's own
        pairs = zip(run.latest_batches, self._episodes.latest_costs, strict=True)
        for rank, (each, costs) in enumerate(pairs):
            frames = each.numel() * run.config.frames_per_decision
            options = {"rank": rank} if rank else {}  # a subclass for one learner need not take it
            steps = each if rewards is None else rewards.relabel(each)
            self._constraint.update(steps, costs, frames, **options)
            run.metrics.record(per_cost("train/multiplier", self._constraint.multipliers))


class LearnerObserver(Observer):
    """Adds the count of updates to each row, and the norm of the latest one's gradient."""

    def before_row(self, run: RunView) -> None:
        learner = run.agent and run.agent.learner
        if (updates := getattr(learner, "updates", 0)) and run.metrics.has_values:
            run.metrics.record({"train/updates": updates})
            is_new = updates != run.metrics.latest.get("train/updates")
            if is_new and (norm := getattr(learner, "grad_norm", None)) is not None:
                run.metrics.record({"train/grad_norm": norm})


class BufferObserver(Observer):
    """Adds the size of a run's buffer to each row."""

    def __init__(self, buffer: EpisodicBuffer) -> None:
        self._buffer = buffer

    def before_row(self, run: RunView) -> None:
        if run.metrics.has_values or run.done:  # the last row tells how far a run got
            sizes = {"steps": len(self._buffer), "episodes": self._buffer.episode_count}
            run.metrics.record({f"buffer/{name}": size for name, size in sizes.items()})
