"""Replayed rewards in a unit that is the same for every task."""

from typing import Any

import numpy as np
from tensordict import TensorDictBase
from torchrl.envs import Transform

from tdrl.buffers.schema import source_of
from tdrl.errors import TdrlError

_REWARD = ("next", "reward")
_SMALLEST_UNIT = 1e-30  # float32 can still divide by it
_LARGEST_UNIT = 1e9  # a reward far beyond it is a fault, and should show as a divergence
_KEPT_AT_TERMINATION = 0.8


class RewardScale(Transform):
    """A replay buffer's transform that divides sampled rewards by the task's own `unit`.

    The unit is the largest size that a moving average of the reward has had. So the best stretch
    so far pays about 1 a step, and a lone reward at a goal becomes `horizon`: values have a like
    range in dense and in sparse tasks, whatever the reward is measured in. Nothing is subtracted,
    since that would change whether an ending pays. Stored rewards stay as they are.

    Args:
        horizon: The average moves by 1 / horizon a step. A termination takes a fifth off it: short
            episodes that each end in a reward are in part a dense task, and in part a sparse one.
    """

    def __init__(self, horizon: float = 50.0) -> None:
        super().__init__()
        if not horizon >= 1:
            raise TdrlError(f"A RewardScale's horizon must be at least 1 step, not {horizon}.")
        self.horizon = horizon
        self._largest = 0.0
        self._averages: dict[str, np.ndarray] = {}  # of each env, by source

    @property
    def unit(self) -> float:
        """What rewards are divided by: from 1e-30 to 1e9, or 1 while they have all been 0."""
        return min(max(self._largest, _SMALLEST_UNIT), _LARGEST_UNIT) if self._largest else 1.0

    def observe(self, batch: TensorDictBase, stream: str = "") -> None:
        """Take in consecutive steps, [time] or [envs, time]. A buffer does so in `extend`.

        Args:
            stream: Tells apart batches that do not continue one another, other than by worker.
        """
        length = batch.shape[-1] if batch.ndim else 1
        shape = (batch.numel() // length, length, -1)  # the last is of agents
        steps = batch.get(_REWARD).numpy(force=True).astype(np.float64).reshape(shape)
        steps /= self.horizon
        self._grow(np.abs(steps).max())
        ended = batch.get(("next", "terminated"), None)
        ended = np.zeros_like(steps, bool) if ended is None else ended.numpy(force=True)
        decay = (1 - 1 / self.horizon) * np.where(ended.reshape(shape), _KEPT_AT_TERMINATION, 1)
        stream += source_of(batch)
        carried = self._averages.get(stream)
        if carried is not None and carried.shape == steps[:, 0].shape:
            steps[:, 0] += carried
        kept, reach = decay[:, :-1], 1
        while reach < length:  # a scan that doubles its reach, since a log has millions of steps
            steps[:, reach:] += kept * steps[:, :-reach]
            kept, reach = kept[:, reach:] * kept[:, :-reach], 2 * reach
        self._averages[stream] = steps[:, -1] * decay[:, -1]
        self._grow(np.abs(steps).max())

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        """Scale the rewards of a sampled batch of any shape."""
        reward, steps = tensordict.get(_REWARD), tensordict.get("steps_to_next_obs", None)
        # Rewards that were never observed, such as relabelled ones, must not swamp the critics.
        self._grow(float(reward.abs().max()) / self.horizon / (1 if steps is None else steps.max()))
        return tensordict.set(_REWARD, reward / self.unit)

    def start_from(self, state: dict[str, Any]) -> None:
        """Take the unit of an earlier run's `state_dict`, in which its critics learned."""
        self._grow(state["_extra_state"]["largest"])

    def get_extra_state(self) -> dict[str, Any]:
        """Return the statistics, for `state_dict`."""
        averages = {stream: average.tolist() for stream, average in self._averages.items()}
        return {"largest": self._largest, "averages": averages}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        """Go on from saved statistics."""
        self._largest = state["largest"]
        self._averages = {stream: np.array(each) for stream, each in state["averages"].items()}

    def _inv_call(self, tensordict: TensorDictBase) -> TensorDictBase:
        self.observe(tensordict)
        return tensordict

    def _grow(self, size: Any) -> None:
        self._largest = max(self._largest, float(size))
