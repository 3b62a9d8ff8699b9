"""What a run learns from its batches about episodes and costs."""

from typing import TYPE_CHECKING, Any

import numpy as np
from tensordict import TensorDictBase

from tdrl.buffers.schema import source_of
from tdrl.envs.costs import per_cost
from tdrl.observers.metrics import MetricsLog
from tdrl.parallel import ranks
from tdrl.protocols import Observer

if TYPE_CHECKING:
    from tdrl.run.run import Run


class EpisodeTracker(Observer):
    """Adds up each env's rewards and costs across batches, and records each finished episode.

    Args:
        metrics: Gets `train/return`, `train/length` and `train/cost`.
        costs: How many costs each step has.

    Attributes:
        latest_costs: For each rank, the costs of the episodes that ended in its latest batch.
    """

    def __init__(self, metrics: MetricsLog, costs: int) -> None:
        self._metrics = metrics
        self._running: dict[str, list[list[float]]] = {}  # return, decisions and costs, by source
        self._total_cost = np.zeros(costs)
        self.latest_costs: list[list[list[float]]] = []

    def on_start(self, run: "Run[Any]") -> None:
        for rank, envs in enumerate(ranks.exchange(run.team, run.source.restarted)):
            self.forget(envs, rank)

    def on_batch(self, run: "Run[Any]", batch: TensorDictBase) -> None:
        self.latest_costs = [self.count(each, rank) for rank, each in enumerate(run.latest_batches)]

    def before_row(self, run: "Run[Any]") -> None:
        self._metrics.record(self.cost_so_far(run.step))

    def count(self, batch: TensorDictBase, rank: int = 0) -> list[list[float]]:
        """Take in a rank's batch of [envs, time], and return the costs of episodes that ended."""
        after, shape = batch.get("next"), (-1, batch.shape[-1])
        dones = after.get("done").numpy(force=True).reshape(shape)
        rewards = after.get("reward").numpy(force=True).reshape(*dones.shape, -1)
        source = f"{rank}/{source_of(batch)}"
        if source in self._running and not (dones.any() or len(self._total_cost)):  # most batches
            for running, total in zip(
                self._running[source], rewards.sum((1, 2), float).tolist(), strict=True
            ):
                running[0] += total
                running[1] += dones.shape[1]
            return []
        columns = [rewards.sum(-1), np.ones(dones.shape)]
        columns += [after.get("cost").numpy(force=True)] if len(self._total_cost) else []
        steps = np.concatenate([column.reshape(*dones.shape, -1) for column in columns], axis=-1)
        sums = steps.cumsum(1)
        counted = -np.array(self._running.get(source, np.zeros_like(sums[:, 0])))
        costs = []
        for env, end in zip(*dones.nonzero(), strict=True):
            total, decisions, *cost = (sums[env, end] - counted[env]).tolist()
            self._metrics.record({"train/return": total, "train/length": decisions})
            self._metrics.record(per_cost("train/cost", cost))
            counted[env] = sums[env, end]
            costs.append(cost)
        self._running[source] = (sums[:, -1] - counted).tolist()
        self._total_cost += sums[:, -1, 2:].sum(0)
        return costs

    def cost_so_far(self, frames: int) -> dict[str, float]:
        """Return the cost of all training so far, in total and for each of its `frames`."""
        total = per_cost("train/cumulative_cost", self._total_cost)
        return total | per_cost("train/cost_rate", self._total_cost / frames)

    def forget(self, envs: list[int] | None, rank: int = 0) -> None:
        """Give up the episodes in progress in some of a rank's envs, or with None in all."""
        running = self._running.get(f"{rank}/", [])
        for env in range(len(running)) if envs is None or not running else envs:
            running[env] = [0.0] * len(running[env])

    def state_dict(self) -> dict[str, Any]:
        """Return the sums so far."""
        return {"running": self._running, "cost": self._total_cost.tolist()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take over the sums that `state_dict` returned."""
        running = state["running"]
        if isinstance(running, list):  # a checkpoint with one source and no costs
            running = {"0/": running} if running else {}
        self._running, self._total_cost = running, np.array(state.get("cost", self._total_cost))
