"""From a sampler's rows to batches, which a thread can read ahead."""

from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from tensordict import NestedKey, TensorDict, TensorDictBase

from tdrl.buffers.hindsight import Hindsight, Relabelling
from tdrl.buffers.samplers import Draw, EpisodeSampler, Shape
from tdrl.buffers.storage import EpisodeStorage
from tdrl.errors import StorageError

Batch = tuple[TensorDictBase, list[NestedKey]]
"""The steps, and the keys of the entries that the sampler added to them."""


@dataclass(frozen=True)
class Reading:
    """How stored steps become the rows of a batch. `EpisodicBuffer` describes each setting."""

    n_step: int = 1
    discount: float = 0.99
    frame_stack: int = 1
    device: torch.device | str | None = None
    prefetch: int = 0
    hindsight: Hindsight | None = None

    def __post_init__(self) -> None:
        if self.n_step < 1 or self.frame_stack < 1 or not 0 <= self.discount <= 1:
            raise ValueError("n_step and frame_stack must be at least 1, and discount from 0 to 1.")
        if self.prefetch < 0:
            raise ValueError(f"prefetch must be at least 0, not {self.prefetch}.")


class BatchReader:
    """Draws rows, and reads them as batches.

    With `reading.prefetch`, the rows of that many further batches are drawn at once, and a thread
    reads them. Random numbers are drawn only by the caller, so a seed still fixes every batch.

    Args:
        storage: The steps.
        sampler: What chooses the rows.
        reading: How they are read.
    """

    def __init__(self, storage: EpisodeStorage, sampler: EpisodeSampler, reading: Reading) -> None:
        self.sampler = sampler
        self._storage, self._reading = storage, reading
        self._thread = ThreadPoolExecutor(1, "tdrl prefetch") if reading.prefetch else None
        self._ahead: deque[Future[Batch]] = deque()
        self._shape: Shape = ()

    @property
    def waiting(self) -> int:
        """The number of batches that were drawn ahead and not yet taken."""
        return len(self._ahead)

    def take(self, shape: Shape) -> Batch:
        """Return the next batch of this shape. Those drawn ahead in another shape are dropped."""
        if self._thread is None:
            return self._read(self._draw(shape), shape)
        if shape != self._shape:
            self.discard()
            self._shape = shape
        ahead = self._ahead
        batch = ahead.popleft().result() if ahead else self._read(self._draw(shape), shape)
        while len(ahead) < self._reading.prefetch and not self.sampler.ran_out:
            ahead.append(self._thread.submit(self._read, self._draw(shape), shape))
        return batch

    def finish_reading(self) -> None:
        """Wait until the thread is idle. Call this before the stored steps change."""
        if self._ahead:
            wait(self._ahead)

    def discard(self) -> None:
        """Drop the batches that were drawn ahead."""
        self.finish_reading()
        self._ahead.clear()

    def state_dict(self) -> dict[str, Any]:
        """Return the batches that were drawn ahead, as tensors and JSON values."""
        batches = [future.result() for future in self._ahead if future.exception() is None]
        ahead = [
            {"entries": batch.clone().to_dict(), "shape": list(batch.shape), "added": added}
            for batch, added in batches
        ]
        return {"shape": list(self._shape), "ahead": ahead}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Make the batches of `state_dict` the next ones."""
        self.discard()
        self._shape = tuple(state["shape"])
        for saved in state["ahead"]:
            batch = TensorDict(saved["entries"], saved["shape"], self._reading.device).clone()
            added = [key if isinstance(key, str) else tuple(key) for key in saved["added"]]
            self._ahead.append(Future())
            self._ahead[-1].set_result((batch, added))

    def _draw(self, shape: Shape) -> tuple[Draw, Relabelling | None]:
        ring, hindsight = self._storage.ring, self._reading.hindsight
        if not ring.manifest.steps:
            raise StorageError(f"Cannot sample from {ring.folder}: it is empty.")
        try:
            rows, extras = self.sampler.sample(self._storage, shape)
            if hindsight and (rows.shape != shape or ("next", "done") in extras):
                raise StorageError("Hindsight relabels single transitions, and not sequences.")
            return (rows, extras), hindsight.choose(ring, rows) if hindsight else None
        except IndexError as error:
            raise ring.damage("its links") from error

    def _read(self, draw: tuple[Draw, Relabelling | None], shape: Shape) -> Batch:
        ((rows, extras), chosen), reading, ring = draw, self._reading, self._storage.ring
        index, read = ring.index_of(rows), self._storage.read
        if reading.hindsight and chosen:
            read = partial(reading.hindsight.read, self._storage, chosen=chosen)
        try:
            batch = read(
                rows,
                n_step=reading.n_step,
                discount=reading.discount,
                frame_stack=reading.frame_stack,
                with_episode=rows.shape != shape or ("next", "done") in extras,
                device=reading.device,
                index=index,
            )
        except IndexError as error:
            raise ring.damage("its links") from error
        for key, array in extras.items():
            value = torch.from_numpy(np.ascontiguousarray(array))
            if key[0] == "next" and value.dtype == torch.bool and key in batch:
                value = value | batch.get(key)  # a slice ends here, or an n-step row's episode does
            batch.set(key, value)
        if reading.device is not None:
            batch = batch.to(reading.device)
        return batch, ["row", "index", *extras]
