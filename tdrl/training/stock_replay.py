"""TorchRL's own replay buffers in a loop, and in its checkpoint."""

from typing import Any

import torch
from tensordict import TensorDictBase
from torch import nn
from torchrl.data import MultiStep, ReplayBuffer
from torchrl.envs.transforms import MultiStepTransform

from tdrl.errors import TdrlError, log
from tdrl.internals.samplers import (
    generator_of,
    load_sampler_state,
    prefetches,
    sampler_state,
    set_waiting_steps,
    waiting_steps,
)
from tdrl.protocols import AUTORESET


class StockReplay:
    """Fits batches to a stock buffer's storage, and gives its state with nothing to pickle.

    The state holds every stored row, so a checkpoint takes time in proportion to the data.
    """

    def __init__(self, buffer: ReplayBuffer) -> None:
        self.buffer = buffer
        shift_terminations(buffer.transform)
        if prefetches(buffer):
            log.warning("The buffer prefetches in threads, so seeds and resuming are not exact.")

    def extend(self, batch: TensorDictBase) -> None:
        """Store a copy of [time] or [envs, time], flattened to the storage's dimensions."""
        surplus = batch.ndim - self.buffer.storage.ndim
        if batch.shape[: surplus + 1].numel() > batch.shape[surplus] and any(
            isinstance(transform, MultiStepTransform) for transform in self.buffer.transform
        ):
            raise TdrlError(
                "A MultiStepTransform would sum the rewards of different envs here. Give the "
                "storage ndim=2, or use an EpisodicBuffer with n_step."
            )
        if AUTORESET in batch and batch[AUTORESET].any():
            if self.buffer.storage.ndim > 1:
                raise TdrlError(
                    "This vector env resets itself in some steps, which a storage with ndim=2 "
                    "cannot leave out. Use ndim=1, or an EpisodicBuffer."
                )
            batch, surplus = batch[~batch[AUTORESET][..., 0]], 0
        self.buffer.extend(batch.clone().flatten(0, surplus) if surplus > 0 else batch.clone())

    def sample(self, batch_size: int) -> TensorDictBase:
        """Return the rows for one update."""
        if not isinstance(batch_size, int):
            raise TypeError("A stock buffer samples one batch at a time.")
        return self.buffer.sample(batch_size)

    def update_tensordict_priority(self, batch: TensorDictBase) -> None:
        """Hand a sample back to a buffer that takes priorities from it."""
        if hasattr(self.buffer, "update_tensordict_priority"):
            self.buffer.update_tensordict_priority(batch)

    def state_dict(self) -> dict[str, Any]:
        """Return the rows, and the states of the writer, the sampler and the transforms."""
        buffer, generator = self.buffer, generator_of(self.buffer)
        return {
            "rows": buffer.storage.get(slice(None)) if len(buffer) else None,
            "writer": buffer.writer.state_dict(),
            "sampler": sampler_state(buffer.sampler, len(buffer)),
            "transform": buffer.transform.state_dict(),
            "waiting": [waiting_steps(each) for each in multi_steps(buffer.transform)],
            "generator": generator and generator.get_state(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Fill the buffer, which must be new and built in the same way."""
        buffer, generator = self.buffer, generator_of(self.buffer)
        if state["rows"] is not None:
            buffer.storage.set(torch.arange(len(state["rows"])), state["rows"])
        buffer.writer.load_state_dict(state["writer"])
        load_sampler_state(buffer.sampler, state["sampler"])
        buffer.transform.load_state_dict(state["transform"])
        waiting = state.get("waiting", ())  # older checkpoints lack them
        for transform, steps in zip(multi_steps(buffer.transform), waiting, strict=False):
            set_waiting_steps(transform, steps)
        if generator is not None:
            generator.set_state(state["generator"])


def shift_terminations(processing: object) -> None:
    """Make each n-step module in `processing` move `terminated` with the next observation.

    By default TorchRL's do not, so that the rows before a termination bootstrap from it.
    """
    for module in processing.modules() if isinstance(processing, nn.Module) else ():
        if isinstance(module, MultiStep | MultiStepTransform):
            module.done_keys = [key for key in module.done_keys if key != "terminated"]


def multi_steps(transform: nn.Module) -> list[MultiStepTransform]:
    """Return the n-step transforms among a buffer's."""
    return [each for each in transform.modules() if isinstance(each, MultiStepTransform)]
