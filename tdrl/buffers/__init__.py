"""Durable, episode-aware replay."""

from tdrl.buffers.episodes import Episodes
from tdrl.buffers.episodic import EpisodicBuffer
from tdrl.buffers.hindsight import Goals, Hindsight
from tdrl.buffers.mixed import MixedReplay, PooledBuffers
from tdrl.buffers.overview import plot_episodes
from tdrl.buffers.samplers import (
    EpisodeSampler,
    PrioritizedSampler,
    RecentSampler,
    SequenceSampler,
    SliceSampler,
    UniformSampler,
)
from tdrl.buffers.storage.keys import POLICY_KEYS
from tdrl.buffers.storage.origin import DataOrigin
from tdrl.buffers.transfer import merge_buffers
from tdrl.buffers.transforms.novelty import NoveltyBonus
from tdrl.buffers.transforms.reward_scale import RewardScale
from tdrl.buffers.transforms.smoothness import Smoothness

__all__ = [
    "POLICY_KEYS",
    "DataOrigin",
    "EpisodeSampler",
    "Episodes",
    "EpisodicBuffer",
    "Goals",
    "Hindsight",
    "MixedReplay",
    "NoveltyBonus",
    "PooledBuffers",
    "PrioritizedSampler",
    "RecentSampler",
    "RewardScale",
    "SequenceSampler",
    "SliceSampler",
    "Smoothness",
    "UniformSampler",
    "merge_buffers",
    "plot_episodes",
]
