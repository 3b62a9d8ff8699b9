"""Features from images."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

_CHANNELS, _LARGEST_MAP = 32, 8
IMAGE_FEATURES = 64
_SETTLED = 10_000  # frames


class Brightness(nn.Module):
    """Finds what an image's bytes are divided by: 255, or less for small codes, as in a grid world.

    It follows the mean of the first 10,000 frames' largest bytes, and is 255 if that is 64 or more.
    """

    white: Tensor
    totals: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("white", torch.tensor(255.0))
        self.register_buffer("totals", torch.zeros(2, dtype=torch.int64))  # frames, largest bytes

    def update(self, images: Tensor) -> None:
        """Take in [..., channels, height, width]. Blank frames do not count."""
        frames, total = self.totals.tolist()
        if frames >= _SETTLED:
            return
        largest = images.amax((-3, -2, -1))
        frames, total = frames + int(largest.count_nonzero()), total + int(largest.sum())
        self.totals.copy_(torch.tensor([frames, total]))
        if frames:  # codes then span about 4, as standardised numbers do
            self.white.fill_(np.interp(total / frames, (1, 24, 64), (0.25, 6, 255)))

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        # Before version 3, networks were trained on bytes over 255.
        state.setdefault(f"{prefix}white", torch.tensor(255.0))
        state.setdefault(f"{prefix}totals", torch.tensor([_SETTLED, 255 * _SETTLED]))
        super()._load_from_state_dict(state, prefix, *rest)


def image_network(channels: int, height: int, width: int) -> nn.Sequential:
    """Build convolutions from [batch, channels, height, width] to [batch, IMAGE_FEATURES].

    Each halves the image, until it is at most 8 pixels a side.
    """
    layers: list[nn.Module] = []
    while not layers or max(height, width) > _LARGEST_MAP:
        stride = 2 if max(height, width) > _LARGEST_MAP else 1
        layers += [nn.Conv2d(channels, _CHANNELS, 3, stride, padding=1), nn.ReLU()]
        channels, height, width = _CHANNELS, -(-height // stride), -(-width // stride)
    # Bounded, as in DrQ, so that the values that bootstrap from them stay in scale.
    head = nn.Linear(channels * height * width, IMAGE_FEATURES), nn.LayerNorm(IMAGE_FEATURES)
    return nn.Sequential(*layers, nn.Flatten(), *head, nn.Tanh())


def random_shift(images: Tensor, most: int) -> Tensor:
    """Move each of [batch, channels, height, width] by up to `most` pixels, repeating its edges.

    This is the augmentation of DrQ (Kostrikov et al. 2021).
    """
    count, device = len(images), images.device
    for dim in (2, 3):
        side, shape = images.shape[dim], [count, 1, 1, 1]
        shape[dim] = side
        offsets = torch.randint(-most, most + 1, (count, 1), device=device)
        index = (torch.arange(side, device=device) + offsets).clamp(0, side - 1)
        images = images.gather(dim, index.view(shape).expand_as(images))
    return images
