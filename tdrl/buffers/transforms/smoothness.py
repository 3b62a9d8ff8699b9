"""A penalty on changes of the action."""

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.envs import Transform

from tdrl.buffers.storage.journal import REWARD
from tdrl.errors import TdrlError
from tdrl.functional.outliers import largest_ordinary
from tdrl.spaces import Spaces

_LARGEST = 32  # of a batch's rewards, among which wild ones are looked for


class Smoothness(Transform):
    """Takes `weight` x change^2 x the mean size of the batch's rewards off each reward.

    A change is a share of the action's range, or 1 for another choice, and the squares are averaged
    over the action's parts. So the weight depends on neither the action's unit nor the reward's.
    With squares, exploration noise adds a constant, and does not hide what the policy itself does.
    An episode's first action is free. A correction's change is a share of the env's own range.

    It transforms batches of single steps, as a replay buffer's transform or a collector's
    `postproc`. For n-step rows, give its `rewards` to an `EpisodicBuffer` as `reward`.

    Args:
        spaces: Those of `make_env(..., last_action=True)`. The penalty depends on the last action,
            so the policy and its critics have to see that.
    """

    def __init__(self, spaces: Spaces, weight: float) -> None:
        super().__init__()
        if spaces.history is None:
            raise TdrlError("Smoothness needs the spaces of make_env(..., last_action=True).")
        self.weight, self._history = weight, spaces.history
        self._actions = spaces.corrected or spaces.network_action

    def rewards(self, steps: TensorDictBase) -> Tensor:
        """Return the rewards of single steps, less the penalty."""
        reward, history = steps.get(REWARD), self._history
        before, was_taken = history.last_action(steps.get("observation"))
        action = self._actions.encode(steps.get("action").reshape(*was_taken.shape, -1))
        penalty = self._actions.distance(before, action, power=2) * was_taken
        return reward - (self.weight * _mean_size(reward)) * penalty.reshape(reward.shape)

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        """Replace the rewards of single steps, of any batch shape, by `rewards`."""
        if (steps := tensordict.get("steps_to_next_obs", None)) is not None and steps.max() > 1:
            raise TdrlError(
                "Smoothness takes single steps, and these are n-step rows. Open the buffer with "
                "reward=smoothness.rewards in place of the transform."
            )
        return tensordict.set(REWARD, self.rewards(tensordict))


def _mean_size(rewards: Tensor) -> float:
    """One wild reward must not make all penalties wild."""
    sizes = np.sort(torch.abs(rewards).numpy(force=True), axis=None)[::-1]
    return float(np.minimum(sizes, largest_ordinary(sizes[:_LARGEST], support=3)).mean())
