"""The running size of discounted returns."""

from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor

from tdrl.buffers.storage.schema import source_of
from tdrl.buffers.transforms.ceiling import Ceiling
from tdrl.functional.outliers import GAP
from tdrl.functional.returns import running_sums
from tdrl.protocols import AUTORESET

_LIKE_UNITS = 8  # a factor by which a trained policy's deviation may differ from its whole run's
_ENOUGH = 10_000  # steps, after which an earlier run's moments are no longer of use


def signals(batch: TensorDictBase, costs: int) -> Tensor:
    """Return each step's reward, and then its costs if any are wanted: [..., 1 + costs]."""
    after = batch.get("next")
    return torch.cat([after["reward"], after["cost"]], dim=-1) if costs else after["reward"]


class ReturnScale:
    """The deviation of running discounted sums of the reward and each cost (Engstrom et al. 2020).

    Dividing by it brings values near 1 whatever the env's units are. A reward or cost that its
    `Ceiling` finds wild counts as the largest ordinary one.
    """

    def __init__(self, discount: float, costs: int = 0) -> None:
        self._discount, self._costs = discount, costs
        self._sums: dict[str, np.ndarray] = {}  # of each env, by stream
        self._moments = np.zeros((3, 1 + costs))  # count, sum and sum of squares
        self._inherited = np.zeros_like(self._moments)  # until this run's steps bear them out
        self._ceilings = [Ceiling() for _ in range(1 + costs)]

    @property
    def deviation(self) -> np.ndarray:
        """The deviations, [1 + costs]. That of a signal that has not varied yet is 1."""
        own = _deviation(self._moments)
        if not own.all():
            own = np.where(own > 0, own, _deviation(self._inherited))
        return np.where(own > 0, own, 1)

    def clip(self, batch: TensorDictBase, rewards: bool = True) -> TensorDictBase:
        """Bring wild costs, and `rewards`, down to at most 16 times the ordinary ones, in place."""
        if not any(ceiling.has_wild for ceiling in self._ceilings):
            return batch
        steps = batch.get("steps_to_next_obs", None)
        steps = 1 if steps is None else int(steps.max())
        most = [
            each.size * max(min(each.allowance, GAP), steps) if each.has_wild else np.inf
            for each in self._ceilings
        ]
        after = batch.get("next")
        for key, bounds in {"reward": most[:1] if rewards else [], "cost": most[1:]}.items():
            if bounds:
                bound = after[key].new_tensor(bounds)
                after[key] = after[key].clamp(-bound, bound)
        return batch

    def observe(self, batch: TensorDictBase, rank: int = 0) -> None:
        """Take in steps, [envs, time], which continue those of the same rank and worker."""
        steps = signals(batch, self._costs).numpy(force=True).astype(np.float64)
        envs, length = batch.shape[:-1].numel(), batch.shape[-1]
        steps = steps.reshape(envs, length, -1, 1 + self._costs)  # the third is of agents
        decay = self._discount * ~batch["next", "done"].numpy(force=True).reshape(envs, -1, 1, 1)
        stream = f"{rank}/{source_of(batch)}"
        sums = self._sums.get(stream, np.zeros(0))
        sums = sums if len(sums) == len(steps) else np.zeros_like(steps[:, 0])
        ended = batch["next", "terminated"].numpy(force=True).reshape(envs, length, -1)
        for signal, ceiling in enumerate(self._ceilings):
            if ceiling.observe(steps[..., signal], ended):  # the first was wild: start again
                for each in (self._moments, sums, *self._sums.values()):
                    each[..., signal] = 0
            steps[..., signal] = ceiling.clip(steps[..., signal])
        steps[:, 0] += sums
        running_sums(steps, decay)
        self._sums[stream] = steps[:, -1] * decay[:, -1]
        if AUTORESET in batch:
            steps = steps[~batch[AUTORESET].numpy(force=True).reshape(envs, length)][None]
        self._moments += [(steps**power).sum((0, 1, 2)) for power in range(3)]
        if self._inherited.any():
            own, earlier = _deviation(self._moments), _deviation(self._inherited)
            alike = (own * _LIKE_UNITS > earlier) & (earlier * _LIKE_UNITS > own)
            self._moments += self._inherited * alike
            self._inherited[:, alike | (own > 0) & (self._moments[0] >= _ENOUGH)] = 0

    def start_from(self, state: dict[str, Any]) -> None:
        """Take the moments of an earlier run's `state_dict`, for the signals that both have.

        They join this run's own only if those turn out to be in like units.
        """
        moments = np.array(state["moments"])
        earlier = np.where(_deviation(moments) > 0, moments, state.get("inherited", 0))
        earlier = earlier[:, : 1 + self._costs]
        self._inherited[:, : earlier.shape[1]] = earlier

    def state_dict(self) -> dict[str, Any]:
        """Return the running sums and their moments, for a checkpoint."""
        return {
            "sums": {stream: each.tolist() for stream, each in self._sums.items()},
            "moments": self._moments.tolist(),
            "inherited": self._inherited.tolist(),
            "ceilings": [ceiling.state_dict() for ceiling in self._ceilings],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore what `state_dict` returned."""
        sums = state["sums"] if isinstance(state["sums"], dict) else {"0/": state["sums"]}
        self._sums = {stream: np.array(each) for stream, each in sums.items()}
        self._moments = np.array(state["moments"])
        self._inherited = np.array(state.get("inherited", np.zeros_like(self._moments)))
        states = state.get("ceilings") or map(Ceiling.state_at, _deviation(self._moments).tolist())
        for ceiling, own in zip(self._ceilings, states, strict=True):
            ceiling.load_state_dict(own)


def _deviation(moments: np.ndarray) -> np.ndarray:
    """It is 0 for a signal that has not varied."""
    mean, mean_square = moments[1:] / np.maximum(moments[0], 1)
    variance = mean_square - mean**2
    deviation: np.ndarray = np.sqrt(np.where(variance > 1e-9 * mean_square, variance, 0))
    return deviation
