"""Choosing which stored steps a batch has."""

from tdrl.buffers.samplers.base import (
    Draw,
    EpisodeSampler,
    RecentSampler,
    SequenceSampler,
    Shape,
    SliceSampler,
    UniformSampler,
)
from tdrl.buffers.samplers.prioritized import PrioritizedSampler

__all__ = [
    "Draw",
    "EpisodeSampler",
    "PrioritizedSampler",
    "RecentSampler",
    "SequenceSampler",
    "Shape",
    "SliceSampler",
    "UniformSampler",
]
