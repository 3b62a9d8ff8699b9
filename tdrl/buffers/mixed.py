"""Several replays sampled as one."""

import copy
import math
import zlib
from collections.abc import Sequence
from typing import Any, cast

import numpy as np
import torch
from tensordict import TensorDictBase

from tdrl.buffers.episodic import EpisodicBuffer
from tdrl.buffers.rewards import RewardFunction
from tdrl.buffers.sampling import batch_shape
from tdrl.buffers.transfer import check_compatible, conform, surplus
from tdrl.errors import StorageError, log
from tdrl.randomness import new_generator

_SAMPLER_KEYS = {"row": -1, "index": -1, "priority_weight": 1.0, "steps_to_next_obs": 1}


class MixedReplay:
    """Takes a fixed share of every batch from a second replay.

    Args:
        main: Takes all new data. Its rows come first along the last dimension that is asked for.
        other: The second replay, which is only sampled.
        share: The part of each batch that comes from `other`, from 0 to 1.
        batch_size: The size of a sample, where `sample` is given none.
    """

    def __init__(self, main: Any, other: Any, share: float, batch_size: int | None = None) -> None:
        if not 0 <= share <= 1:
            raise ValueError(f"share must be from 0 to 1, not {share}.")
        if isinstance(main, EpisodicBuffer) and isinstance(other, EpisodicBuffer):
            check_compatible(other, main)
        self.main, self.other, self.share = main, other, share
        self.batch_size = batch_size
        self._dim = 0  # along which the latest sample was joined

    def __len__(self) -> int:
        return len(self.main) + len(self.other)

    def extend(self, batch: TensorDictBase, **options: Any) -> Any:
        """Add steps, of shape [time] or [envs, time], to `main`, and return their indices there."""
        return self.main.extend(batch, **options)

    def sample(self, batch_size: int | tuple[int, ...] | None = None) -> TensorDictBase:
        """Draw a batch of this size, or of a shape such as (updates, batch), from both replays."""
        *leading, rows = batch_shape(batch_size, self.batch_size)
        self._dim = len(leading)
        parts = [replay.sample((*leading, count)) for replay, count in self._split(rows)]
        if isinstance(self.main, EpisodicBuffer) and isinstance(self.other, EpisodicBuffer):
            theirs = {(field.key, field.describe()) for field in self.other.fields}
            conform(parts[-1], [f for f in self.main.fields if (f.key, f.describe()) not in theirs])
        if not all(("next", "cost") in part for part in parts):  # a model imagines no costs
            parts = [part.exclude(("next", "cost")) for part in parts]
        for key, neutral in _SAMPLER_KEYS.items():
            model = next((part.get(key) for part in parts if key in part), None)
            for part in parts:
                if model is not None and key not in part:
                    part.set(key, model.new_full((*part.shape, *model.shape[part.ndim :]), neutral))
        return torch.cat(parts, dim=self._dim)

    def update_tensordict_priority(self, batch: TensorDictBase) -> None:
        """Pass each replay its own rows of the latest sample, with their `td_error`."""
        start = 0
        for replay, count in self._split(batch.shape[self._dim]):
            rows = (*[slice(None)] * self._dim, slice(start, start + count))
            replay.update_tensordict_priority(batch[rows])
            start += count

    def state_dict(self) -> dict[str, Any]:
        """Return the states of both replays."""
        return {"other": self.other.state_dict(), "main": self.main.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore both replays from what `state_dict` returned."""
        self.main.load_state_dict(state["main"])
        self.other.load_state_dict(state["other"])

    def _split(self, rows: int) -> list[tuple[Any, int]]:
        others = round(rows * self.share)
        counts = (self.main, rows - others), (self.other, others)
        return [(replay, count) for replay, count in counts if count]


class PooledBuffers:
    """Several buffers that are sampled as one, each in proportion to its steps.

    Args:
        buffers: They are only read, each by its own sampler.
        like: The buffer whose entries their samples are to have. Another task's data is refused.
        seed: Starts the stream that chooses among them. If None, it is drawn from NumPy's global
            generator.
    """

    def __init__(
        self, buffers: Sequence[EpisodicBuffer], like: EpisodicBuffer, seed: int | None = None
    ) -> None:
        for buffer in buffers:
            check_compatible(buffer, like)
            if not len(buffer):
                raise StorageError(f"{buffer.path} is empty, so it cannot fill a share of a batch.")
        self.buffers, self._fields = list(buffers), like.fields
        self._generator = new_generator(seed)
        self._contents = [_contents(buffer) for buffer in buffers]

    def __len__(self) -> int:
        return sum(map(len, self.buffers))

    def sample(self, batch_size: int | tuple[int, ...]) -> TensorDictBase:
        """Draw a batch of this size or shape. The rows have no `index`, and so no priorities."""
        shape = batch_size if isinstance(batch_size, tuple) else (batch_size,)
        if len(self.buffers) == 1:
            return self._sample(self.buffers[0], shape)
        sizes = np.array([len(buffer) for buffer in self.buffers])
        counts = self._generator.multinomial(math.prod(shape), sizes / sizes.sum())
        pairs = zip(self.buffers, counts.tolist(), strict=True)
        rows = torch.cat([self._sample(buffer, (count,)) for buffer, count in pairs if count])
        return rows[torch.from_numpy(self._generator.permutation(len(rows)).reshape(shape))]

    def update_tensordict_priority(self, batch: TensorDictBase) -> None:
        """Do nothing: these steps keep their equal chances."""

    def state_dict(self) -> dict[str, Any]:
        """Return the state of the sampling, and a checksum of what each buffer holds."""
        states = [buffer.state_dict() for buffer in self.buffers]
        return {
            "generator": self._generator.bit_generator.state,
            "sampling": [{k: v for k, v in each.items() if k != "manifest"} for each in states],
            "contents": self._contents,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore what `state_dict` returned, and warn of each buffer that has changed since."""
        self._generator.bit_generator.state = state["generator"]
        for buffer, sampling in zip(self.buffers, state["sampling"], strict=True):
            buffer.load_state_dict(sampling)
        for buffer, now, then in zip(self.buffers, self._contents, state["contents"], strict=True):
            if now != then:
                log.warning(
                    f"{buffer.path} has changed since the checkpoint: it held {then['steps']:,} "
                    f"steps, and now holds {now['steps']:,}, not all of them the same. The run "
                    "goes on with these, so resuming is not exact."
                )

    def _sample(self, buffer: EpisodicBuffer, shape: tuple[int, ...]) -> TensorDictBase:
        batch = buffer.sample(shape).exclude("row", "index", *surplus(buffer.fields, self._fields))
        return batch if buffer.fields == self._fields else conform(batch, self._fields)


class SharedReplay(MixedReplay):
    """A run's buffer, with a share of every batch from earlier ones (Ball et al. 2023, RLPD).

    In all but sampling and its state, it stands for `main`.
    """

    @property
    def reward(self) -> RewardFunction | None:
        """The function that gives the rewards of samples, those from the earlier buffers too."""
        return cast(RewardFunction | None, self.main.reward)

    @reward.setter
    def reward(self, function: RewardFunction | None) -> None:
        for buffer in (self.main, *self.other.buffers):
            buffer.reward = function

    def __getattr__(self, name: str) -> Any:
        if "main" not in vars(self):  # as while it is copied
            raise AttributeError(name)
        return getattr(self.main, name)


def reading_like(sampling: dict[str, Any]) -> dict[str, Any]:
    """Return the arguments that open another buffer to give rows like one opened with `sampling`.

    Its steps have equal chances, whatever their age or priority, and its random streams are new.
    """
    names = ("n_step", "discount", "frame_stack", "history", "device", "reward", "transform")
    reading = {name: sampling[name] for name in names if name in sampling}
    random_parts = ["sampler"] if hasattr(sampling.get("sampler"), "length") else []  # of sequences
    if "hindsight" in sampling:
        random_parts.append("hindsight")
    for name in random_parts:
        reading[name] = copy.copy(sampling[name])
        reading[name].generator = new_generator()
    return reading


def _contents(buffer: EpisodicBuffer) -> dict[str, int]:
    """The index has a checksum of each finished episode, so it stands for all the data."""
    return {"steps": len(buffer), "crc32": zlib.crc32(buffer.storage.ring.all_records().tobytes())}
