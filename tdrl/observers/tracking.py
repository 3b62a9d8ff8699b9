"""What a run learns from its batches about episodes and costs, and the size of its buffer."""

from collections.abc import Callable
from typing import Any

import numpy as np
from tensordict import TensorDictBase

from tdrl.buffers import EpisodicBuffer
from tdrl.buffers.storage.schema import source_of
from tdrl.envs.probes.costs import per_cost
from tdrl.objectives import Constraint
from tdrl.observers.metrics import MetricsLog
from tdrl.protocols import AUTORESET, Observer, RunView


class EpisodeTracker(Observer):
    """Adds up each env's rewards and costs across batches, and records each finished episode.

    Args:
        metrics: Gets `train/return`, `train/length` and `train/cost`.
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
        after, shape = batch.get("next"), (-1, batch.shape[-1])
        dones = after.get("done").numpy(force=True).reshape(shape)
        rewards = after.get("reward").numpy(force=True).reshape(*dones.shape, -1)
        source = f"{rank}/{source_of(batch)}"
        if source in self._running and not (dones.any() or len(self._total_cost)):  # most batches
            self._running[source][:, 0] += rewards.sum((1, 2), float)
            self._running[source][:, 1] += dones.shape[1]
            return []
        columns = [rewards.sum(-1), np.ones(dones.shape)]
        columns += [after.get("cost").numpy(force=True)] if len(self._total_cost) else []
        steps = np.concatenate([column.reshape(*dones.shape, -1) for column in columns], axis=-1)
        sums = steps.cumsum(1)
        counted = -self._running.get(source, np.zeros_like(sums[:, 0]))
        self._total_cost += sums[:, -1, 2:].sum(0)
        envs, ends = dones.nonzero()
        if not len(envs):
            self._running[source] = sums[:, -1] - counted
            return []
        at_ends, changes = sums[envs, ends], np.diff(envs, prepend=-1, append=-1) != 0
        is_first, is_last = changes[:-1], changes[1:]  # of the episodes that an env has ended
        episodes = at_ends - np.where(is_first[:, None], counted[envs], np.roll(at_ends, 1, 0))
        counted[envs[is_last]] = at_ends[is_last]
        if AUTORESET in batch:
            marked = batch[AUTORESET].numpy(force=True).reshape(shape)[envs, ends]
            episodes = episodes[~marked | (episodes[:, 1] > 1)]  # a reset by itself is no episode
        self._running[source] = sums[:, -1] - counted
        self._record(episodes)
        costs: list[list[float]] = episodes[:, 2:].tolist()
        return costs

    def _record(self, episodes: np.ndarray) -> None:
        costs = episodes[:, 2:]
        columns = [*episodes[:, :2].T, costs.sum(1), *costs.T]
        names = ["train/return", "train/length", *per_cost("train/cost", self._total_cost)]
        for name, column in zip(names, columns, strict=False):
            self._metrics.record_each(name, column)

    def state_dict(self) -> dict[str, Any]:
        """Return the sums so far."""
        running = {source: sums.tolist() for source, sums in self._running.items()}
        return {"running": running, "cost": self._total_cost.tolist()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take over the sums that `state_dict` returned."""
        running = state["running"]
        if isinstance(running, list):  # a checkpoint with one source and no costs
            running = {"0/": running} if running else {}
        self._running = {source: np.array(sums, float) for source, sums in running.items()}
        self._total_cost = np.array(state.get("cost", self._total_cost))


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


class BufferObserver(Observer):
    """Adds the size of a run's buffer to each row."""

    def __init__(self, buffer: EpisodicBuffer) -> None:
        self._buffer = buffer

    def before_row(self, run: RunView) -> None:
        if run.metrics.has_values or run.done:  # the last row tells how far a run got
            sizes = {"steps": len(self._buffer), "episodes": self._buffer.episode_count}
            run.metrics.record({f"buffer/{name}": size for name, size in sizes.items()})
