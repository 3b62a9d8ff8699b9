"""Earlier buffers that stay where they are, and fill a fixed share of every batch."""

import copy
import math
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase

from tdrl.buffers.episodes import RewardFunction
from tdrl.buffers.episodic import EpisodicBuffer
from tdrl.buffers.mixed import MixedReplay
from tdrl.buffers.transfer import check_compatible, conform
from tdrl.errors import StorageError, log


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
        self._generator = np.random.default_rng(np.random.randint(2**31) if seed is None else seed)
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
        batch, wanted = buffer.sample(shape), {field.key for field in self._fields}
        surplus = [field.key for field in buffer.fields if field.key not in wanted]
        batch = batch.exclude("row", "index", *surplus, *(("next", *key) for key in surplus))
        return batch if buffer.fields == self._fields else conform(batch, self._fields)


class SharedReplay(MixedReplay):
    """A run's buffer, with a share of every batch from earlier ones (Ball et al. 2023, RLPD).

    In all but sampling and its state, it stands for `main`.
    """

    @property
    def reward(self) -> RewardFunction | None:
        """The function that gives the rewards of samples, those from the earlier buffers too."""
        function: RewardFunction | None = self.main.reward
        return function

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
    names = ("n_step", "discount", "frame_stack", "device", "reward", "transform")
    reading = {name: sampling[name] for name in names if name in sampling}
    in_sequences = hasattr(sampling.get("sampler"), "length")
    for name in ["sampler"] * in_sequences + ["hindsight"] * ("hindsight" in sampling):
        reading[name] = part = copy.copy(sampling[name])
        part.generator = np.random.default_rng(np.random.randint(2**31))
    return reading


def _contents(buffer: EpisodicBuffer) -> dict[str, int]:
    """The index has a checksum of each finished episode, so it stands for all the data."""
    return {"steps": len(buffer), "crc32": zlib.crc32(buffer.storage.ring.all_records().tobytes())}
