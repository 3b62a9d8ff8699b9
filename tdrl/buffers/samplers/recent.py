"""Sampling that favours recent steps."""

import math

import numpy as np

from tdrl.buffers.samplers.base import Draw, EpisodeSampler, Shape, draw_until
from tdrl.buffers.storage import EpisodeStorage
from tdrl.errors import TdrlError


class RecentSampler(EpisodeSampler):
    """Draws a step with a chance that grows with its place in the order of writing.

    Uniform sampling replays a run's first steps far more often than its last, since they have been
    there for longer. Here a step at the place x, from 0 for the oldest to 1 for the newest, has a
    chance in proportion to x ** `recency`. So 0 is uniform, and with 1 the newer half of the buffer
    gets three draws in four.
    """

    def __init__(self, recency: float = 1.0, seed: int | None = None) -> None:
        super().__init__(seed)
        if not 0 <= recency < math.inf:
            raise TdrlError(f"recency must be at least 0 and finite, not {recency}.")
        self.recency = recency

    def sample(self, storage: EpisodeStorage, batch_size: Shape) -> Draw:
        """Return rows of steps in the shape `batch_size`, and no further entries."""
        ring, manifest = storage.ring, storage.ring.manifest
        span = manifest.head - manifest.tail

        def propose(missing: int) -> np.ndarray:
            # Some rows hold no step; the surplus nearly always saves a second round.
            surplus = missing * span // manifest.steps + missing // 32 + 8
            places = self.generator.random(surplus) ** (1 / (1 + self.recency))
            offsets = np.minimum((places * span).astype(np.int64), span - 1)
            rows = (manifest.tail + offsets) % manifest.ring
            steps: np.ndarray = rows[ring.is_step(rows)]
            return steps

        return draw_until(math.prod(batch_size), propose, ring).reshape(batch_size), {}
