"""From a sampler's rows to batches, which a thread can read ahead."""

from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from tensordict import NestedKey, TensorDict, TensorDictBase

from tdrl.buffers.hindsight import Hindsight, Relabelling
from tdrl.buffers.rewards import RewardFunction
from tdrl.buffers.samplers import Draw, EpisodeSampler, Shape
from tdrl.buffers.storage import EpisodeStorage
from tdrl.buffers.storage.device_copy import sent
from tdrl.buffers.storage.journal import REWARD
from tdrl.errors import StorageError
from tdrl.spaces import History


class Batch(NamedTuple):
    """A sample as it was read.

    Attributes:
        transitions: What the sample holds.
        added: The keys of the entries that the sampler added.
        single_steps: The steps that the transitions reach over, if a reward function needs them.
    """

    transitions: TensorDictBase
    added: list[NestedKey]
    single_steps: TensorDictBase | None


@dataclass(frozen=True)
class Reading:
    """How stored steps become the rows of a batch. `EpisodicBuffer` describes each setting."""

    n_step: int = 1
    discount: float = 0.99
    frame_stack: int = 1
    history: History | None = None
    device: torch.device | str | None = None
    prefetch: int | None = None
    hindsight: Hindsight | None = None

    def __post_init__(self) -> None:
        if self.n_step < 1 or self.frame_stack < 1 or not 0 <= self.discount <= 1:
            raise ValueError("n_step and frame_stack must be at least 1, and discount from 0 to 1.")
        if self.prefetch and self.prefetch < 0:
            raise ValueError(f"prefetch must be at least 0, not {self.prefetch}.")
        if self.device is not None:  # "cuda" is the caller's GPU, but GPU 0 in any other thread
            object.__setattr__(self, "device", torch.empty(0, device=self.device).device)


class BatchReader:
    """Draws rows, and reads them as batches.

    With `reading.prefetch`, the rows of that many further batches are drawn at once, and a thread
    reads them. Random numbers are drawn only by the caller, so a seed still fixes every batch.
    """

    def __init__(self, storage: EpisodeStorage, sampler: EpisodeSampler, reading: Reading) -> None:
        self._storage, self.sampler, self.reading = storage, sampler, reading
        self._thread = ThreadPoolExecutor(1, "tdrl prefetch")  # which starts at its first task
        self._ahead: deque[Future[Batch]] = deque()
        self._shape: Shape = ()

    @property
    def waiting(self) -> int:
        """The number of batches that were drawn ahead and not yet taken."""
        return len(self._ahead)

    def take(self, shape: Shape, singles: bool) -> Batch:
        """Return the next batch of this shape, and with `singles` its single steps.

        Batches that were drawn ahead are dropped if they have another shape, or lack those.
        """
        if not self.reading.prefetch:
            return self._read(self._draw(shape), shape, singles)
        ahead = self._ahead
        if shape != self._shape or (singles and ahead and ahead[0].result().single_steps is None):
            self.discard()
            self._shape = shape
        batch = ahead.popleft().result() if ahead else self._read(self._draw(shape), shape, singles)
        while len(ahead) < self.reading.prefetch and not self.sampler.ran_out:
            ahead.append(self._thread.submit(self._read, self._draw(shape), shape, singles))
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
            {**_saved(batch), "added": added, "steps": None if steps is None else _saved(steps)}
            for batch, added, steps in batches
        ]
        return {"shape": list(self._shape), "ahead": ahead}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Make the batches of `state_dict` the next ones."""
        self.discard()
        self._shape = tuple(state["shape"])
        for saved in state["ahead"]:
            added = [key if isinstance(key, str) else tuple(key) for key in saved["added"]]
            steps = self._restored(saved["steps"]) if saved.get("steps") else None
            self._ahead.append(Future())
            self._ahead[-1].set_result(Batch(self._restored(saved), added, steps))

    def _restored(self, saved: dict[str, Any]) -> TensorDictBase:
        return TensorDict(saved["entries"], saved["shape"], self.reading.device).clone()

    def _draw(self, shape: Shape) -> tuple[Draw, Relabelling | None]:
        ring, hindsight = self._storage.ring, self.reading.hindsight
        if not ring.manifest.steps:
            raise StorageError(f"Cannot sample from {ring.folder}: it is empty.")
        try:
            rows, extras = self.sampler.sample(self._storage, shape)
            if hindsight and (rows.shape != shape or ("next", "done") in extras):
                raise StorageError("Hindsight relabels single transitions, and not sequences.")
            return (rows, extras), hindsight.choose(ring, rows) if hindsight else None
        except IndexError as error:
            raise ring.damage("its links") from error

    def _read(self, draw: tuple[Draw, Relabelling | None], shape: Shape, singles: bool) -> Batch:
        (rows, extras), chosen = draw
        in_sequences = rows.shape != shape or ("next", "done") in extras
        batch = self._transitions(rows, chosen, self.reading.n_step, in_sequences)
        steps = self._single_steps(batch, rows, chosen, in_sequences) if singles else None
        for key, array in extras.items():
            value = torch.from_numpy(np.ascontiguousarray(array))
            if key[0] == "next" and value.dtype == torch.bool and key in batch:
                value = value | batch.get(key)  # a slice ends here, or an n-step row's episode does
            batch.set(key, value)
        if (device := self.reading.device) is not None:
            batch = sent(batch, device)
            steps = None if steps is None else sent(steps, device)
        return Batch(batch, ["row", "index", *extras], steps)

    def _transitions(
        self, rows: np.ndarray, chosen: Relabelling | None, n_step: int, with_episode: bool
    ) -> TensorDictBase:
        reading, ring, read = self.reading, self._storage.ring, self._storage.read
        if reading.hindsight and chosen:
            read = partial(reading.hindsight.read, self._storage, chosen=chosen)
        try:
            return read(
                rows,
                n_step=n_step,
                discount=reading.discount,
                frame_stack=reading.frame_stack,
                history=reading.history,
                with_episode=with_episode,
                device=reading.device,
                index=ring.index_of(rows),
            )
        except IndexError as error:
            raise ring.damage("its links") from error

    def _single_steps(
        self, batch: TensorDictBase, rows: np.ndarray, chosen: Relabelling | None, episodes: bool
    ) -> TensorDictBase:
        """Read the steps that each transition reaches over, one transition's after another's."""
        if self.reading.n_step == 1:
            return batch.copy()
        line = [rows.reshape(-1)]
        for _ in range(self.reading.n_step - 1):
            # Past an episode's end the links are negative, and what follows is left out.
            line.append(self._storage.ring.link.array.take(line[-1], mode="clip"))
        reached = _reached(batch, self.reading.n_step).numpy()
        if chosen:
            goal_rows = np.full(rows.size, -1)
            goal_rows[chosen.places] = chosen.goal_rows
            goal_rows = goal_rows.repeat(reached.sum(1))
            chosen = Relabelling(np.flatnonzero(goal_rows >= 0), goal_rows[goal_rows >= 0])
        return self._transitions(np.stack(line, axis=1)[reached], chosen, 1, episodes)


@torch.no_grad()
def replace_rewards(batch: Batch, function: RewardFunction, reading: Reading) -> None:
    """Give each transition the discounted sum of what `function` pays for its single steps."""
    assert batch.single_steps is not None
    old = batch.single_steps.get(REWARD)
    rewards = torch.as_tensor(function(batch.single_steps), device=old.device)
    if rewards.shape not in (old.shape, old.squeeze(-1).shape):
        raise StorageError(
            f"The reward function returned the shape {list(rewards.shape)}. It must return "
            f"{list(old.shape)}, the shape of the rewards of the steps that it was given."
        )
    rewards = rewards.detach().to(torch.promote_types(old.dtype, torch.float32)).reshape(old.shape)
    if reading.n_step > 1:
        reached = _reached(batch.transitions, reading.n_step)
        terms = rewards.new_zeros((*reached.shape, *rewards.shape[1:]))
        terms[reached] = rewards
        discounts = rewards.new_tensor([reading.discount**t for t in range(reading.n_step)])
        rewards = (terms.movedim(1, -1) * discounts).sum(-1)
    batch.transitions.set(REWARD, rewards.reshape(batch.transitions.get(REWARD).shape))


def _saved(steps: TensorDictBase) -> dict[str, Any]:
    return {"entries": steps.clone().to_dict(), "shape": list(steps.shape)}


def _reached(transitions: TensorDictBase, n_step: int) -> torch.Tensor:
    """Tell which of its `n_step` steps each transition has, shape [transitions, n_step]."""
    counts: torch.Tensor = transitions.get("steps_to_next_obs").reshape(-1, 1)
    return torch.arange(n_step, device=counts.device) < counts
