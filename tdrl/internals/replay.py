"""Private names of TorchRL's replay buffers."""

import torch
from torchrl.data import ReplayBuffer


def generator_of(buffer: ReplayBuffer) -> torch.Generator | None:
    """Return the `generator` that a stock buffer was given, which it has no public name for."""
    generator: torch.Generator | None = buffer._rng
    return generator
