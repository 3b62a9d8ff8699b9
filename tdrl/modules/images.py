"""Features from images."""

import torch
from torch import Tensor, nn

_CHANNELS, _LARGEST_MAP = 32, 8
IMAGE_FEATURES = 64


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
