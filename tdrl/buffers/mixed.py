"""Two replays sampled as one."""

from typing import Any

import torch
from tensordict import TensorDictBase

from tdrl.buffers.episodic import EpisodicBuffer
from tdrl.buffers.transfer import check_compatible, conform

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
        size = self.batch_size if batch_size is None else batch_size
        if size is None:
            raise ValueError("Give a batch_size, here or to the replay.")
        *leading, rows = size if isinstance(size, tuple) else (size,)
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
