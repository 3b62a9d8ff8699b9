"""Features from images."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

_CHANNELS, IMAGE_FEATURES = 32, 64
_SETTLED, _BLOCK = 10_000, 64  # frames
_GREY, _CODES, _PHOTOGRAPH = 127.5, 24, 64  # bytes
_LEAST_DIVISOR = 0.05


class Brightness(nn.Module):
    """Scales images of `shape`: photographs from -0.5 to 0.5, and small codes to a deviation of 1.

    The first 10,000 frames decide. They are photographs if their largest bytes average 64 or
    more, and codes, as in a grid world, up to 24. Between the two is a blend.
    """

    center: Tensor
    divisor: Tensor
    mean: Tensor
    totals: Tensor

    def __init__(self, shape: Sequence[int]) -> None:
        super().__init__()
        self.register_buffer("center", torch.full(tuple(shape), _GREY))
        self.register_buffer("divisor", torch.tensor(255.0))
        self.register_buffer("mean", torch.zeros(tuple(shape)))
        self.register_buffer("totals", torch.zeros(3))  # frames, their largest bytes and deviations

    def forward(self, images: Tensor) -> Tensor:
        """Turn bytes, [..., *shape], into floats that are stored with their channels last.

        Convolutions are fastest in that layout, and bytes are the cheapest to rearrange.
        """
        channels, height, width = self.center.shape
        values, center = (
            x.flatten(-2).transpose(-1, -2).flatten(-2) for x in (images, self.center)
        )
        scaled = (values - center) / self.divisor
        return scaled.unflatten(-1, (height, width, channels)).movedim(-1, -3)

    def update(self, images: Tensor) -> None:
        """Take in [..., *shape]. Blank frames do not count."""
        if self.totals[0] >= _SETTLED:
            return
        for block in images.reshape(-1, *self.mean.shape)[:_SETTLED].split(_BLOCK):
            peaks = block.flatten(1).amax(1)
            block = (block if peaks.all() else block[peaks > 0]).to(self.mean, copy=True)
            if len(block):
                self.totals[0] += len(block)
                self.mean.lerp_(block.mean(0), len(block) / self.totals[0])
                self.totals[1] += peaks.sum()
                self.totals[2] += block.sub_(self.mean).square_().flatten(1).mean(1).sqrt().sum()
        frames, largest, deviation = self.totals.tolist()
        if frames:
            grey = float(np.interp(largest / frames, (_CODES, _PHOTOGRAPH), (0, 1)))
            self.center.copy_(self.mean * (1 - grey) + _GREY * grey)
            self.divisor.fill_(max(deviation / frames, _LEAST_DIVISOR) * (1 - grey) + 255 * grey)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        if f"{prefix}totals" not in state:  # before version 3, all images were photographs
            (settled := Brightness(self.mean.shape)).totals[0] = _SETTLED
            state.update(settled.state_dict(prefix=prefix))
        super()._load_from_state_dict(state, prefix, *rest)


def image_network(channels: int, height: int, width: int, largest: int = 8) -> nn.Sequential:
    """Build convolutions from [batch, channels, height, width] to [batch, IMAGE_FEATURES].

    Each halves the image, until it is at most `largest` pixels a side.
    """
    layers: list[nn.Module] = []
    while not layers or max(height, width) > largest:
        stride = 2 if max(height, width) > largest else 1
        layers += [nn.Conv2d(channels, _CHANNELS, 3, stride, padding=1), nn.ReLU()]
        channels, height, width = _CHANNELS, -(-height // stride), -(-width // stride)
    # Bounded, as in DrQ, so that the values that bootstrap from them stay in scale.
    head = nn.Linear(channels * height * width, IMAGE_FEATURES), nn.LayerNorm(IMAGE_FEATURES)
    return nn.Sequential(*layers, nn.Flatten(), *head, nn.Tanh())


def random_shift(images: Tensor, most: int) -> Tensor:
    """Move each of [batch, channels, height, width] by up to `most` pixels, repeating its edges.

    This is the augmentation of DrQ (Kostrikov et al. 2021).
    """
    (count, _, height, width), device = images.shape, images.device
    down, right = (torch.randint(-most, most + 1, (count, 1), device=device) for _ in range(2))
    first, last = (images.narrow(3, at, 1).expand(-1, -1, -1, most) for at in (0, -1))
    padded = torch.cat([first, images, last], 3)
    # With an index for each row and not each pixel, whole rows are copied.
    rows = (torch.arange(height, device=device) + down).clamp(0, height - 1)
    starts = rows * padded.shape[-1] + (most + right)
    windows = padded.flatten(2).unfold(2, width, 1)
    return windows.gather(2, starts[:, None, :, None].expand_as(images))
