"""Choosing rows: uniformly, by their age, or as slices of episodes."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from torchrl.data.replay_buffers import Sampler

from tdrl.buffers.storage import EpisodeStorage
from tdrl.buffers.storage.ring import Ring
from tdrl.errors import StorageError, TdrlError
from tdrl.randomness import new_generator

Shape = tuple[int, ...]
Draw = tuple[np.ndarray, dict[Any, np.ndarray]]


class EpisodeSampler(Sampler):
    """The base of samplers that choose rows of an `EpisodicBuffer`'s files. Override `sample`.

    Args:
        seed: Starts `generator`, the sampler's own random stream. If None, it is drawn from
            NumPy's global generator.
    """

    def __init__(self, seed: int | None = None) -> None:
        self.generator = new_generator(seed)

    def sample(self, storage: EpisodeStorage, batch_size: Shape) -> Draw:
        """Choose steps.

        Args:
            storage: The buffer's storage. Its `step_rows()` are the rows to choose from.
            batch_size: The shape of the batch, such as (batch,) or (updates, batch).

        Returns:
            The rows, in that shape or with time as a further dimension; and a dict of further
            entries for the batch, as arrays whose shapes start with that of the rows.
        """
        raise NotImplementedError

    def state_dict(self) -> dict[str, Any]:
        """Return the state of the sampler's generator."""
        return {"generator": self.generator.bit_generator.state}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restore what `state_dict` returned."""
        self.generator.bit_generator.state = state_dict["generator"]

    def dumps(self, path: Any) -> None:
        """Refuse, as `loads` does, since the sampler is saved through `state_dict`."""
        raise StorageError("Save this sampler through state_dict().")

    loads = dumps

    def _empty(self) -> None:
        pass

    def _any_steps(self, ring: Ring, count: int) -> np.ndarray:
        manifest = ring.manifest
        first = manifest.tail % manifest.ring
        stop = first + manifest.head - manifest.tail

        def propose(missing: int) -> np.ndarray:
            # Some rows hold no step; the surplus nearly always saves a second round.
            surplus = missing * (stop - first) // manifest.steps + missing // 64 + 8
            rows = self.generator.integers(first, stop, surplus)
            if stop > manifest.ring:
                rows -= (rows >= manifest.ring) * manifest.ring  # quicker than a modulo
            return ring.steps_among(rows)

        return draw_until(count, propose, ring)


class UniformSampler(EpisodeSampler):
    """Draws every stored step with the same chance."""

    def sample(self, storage: EpisodeStorage, batch_size: Shape) -> Draw:
        """Return rows in the shape `batch_size`, and no further entries."""
        return self._any_steps(storage.ring, math.prod(batch_size)).reshape(batch_size), {}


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
            surplus = missing * span // manifest.steps + missing // 32 + 8  # as in `_any_steps`
            places = self.generator.random(surplus) ** (1 / (1 + self.recency))
            offsets = np.minimum((places * span).astype(np.int64), span - 1)
            return ring.steps_among((manifest.tail + offsets) % manifest.ring)

        return draw_until(math.prod(batch_size), propose, ring).reshape(batch_size), {}


class SliceSampler(EpisodeSampler):
    """Draws runs of consecutive steps from single episodes, each run with the same chance.

    The `length` steps of a slice become the batch's last dimension.
    """

    def __init__(self, length: int, seed: int | None = None) -> None:
        super().__init__(seed)
        if length < 1:
            raise ValueError(f"A slice's length must be at least 1, not {length}.")
        self.length = length

    def sample(self, storage: EpisodeStorage, batch_size: Shape) -> Draw:
        """Return rows in the shape [*batch_size, length], and no further entries."""
        ring, link = storage.ring, storage.ring.link.array
        rounds = 0

        def propose(missing: int) -> np.ndarray:
            nonlocal rounds
            rounds += 1
            if rounds == 4:
                self._require_long_episode(ring)
            count = min((missing + missing // 8 + 8) * 2 ** (rounds - 1), max(missing, 1 << 16))
            rows = np.empty((self.length + 1, count), np.int64)
            rows[0] = self._any_steps(ring, count)
            for offset in range(self.length):
                # Past an episode's end the links are negative, and what follows is discarded.
                rows[offset + 1] = link.take(rows[offset], mode="clip")
            slices: np.ndarray = rows[:-1, rows.min(0) >= 0].T
            return slices

        slices = draw_until(math.prod(batch_size), propose, ring)
        return slices.reshape(*batch_size, self.length), {}

    def _require_long_episode(self, ring: Ring) -> None:
        longest = ring.all_records()["length"].max()
        if longest < self.length:
            raise StorageError(
                f"No episode has {self.length} steps for a slice; the longest has {longest}."
            )


class SequenceSampler(EpisodeSampler):
    """Draws sequences around random steps, for networks with memory. Episodes may be of any length.

    Where its episode falls short, a sequence repeats that episode's first or last step. `is_init`
    marks where the state is to be zero, and `mask` the real steps after the burn-in.

    Args:
        length: The steps that are learned from.
        burn_in: The steps before those, which only warm the memory up.
    """

    def __init__(self, length: int, burn_in: int = 0, seed: int | None = None) -> None:
        super().__init__(seed)
        if length < 1 or burn_in < 0:
            raise ValueError(f"Cannot sample sequences of {burn_in} + {length} steps.")
        self.length, self.burn_in = length, burn_in

    def sample(self, storage: EpisodeStorage, batch_size: Shape) -> Draw:
        """Return rows in the shape [*batch_size, burn_in + length], with `is_init` and `mask`."""
        count, size = math.prod(batch_size), self.burn_in + self.length
        link, line = storage.ring.link.array, [self._any_steps(storage.ring, count)]
        for _ in range(size):
            line.insert(0, storage.step_back(line[0]))
        for _ in range(self.length):
            following = link.take(line[-1])
            line.append(np.where(link.take(following) >= 0, following, line[-1]))
        # With one step more on either side, to tell repeats from real steps.
        starts = self.generator.integers(self.length, size=(count, 1))
        places = starts + np.arange(size + 2)
        rows = np.take_along_axis(np.stack(line, axis=1), places, axis=1)
        own, side = rows[:, 1:-1], places[:, 1:-1] - size
        as_before, as_after = own == rows[:, :-2], own == rows[:, 2:]
        mask = ~((side < 0) & as_after) & ~((side > 0) & as_before)
        mask[:, : self.burn_in] = False
        shape = (*batch_size, size)
        is_init = ((side <= 0) & as_before).reshape(*shape, 1)
        return own.reshape(shape), {"is_init": is_init, "mask": mask.reshape(shape)}


def draw_until(count: int, propose: Callable[[int], np.ndarray], ring: Ring) -> np.ndarray:
    """Return `count` draws by rejection; `propose(missing)` returns those that it accepted."""
    accepted = propose(count)
    for _ in range(10_000):
        if len(accepted) >= count:
            return accepted[:count]
        ring.check_not_overwritten()
        accepted = np.concatenate([accepted, propose(count - len(accepted))])
    raise ring.damage("its links")
