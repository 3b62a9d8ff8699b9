"""Features from images."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

_CHANNELS, _LARGEST_MAP = 32, 8
IMAGE_FEATURES = 64
_SETTLED = 10_000  # frames
_GREY, _CODES, _PHOTOGRAPH = 127.5, 24, 64  # bytes


class Brightness(nn.Module):
    """Scales images of `shape`: photographs from -0.5 to 0.5, and small codes about their means.

    The first 10,000 frames decide. They are photographs if their largest bytes average 64 or
    more, and codes, as in a grid world, up to 24. Between the two is a blend.
    """

    center: Tensor
    white: Tensor
    totals: Tensor

    def __init__(self, shape: Sequence[int]) -> None:
        super().__init__()
        self.register_buffer("center", torch.full(tuple(shape), _GREY))
        self.register_buffer("white", torch.tensor(255.0))
        self.register_buffer("totals", torch.zeros(2, dtype=torch.int64))  # frames, largest bytes

    def forward(self, images: Tensor) -> Tensor:
        """Turn bytes, [..., *shape], into floats."""
        return (images - self.center) / self.white

    def update(self, images: Tensor) -> None:
        """Take in [..., *shape]. Blank frames do not count."""
        frames, total = self.totals.tolist()
        if frames >= _SETTLED:
            return
        largest = images.amax((-3, -2, -1))
        if not (added := int(largest.count_nonzero())):
            return
        frames, total = frames + added, total + int(largest.sum())
        self.totals.copy_(torch.tensor([frames, total]))
        # Codes then span about 4, as standardised numbers do.
        self.white.fill_(np.interp(total / frames, (1, _CODES, _PHOTOGRAPH), (0.25, 6, 255)))
        center = torch.full_like(self.center, _GREY)
        if like_codes := float(np.interp(total / frames, (_CODES, _PHOTOGRAPH), (1, 0))):
            mean = images.reshape(-1, *center.shape).sum(0) / added
            center.lerp_(mean.to(center), like_codes)
        self.center.lerp_(center, added / frames)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        # Before version 3, all images were photographs.
        state.setdefault(f"{prefix}center", torch.full_like(self.center, _GREY))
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
