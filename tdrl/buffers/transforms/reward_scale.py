"""Replayed rewards in a unit that is the same for every task."""

import math
from typing import Any

import numpy as np
from tensordict import TensorDictBase
from torchrl.envs import Transform

from tdrl.buffers.storage.journal import REWARD
from tdrl.buffers.storage.schema import source_of
from tdrl.buffers.transforms.ceiling import Ceiling
from tdrl.errors import TdrlError
from tdrl.functional.returns import running_sums

_SMALLEST_UNIT = 1e-30  # float32 can still divide by it
_KEPT_AT_TERMINATION = 0.8
_LIKE_UNITS = 8  # a factor by which a trained policy's rewards may be smaller than a new one's


class RewardScale(Transform):
    """A replay buffer's transform that divides sampled rewards by the task's own `unit`.

    The unit is the largest size that a moving average of the reward has had. So the best stretch
    so far pays about 1 a step, and a lone reward at a goal becomes `horizon`: values have a like
    range in dense and in sparse tasks, whatever the reward is measured in. Nothing is subtracted,
    since that would change whether an ending pays. Stored rewards stay as they are.

    A reward that its `Ceiling` finds wild leaves the unit alone, and is clipped to `horizon`
    or less.

    Args:
        horizon: The average moves by 1 / horizon a step. A termination takes a fifth off it: short
            episodes that each end in a reward are in part a dense task, and in part a sparse one.

    Attributes:
        observes_all: Set it if every sampled reward has been observed. Samples on a GPU are then
            scaled without waiting for it to tell their size.
    """

    def __init__(self, horizon: float = 50.0) -> None:
        super().__init__()
        if not horizon >= 1:
            raise TdrlError(f"A RewardScale's horizon must be at least 1 step, not {horizon}.")
        self.horizon, self.observes_all = horizon, False
        self._largest = 0.0
        self._inherited = 0.0  # an earlier run's unit, until this run's rewards bear it out
        self._ceiling = Ceiling()
        self._averages: dict[str, np.ndarray] = {}  # of each env, by source

    @property
    def unit(self) -> float:
        """What rewards are divided by: at least 1e-30, or 1 while they have all been 0."""
        size = self._largest
        if not size or size * _LIKE_UNITS > self._inherited:
            size = max(size, self._inherited)
        return max(size, _SMALLEST_UNIT) if size else 1.0

    def observe(self, batch: TensorDictBase, stream: str = "") -> None:
        """Take in consecutive steps, [time] or [envs, time]. A buffer does so in `extend`.

        Args:
            stream: Tells apart batches that do not continue one another, other than by worker.
        """
        *envs, length = batch.batch_size or (1,)
        shape = (math.prod(envs), length, -1)  # the last is of agents
        steps = batch.get(REWARD).numpy(force=True).astype(np.float64).reshape(shape)
        ended = batch.get(("next", "terminated"), None)
        ended = np.zeros_like(steps, bool) if ended is None else ended.numpy(force=True)
        ended = ended.reshape(shape)
        if self._ceiling.observe(steps, ended):  # the first reward was wild: start again
            self._largest, self._averages = 0.0, {}
        self._grow(self._ceiling.size / self.horizon)
        steps = self._ceiling.clip(steps) / self.horizon
        decay = (1 - 1 / self.horizon) * np.where(ended, _KEPT_AT_TERMINATION, 1)
        stream += source_of(batch)
        carried = self._averages.get(stream)
        if carried is not None and carried.shape == steps[:, 0].shape:
            steps[:, 0] += carried
        running_sums(steps, decay)
        self._averages[stream] = steps[:, -1] * decay[:, -1]
        self._grow(np.abs(steps).max())

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        """Scale the rewards of a sampled batch of any shape."""
        reward, steps = tensordict.get(REWARD), tensordict.get("steps_to_next_obs", None)
        if self._largest and self._inherited:
            self._largest, self._inherited = self.unit, 0.0
        if self.observes_all and not (reward.is_cpu or self._ceiling.has_wild):
            return tensordict.set(REWARD, reward / self.unit)
        steps = 1 if steps is None else int(steps.numpy(force=True).max())
        sizes = np.abs(reward.numpy(force=True))
        largest = float(sizes.max())
        fits = largest <= 1.001 * self._largest * self.horizon * steps
        if fits and not self._ceiling.has_wild:
            return tensordict.set(REWARD, reward / self.unit)
        if self._ceiling.has_wild:
            ordinary = self._ceiling.size / self.unit
            most = max(min(ordinary * self._ceiling.allowance, self.horizon), ordinary * steps)
        else:  # rewards that were never observed, such as relabelled ones, count if they are common
            common = np.quantile(sizes, 0.95, method="higher")
            self._grow((common if self._largest else largest) / self.horizon / steps)
            most = self.horizon * steps
        return tensordict.set(REWARD, (reward / self.unit).clamp(-most, most))

    def start_from(self, state: dict[str, Any]) -> None:
        """Take the unit of an earlier run's `state_dict`, in which its critics learned.

        It is given up if this run's rewards are far smaller when learning begins.
        """
        earlier = RewardScale(self.horizon)
        earlier.load_state_dict(state)
        self._inherited = earlier.unit if earlier._largest else earlier._inherited

    def get_extra_state(self) -> dict[str, Any]:
        """Return the statistics, for `state_dict`."""
        return {
            "largest": self._largest,
            "averages": {stream: average.tolist() for stream, average in self._averages.items()},
            "inherited": self._inherited,
            "ceiling": self._ceiling.state_dict(),
        }

    def set_extra_state(self, state: dict[str, Any]) -> None:
        """Go on from saved statistics."""
        self._largest, self._inherited = state["largest"], state.get("inherited", 0.0)
        self._averages = {stream: np.array(each) for stream, each in state["averages"].items()}
        self._ceiling.load_state_dict(state.get("ceiling") or Ceiling.state_at(self._largest))

    def _inv_call(self, tensordict: TensorDictBase) -> TensorDictBase:
        self.observe(tensordict)
        return tensordict

    def _grow(self, size: Any) -> None:
        if size > self._largest:  # setting a module's attribute is slow
            self._largest = float(size)
