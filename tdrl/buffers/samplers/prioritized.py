"""Prioritised replay in NumPy, so that it does not depend on TorchRL's C++ extension."""

from typing import Any

import numpy as np
import torch

from tdrl.buffers.samplers.base import Draw, EpisodeSampler, Shape, draw_until
from tdrl.buffers.storage import EpisodeStorage


class SumTree:
    """Holds `size` leaves and their partial sums, recomputed so that no error builds up."""

    def __init__(self, size: int) -> None:
        self._depth = max(size - 1, 1).bit_length()
        self._nodes = np.zeros(2 << self._depth)
        self.leaves = self._nodes[1 << self._depth :]
        self.used = 0  # leaves from here on were never set

    @property
    def total(self) -> float:
        """The sum of all leaves."""
        return float(self._nodes[1])

    def set(self, leaves: np.ndarray, values: Any) -> None:
        """Set these leaves, shape [count], to `values`: one for each, or one for all."""
        self.leaves[leaves] = values
        self.used = max(self.used, int(leaves.max(initial=-1)) + 1)
        nodes = leaves + (1 << self._depth)
        for level in reversed(range(self._depth)):
            if len(leaves) >= 1 << level:  # cheaper to sum the whole level
                below = self._nodes[2 << level : 4 << level]
                self._nodes[1 << level : 2 << level] = below[::2] + below[1::2]
            else:
                left, nodes = nodes & ~1, nodes >> 1
                self._nodes[nodes] = self._nodes.take(left) + self._nodes.take(left + 1)

    def find(self, masses: np.ndarray) -> np.ndarray:
        """Return the leaves at which the running sum passes each of `masses`, shape [count]."""
        nodes = np.ones(len(masses), np.int64)
        for _ in range(self._depth):
            nodes <<= 1
            left = self._nodes.take(nodes)
            right = masses >= left
            masses = masses - left * right
            nodes += right
        return nodes - (1 << self._depth)


class PrioritizedSampler(EpisodeSampler):
    """Draws steps in proportion to (priority + eps) ** alpha (Schaul et al. 2016, "Prioritized
    Experience Replay"). New steps get the highest priority so far.

    Args:
        alpha: How much priorities count; 0 is uniform.
        beta: The exponent of the importance weights. They are in a batch as `priority_weight`,
            scaled so that the largest along its last dimension is 1.
        eps: What keeps a step of priority 0 within reach.
    """

    def __init__(
        self, alpha: float = 0.6, beta: float = 0.4, eps: float = 1e-6, seed: int | None = None
    ) -> None:
        super().__init__(seed)
        if alpha < 0 or beta < 0 or eps <= 0:
            raise ValueError(f"Need alpha >= 0, beta >= 0 and eps > 0; got {(alpha, beta, eps)}.")
        self.alpha, self.beta, self.eps = alpha, beta, eps
        self._highest = 0.0  # none was set yet
        self._tree: SumTree | None = None

    def sample(self, storage: EpisodeStorage, batch_size: Shape) -> Draw:
        """Return rows in the shape `batch_size`, and their `priority_weight` in that shape."""
        ring, tree = storage.ring, self._tree_of(storage)

        def propose(missing: int) -> np.ndarray:
            rows = tree.find(self.generator.random(missing) * tree.total)
            rows = rows[tree.leaves.take(rows) > 0]  # rounding can land just past the last leaf
            held = ring.in_window(rows) & ring.is_step(rows)
            if not held.all():
                tree.set(rows[~held], 0.0)  # evicted since their priority was set
            steps: np.ndarray = rows[held]
            return steps

        rows = draw_until(int(np.prod(batch_size)), propose, ring).reshape(batch_size)
        masses = tree.leaves.take(rows)
        weights = (masses / masses.min(-1, keepdims=True)) ** -self.beta
        return rows, {"priority_weight": weights.astype(np.float32)}

    def mark_update(self, index: Any, *, storage: EpisodeStorage) -> None:
        """Give the new steps in the rows `index` the default priority."""
        if self._tree is not None:
            self._tree.set(np.asarray(index).reshape(-1), self._mass(self.default_priority))

    def update_priority(self, index: Any, priority: Any, *, storage: EpisodeStorage) -> None:
        """Set the priorities of the steps with these rows or indices: one each, or one for all."""
        rows = torch.as_tensor(index).cpu().numpy().reshape(-1)
        values = torch.as_tensor(priority).detach().cpu().double().numpy().reshape(-1)
        if not (np.isfinite(values) & (values >= 0)).all():
            raise ValueError("Priorities must be finite and not negative.")
        places = rows % storage.ring.manifest.ring
        if not ((rows >= 0) & (places < len(storage.ring.link.array))).all():
            raise IndexError(
                "Priorities are set by the `index` of a sample, or what extend returned."
            )
        self._tree_of(storage).set(places, self._mass(values))
        self._highest = max(self._highest, float(values.max(initial=0)))

    @property
    def default_priority(self) -> float:
        """The priority of a new step, which is the highest so far, or 1 at first."""
        return self._highest or 1.0

    def state_dict(self) -> dict[str, Any]:
        """Return the generator's state and the priorities."""
        state = {**super().state_dict(), "highest": self._highest}
        if self._tree is not None:
            masses = self._tree.leaves[: self._tree.used].astype(np.float32)
            state |= {"masses": torch.from_numpy(masses), "size": len(self._tree.leaves)}
        return state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restore what `state_dict` returned."""
        super().load_state_dict(state_dict)
        self._highest, self._tree = state_dict["highest"], None
        if "masses" in state_dict:
            self._tree = SumTree(state_dict["size"])
            self._tree.set(np.arange(len(state_dict["masses"])), state_dict["masses"].numpy())

    def _empty(self) -> None:
        self._tree = None

    def _mass(self, priority: Any) -> Any:
        # Rounded to what a checkpoint stores.
        return np.float32((priority + self.eps) ** self.alpha).clip(1e-30, 1e30)

    def _tree_of(self, storage: EpisodeStorage) -> SumTree:
        if self._tree is None:
            self._tree = SumTree(storage.ring.manifest.ring)
            self.mark_update(storage.step_rows(), storage=storage)
        return self._tree
