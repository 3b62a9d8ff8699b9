"""The running size of discounted returns."""

from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor

from tdrl.buffers.schema import source_of
from tdrl.protocols import AUTORESET


def signals(batch: TensorDictBase, costs: int) -> Tensor:
    """Return each step's reward, and then its costs if any are wanted: [..., 1 + costs]."""
    after = batch.get("next")
    return torch.cat([after.get(key) for key in ("reward", "cost")[: 1 + bool(costs)]], dim=-1)


class ReturnScale:
    """The deviation of running discounted sums of the reward and each cost (Engstrom et al. 2020).

    Dividing by it brings values near 1 whatever the env's units are.
    """

    def __init__(self, discount: float, costs: int = 0) -> None:
        self._discount, self._costs = discount, costs
        self._sums: dict[str, np.ndarray] = {}  # of each env, by stream
        self._moments = np.zeros((3, 1 + costs))  # count, sum and sum of squares

    @property
    def deviation(self) -> np.ndarray:
        """The deviations, [1 + costs]. That of a signal that has not varied yet is 1."""
        count, total, squares = self._moments
        mean, mean_square = total / np.maximum(count, 1), squares / np.maximum(count, 1)
        variance = mean_square - mean**2
        deviation: np.ndarray = np.sqrt(np.where(variance > 1e-9 * mean_square, variance, 1))
        return deviation

    def observe(self, batch: TensorDictBase, rank: int = 0) -> None:
        """Take in steps, [envs, time], which continue those of the same rank and worker."""
        steps = signals(batch, self._costs).numpy(force=True).astype(np.float64)
        envs, length = batch.shape[:-1].numel(), batch.shape[-1]
        steps = steps.reshape(envs, length, -1, 1 + self._costs)  # the third is of agents
        decay = self._discount * ~batch["next", "done"].numpy(force=True).reshape(envs, -1, 1, 1)
        stream = f"{rank}/{source_of(batch)}"
        sums = self._sums.get(stream, np.zeros(0))
        sums = sums if len(sums) == len(steps) else np.zeros_like(steps[:, 0])
        for t in range(steps.shape[1]):
            steps[:, t] += sums
            sums = steps[:, t] * decay[:, t]
        self._sums[stream] = sums
        if AUTORESET in batch:
            steps = steps[~batch[AUTORESET].numpy(force=True).reshape(envs, length)][None]
        self._moments += [(steps**power).sum((0, 1, 2)) for power in range(3)]

    def start_from(self, state: dict[str, Any]) -> None:
        """Take the moments of an earlier run's `state_dict`, for the signals that both have."""
        earlier = np.array(state["moments"])[:, : 1 + self._costs]
        self._moments[:, : earlier.shape[1]] = earlier

    def state_dict(self) -> dict[str, Any]:
        """Return the running sums and their moments, for a checkpoint."""
        sums = {stream: each.tolist() for stream, each in self._sums.items()}
        return {"sums": sums, "moments": self._moments.tolist()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore what `state_dict` returned."""
        sums = state["sums"] if isinstance(state["sums"], dict) else {"0/": state["sums"]}
        self._sums = {stream: np.array(each) for stream, each in sums.items()}
        self._moments = np.array(state["moments"])
