"""What a run learns from its batches about episodes and costs."""

from typing import Any

import numpy as np
from tensordict import TensorDictBase

from tdrl.buffers.schema import source_of
from tdrl.envs.costs import per_cost
from tdrl.objectives import Constraint
from tdrl.observers.metrics import MetricsLog


class EpisodeTracker:
    """Adds up each env's rewards and costs across batches of [envs, time]."""

    def __init__(self, metrics: MetricsLog, costs: int, constraint: Constraint | None) -> None:
        self._metrics, self._constraint = metrics, constraint
        self._running: dict[str, list[list[float]]] = {}  # return, decisions and costs, by source
        self._total_cost = np.zeros(costs)

    def add(self, batch: TensorDictBase, frames: int, rank: int = 0) -> None:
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
            return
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
        if self._constraint is not None:
            self._constraint.update(batch, costs, frames)
            self._metrics.record(per_cost("train/multiplier", self._constraint.multipliers))

    def cost_so_far(self, frames: int) -> dict[str, float]:
        total = per_cost("train/cumulative_cost", self._total_cost)
        return total | per_cost("train/cost_rate", self._total_cost / frames)

    def forget(self, envs: list[int], rank: int = 0) -> None:
        running = self._running.get(f"{rank}/", [])
        for env in envs if running else ():
            running[env] = [0.0] * len(running[env])

    def state_dict(self) -> dict[str, Any]:
        return {"running": self._running, "cost": self._total_cost.tolist()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        running = state["running"]
        if isinstance(running, list):  # a checkpoint with one source and no costs
            running = {"0/": running} if running else {}
        self._running, self._total_cost = running, np.array(state.get("cost", self._total_cost))
