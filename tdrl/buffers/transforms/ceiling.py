"""How large a task's ordinary rewards get."""

from typing import Any

import numpy as np

from tdrl.functional.outliers import largest_ordinary

_KEPT = 256  # sizes: enough to tell 1e30 from 1 until it has come 97 times
_PLAUSIBLE = 2.0**14  # times the ordinary rewards, beyond which a lone one is surely a glitch


class Ceiling:
    """The size of the largest reward, or cost, that is not wild.

    A lone reward is wild if it is 16 times as large as all others, and each time that it recurs
    doubles this factor. It is not wild if all others are 0, or if every termination paid as much:
    that is a goal.

    Attributes:
        size: It is 0 while all rewards have been.
    """

    def __init__(self) -> None:
        self.size = 0.0
        self._largest = np.zeros(_KEPT)
        self._least_ending: float | None = None

    @property
    def has_wild(self) -> bool:
        """Whether any reward so far is above `size`."""
        return bool(self._largest[0] > self.size)

    @property
    def allowance(self) -> float:
        """How many times `size` the wild rewards may count, since they could be a rare goal's.

        It is 1 if they are absurdly large, and more the smaller and the more frequent they are.
        """
        wild = self._largest[self._largest > self.size]
        return max(float(_PLAUSIBLE * 2.0 ** (len(wild) - 1) * (self.size / wild[-1])), 1.0)

    def observe(self, rewards: np.ndarray, terminated: np.ndarray) -> bool:
        """Take in [envs, time, agents], and tell if a reward that had passed is now found wild."""
        sizes, ending = np.abs(rewards), self._least_ending
        if terminated.any():
            least = float(sizes.max(-1)[terminated.any(-1)].min())
            self._least_ending = least if ending is None else min(least, ending)
        sizes = sizes.max((0, 2))  # a fault may strike all envs at once
        sizes = sizes[sizes > self._largest[-1]]
        if not len(sizes) and ending == self._least_ending:
            return False
        self._largest = np.sort(np.concatenate([self._largest, sizes]))[::-1][:_KEPT]
        before = self.size
        self.size = float(largest_ordinary(self._largest, floor=self._least_ending or 0.0))
        return self.size < before

    def clip(self, rewards: np.ndarray) -> np.ndarray:
        """Return rewards that have been observed, with the wild ones brought down to `size`."""
        return rewards.clip(-self.size, self.size) if self.has_wild else rewards

    def state_dict(self) -> dict[str, Any]:
        """Return the largest sizes, for a checkpoint."""
        return {"size": self.size, "largest": self._largest.tolist(), "ending": self._least_ending}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore what `state_dict` returned."""
        self.size, self._least_ending = state["size"], state["ending"]
        self._largest = np.array(state["largest"])

    @staticmethod
    def state_at(size: float) -> dict[str, Any]:
        """Return the state of a task that often pays `size`, for a checkpoint that has none."""
        return {"size": size, "largest": [size] * _KEPT, "ending": None}
