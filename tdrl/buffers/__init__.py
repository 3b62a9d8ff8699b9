"""Durable, episode-aware replay."""

from tdrl.buffers.episodes import Episodes
from tdrl.buffers.episodic import EpisodicBuffer
from tdrl.buffers.goals import Goals
from tdrl.buffers.hindsight import Hindsight
from tdrl.buffers.keys import POLICY_KEYS
from tdrl.buffers.mixed import MixedReplay
from tdrl.buffers.novelty import NoveltyBonus
from tdrl.buffers.origin import DataOrigin
from tdrl.buffers.overview import plot_episodes
from tdrl.buffers.prioritized import PrioritizedSampler
from tdrl.buffers.recent import RecentSampler
from tdrl.buffers.reward_scale import RewardScale
from tdrl.buffers.samplers import EpisodeSampler, SequenceSampler, SliceSampler, UniformSampler
from tdrl.buffers.shared import PooledBuffers
from tdrl.buffers.transfer import merge_buffers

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
    "UniformSampler",
    "merge_buffers",
    "plot_episodes",
]
