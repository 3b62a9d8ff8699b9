"""The reading half of `EpisodicBuffer`: TorchRL's replay-buffer interface over episodes."""

import threading
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NoReturn, TypeAlias

import torch
from tensordict import TensorDictBase
from torchrl.data import replay_buffers as stock

from tdrl.buffers.batches import BatchReader, Reading, replace_rewards
from tdrl.buffers.rewards import RewardFunction
from tdrl.buffers.samplers import EpisodeSampler, PrioritizedSampler, Shape, UniformSampler
from tdrl.buffers.samplers.stock import StockSampler
from tdrl.buffers.storage import EpisodeStorage
from tdrl.buffers.storage.manifest import Manifest
from tdrl.buffers.storage.order import plain_selection
from tdrl.buffers.storage.ring import OverwrittenError
from tdrl.buffers.storage.writer import EpisodeWriter
from tdrl.errors import StorageError
from tdrl.internals import samplers as internals
from tdrl.spaces import History

SamplerOrFactory: TypeAlias = stock.Sampler | Callable[[], stock.Sampler]
_NO_MARK = stock.Sampler.mark_update
_REDUCTIONS: dict[str, Any] = {
    "max": torch.amax,
    "min": torch.amin,
    "mean": torch.mean,
    "sum": torch.sum,
}


class SampledBuffer(stock.TensorDictReplayBuffer):
    """Samples, indexes and prioritises the steps of an `EpisodeStorage`.

    This is the base of `EpisodicBuffer`, which describes the arguments, and adds the writing.
    """

    def __init__(
        self,
        storage: EpisodeStorage,
        writer: EpisodeWriter,
        *,
        sampler: SamplerOrFactory | None = None,
        generator: torch.Generator | None = None,
        batch_size: int | None = None,
        reward: RewardFunction | None = None,
        transform: Any = None,
        priority_key: str = "td_error",
        **reading: Any,
    ) -> None:
        if sampler is None:
            sampler = UniformSampler() if generator is None else stock.RandomSampler()
        self._steps, self._generator, self._lock = storage, generator, threading.RLock()
        super().__init__(
            storage=storage,
            writer=writer,
            batch_size=batch_size,
            transform=transform,
            priority_key=priority_key,
        )
        self.reward, self._transforms = reward, self.transform
        self._transform_list = self.transform.transforms  # whose length is far quicker to get
        self._reader = BatchReader(storage, UniformSampler(seed=0), Reading(**reading))
        self._sample_calls = self._samples_returned = 0
        self.set_sampler(sampler)

    @property
    def n_step(self) -> int:
        """Over how many steps, at most, a sampled transition reaches."""
        return self._reader.reading.n_step

    @property
    def history(self) -> History | None:
        """The earlier observations and actions that a sample's `observation` holds, if any."""
        return self._reader.reading.history

    @property
    def changes_rewards(self) -> bool:
        """Whether samples may have other rewards than the stored ones and their sums."""
        return bool(
            self.reward is not None or self._reader.reading.hindsight or self._transform_list
        )

    @property
    def discount(self) -> float:
        """The factor by which the rewards of those steps are summed."""
        return self._reader.reading.discount

    @discount.setter
    def discount(self, discount: float) -> None:
        with self._lock:
            self._reader.discard()
            self._reader.reading = replace(self._reader.reading, discount=discount)

    def set_sampler(self, sampler: SamplerOrFactory) -> stock.Sampler:
        """Sample with another sampler, tdrl's or TorchRL's, and return the previous one."""
        if callable(sampler) and not isinstance(sampler, stock.Sampler):
            sampler = sampler()
        if not isinstance(sampler, stock.Sampler):
            raise TypeError(f"Give a sampler of tdrl.buffers or of torchrl.data, not {sampler!r}.")
        with self._lock:
            self._reader.discard()
            if isinstance(previous := self._reader.sampler, StockSampler):
                previous.detach()
            if not isinstance(sampler, EpisodeSampler):
                self._reader.sampler = StockSampler(sampler, self._steps, self._generator)
            elif self._generator is None:
                self._reader.sampler = sampler
            else:
                raise ValueError("tdrl's samplers take a seed of their own, and no generator.")
            self._needs_priorities = isinstance(
                sampler, PrioritizedSampler | stock.PrioritizedSampler
            )
            self._sampler_follows = type(self._reader.sampler).mark_update is not _NO_MARK
            return super().set_sampler(sampler)

    def sample(
        self,
        batch_size: int | tuple[int, ...] | None = None,
        return_info: bool = False,
        *,
        wait: bool = False,
        timeout: float | None = None,
        cancel_event: threading.Event | None = None,
    ) -> Any:
        """Draw a batch of transitions, and apply the transforms to it.

        Args:
            batch_size: A size, or a shape such as (updates, batch). The buffer's own if None.
                A sampler of slices may add a last dimension, which is time.
            return_info: Whether to return the sampler's entries too, as a dict after the batch.
            wait: Whether to wait until another thread has added enough steps.
            timeout: Seconds after which that waiting raises `TimeoutError`.
            cancel_event: An event that ends that waiting in the same way.

        Returns:
            The batch. Its `index` names each step, for `buffer[index]` and for priorities;
            `row` is the same tensor.
        """
        shape = batch_shape(batch_size, self.batch_size)
        if wait and not self.wait_until_sampleable(shape[-1], timeout, cancel_event):
            raise TimeoutError(f"The buffer cannot give a batch of {shape[-1]} yet.")
        with self._lock:
            try:
                taken = self._reader.take(shape, singles=self.reward is not None)
            except OverwrittenError:
                self.refresh()
                taken = self._reader.take(shape, singles=self.reward is not None)
            if self.reward is not None:
                replace_rewards(taken, self.reward, self._reader.reading)
            batch, added, _ = taken
            if type(sampler := self._reader.sampler) is StockSampler:
                batch = internals.name_dimensions(sampler.sampler, batch)
            self._sample_calls += 1
            self._samples_returned += batch.batch_size.numel()
        info = {key: batch.get(key).cpu() for key in added} if return_info else None
        if self._transform_list:
            batch = self._transforms(batch)
        return (batch, info) if return_info else batch

    def __iter__(self) -> Iterator[TensorDictBase]:
        """Yield batches: for one pass if the sampler is without replacement, or else for ever."""
        while True:
            yield self.sample()
            if self._reader.sampler.ran_out and not self._reader.waiting:
                return

    def __getitem__(self, index: Any) -> Any:
        """Read single steps, transformed.

        Args:
            index: What `add` or `extend` returned, or a sample's `index`, or any part of those.
                Otherwise numbers below `len(buffer)`, a slice or a mask, which count the steps
                episode by episode; or a key, for that entry of all steps.
        """
        with self._lock:
            return super().__getitem__(index)

    def can_sample(self, batch_size: int | None = None) -> bool:
        """Tell whether a batch of this size, or of the buffer's own, can be drawn now."""
        size = batch_shape(batch_size or None, self.batch_size)[-1]
        with self._lock:
            return bool(len(self) and self._reader.sampler.can_sample(self._steps, size))

    def wait_until_sampleable(
        self,
        min_items: int | None = None,
        timeout: float | None = None,
        cancel_event: threading.Event | None = None,
    ) -> bool:
        """Wait until `can_sample(min_items)`. Return False on `timeout` or `cancel_event`."""
        cancelled, waited = cancel_event or threading.Event(), 0.0
        while not self.can_sample(min_items):
            if (timeout is not None and waited >= timeout) or cancelled.wait(0.01):
                return False
            waited += 0.01
        return True

    def update_priority(self, index: Any, priority: Any) -> None:
        """Set the priorities of steps. Those that were evicted meanwhile are skipped.

        Args:
            index: The steps' indices, or their places in `buffer[:]`.
            priority: One number for each step, or one for all.
        """
        index = torch.as_tensor(plain_selection(index))
        if (index < 0).any():
            raise IndexError("Priorities are set by the `index` of a sample, or what extend gave.")
        with self._lock:
            rows, held = (array.reshape(-1) for array in self._steps.order.locate(index))
            values = torch.as_tensor(priority).detach().cpu().reshape(-1)
            if len(values) not in (1, len(rows)):
                raise ValueError(f"There are {len(values)} priorities for {len(rows)} steps.")
            if not held.all():
                rows, values = rows[held], values.expand(len(held))[torch.from_numpy(held)]
            if len(rows):
                self._reader.sampler.update_priority(rows, values, storage=self._steps)

    def update_tensordict_priority(self, data: TensorDictBase) -> None:
        """Take a sampled batch's `td_error` as its priorities, if the sampler has any.

        Several errors for one step count by their largest size, or by the sampler's `reduction`.
        """
        if not self._needs_priorities:
            return
        if self.priority_key not in data:
            raise KeyError(f"The batch has no {self.priority_key!r}; the loss should write it.")
        errors = data.get(self.priority_key).reshape(*data.shape, -1).abs()
        reduce = _REDUCTIONS.get(getattr(self.sampler, "reduction", "max"))
        priority = reduce(errors, -1) if reduce else errors.median(-1).values
        self.update_priority(data.get("index" if "index" in data else "row"), priority)

    def mark_update(self, index: Any) -> None:
        """Give these steps the priority that new ones get."""
        if self._needs_priorities:
            self.update_priority(index, self.sampler.default_priority)

    def empty(self, empty_write_count: bool = True) -> None:
        """Evict every episode, and with `empty_write_count` set `write_count` to 0."""
        with self._lock:
            self._reader.discard()
            super().empty(empty_write_count)
            self._forget()

    def refresh(self) -> None:
        """Move a reader on to the newest commit. Its priorities start afresh."""
        ring = self._steps.ring
        if not ring.writable:
            with self._lock:
                self._reader.discard()
                ring.adopt(Manifest.read(ring.folder))
                self._forget()

    def stats(self) -> dict[str, int | float | bool]:
        """Return TorchRL's counters of the buffer's size and use."""
        own = {"sample_calls": self._sample_calls, "samples_returned": self._samples_returned}
        return {**super().stats(), **own, "prefetch_queue_size": self._reader.waiting}

    def __setitem__(self, *_: Any, **__: Any) -> NoReturn:
        """Refuse, since stored steps cannot be changed."""
        self._steps.set()

    set_ = set_at_ = update_ = set_storage = set_writer = __setitem__

    def _forget(self) -> None:
        self._steps.forget()
        internals.clear(self._reader.sampler)

    def _sampling_state(self) -> dict[str, Any]:
        state = {"sampler": self._reader.sampler.state_dict()}
        if hindsight := self._reader.reading.hindsight:
            self._reader.finish_reading()  # which teaches it of endings
            state["hindsight"] = hindsight.state_dict()
        if self._reader.waiting:
            state["prefetched"] = self._reader.state_dict()
        if self._generator is not None:
            state["generator"] = {"state": self._generator.get_state()}
        # A lazy tensor, as in `CatFrames`, has nothing to save yet and cannot be detached.
        transforms = self._transforms.state_dict(keep_vars=True)
        if transforms := {k: v for k, v in transforms.items() if not torch.nn.parameter.is_lazy(v)}:
            state["transform"] = transforms
        for part, value in state.items():
            # A sampler of our own kind has its state passed on, whatever it is.
            is_ours = part == "sampler" and not isinstance(self._reader.sampler, StockSampler)
            if not (is_ours or _is_plain(value)):
                raise StorageError(
                    f"The state of the buffer's {part} cannot be saved without pickling. Let its "
                    "state_dict return only tensors and JSON values."
                )
        return state

    def _load_sampling_state(self, state: dict[str, Any]) -> None:
        self._forget()
        if "sampler" in state:
            self._reader.sampler.load_state_dict(state["sampler"])
        if "hindsight" in state and (hindsight := self._reader.reading.hindsight):
            hindsight.load_state_dict(state["hindsight"])
        if "prefetched" in state:
            self._reader.load_state_dict(state["prefetched"])
        if "generator" in state and self._generator is not None:
            self._generator.set_state(state["generator"]["state"])
        if "transform" in state:
            self._transforms.load_state_dict(state["transform"], strict=False)


def batch_shape(size: int | Shape | None, default: int | None) -> Shape:
    """Return the shape of a sample of this size, or of the buffer's `default` size."""
    if (size := default if size is None else size) is None:
        raise ValueError("Give a batch_size, here or to the buffer.")
    return tuple(size) if isinstance(size, tuple | list) else (size,)


def _is_plain(value: Any) -> bool:
    if isinstance(value, dict):
        return all(isinstance(key, str) and _is_plain(item) for key, item in value.items())
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return isinstance(value, torch.Tensor | str | int | float | None)
