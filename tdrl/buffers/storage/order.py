"""The two ways to name a stored step: by its place in `buffer[:]`, and by its lasting index.

A step's place changes whenever an earlier episode grows or is evicted. Its index never does: it
is its position in the files (see docs/buffer-format.md) plus the length of the ring. Every index
is therefore larger than every place, and a number can be read in only one way.
"""

from typing import Any

import numpy as np
import torch

from tdrl.buffers.storage.ring import Ring


class StepOrder:
    """The indices of a ring's steps, episode by episode and oldest first.

    Make a new order after the files are rolled back.
    """

    def __init__(self, ring: Ring) -> None:
        self._ring = ring
        self._indices = np.zeros(0, np.int64)
        self._valid_for = 0, 0
        # Episodes below this number had ended at the last call, and had this many steps.
        self._ended_episodes = self._ended_steps = 0

    def indices(self) -> np.ndarray:
        """Return the index at each place, shape [steps]: the same array until the steps change."""
        ring, manifest = self._ring, self._ring.manifest
        if self._valid_for == (manifest.first_episode, manifest.head):
            return self._indices
        oldest = max(self._ended_episodes, manifest.first_episode)
        first = ring.records(oldest)["first"] if oldest < manifest.next_episode else manifest.head
        positions = np.arange(first, manifest.head)
        rows = positions % manifest.ring
        owners = ring.owner.array.take(rows)
        recent = (ring.link.array.take(rows) >= 0) & (owners >= oldest)
        positions, owners = positions[recent], owners[recent]
        evicted = self._ended_steps + len(positions) - manifest.steps
        if not 0 <= evicted <= self._ended_steps:
            raise ring.damage("its links")
        newer = positions[owners.argsort(kind="stable")] + manifest.ring
        self._indices = np.concatenate([self._indices[evicted : self._ended_steps], newer])
        self._ended_episodes = manifest.oldest_open
        self._ended_steps = manifest.steps - int((owners >= self._ended_episodes).sum())
        self._valid_for = manifest.first_episode, manifest.head
        return self._indices

    def locate(self, selection: Any) -> tuple[np.ndarray, np.ndarray]:
        """Find steps in the files.

        Args:
            selection: Indices or places, of any shape; or a slice or a mask of places.

        Returns:
            Their rows, and for each whether the step is still held, in the selection's shape.

        Raises:
            IndexError: If a number is neither a place nor an index that was given out.
        """
        ring, manifest = self._ring, self._ring.manifest
        selection = plain_selection(selection)
        if not are_indices(selection, ring):
            selection = self.indices()[selection]
        positions = np.asarray(selection, np.int64) - manifest.ring
        if positions.size and positions.max() >= manifest.head:
            raise IndexError(f"The buffer has no step with the index {np.max(selection)}.")
        rows = np.asarray(positions % manifest.ring)
        return rows, np.asarray((positions >= manifest.tail) & ring.is_step(rows))


def plain_selection(selection: Any) -> Any:
    """Return a selection of steps as NumPy takes it. TorchRL's are tensors, alone or in a tuple."""
    if isinstance(selection, tuple) and len(selection) == 1:
        selection = selection[0]
    return selection.numpy(force=True) if isinstance(selection, torch.Tensor) else selection


def are_indices(selection: Any, ring: Ring) -> bool:
    """Tell whether a selection of steps consists of lasting indices, and not of places."""
    numbers = np.asarray(plain_selection(selection))
    whole = numbers.dtype.kind in "iu" and numbers.size > 0
    return bool(whole and numbers.min() >= ring.manifest.ring)
