"""Forwards to `tdrl.loops.rollouts`."""

from tdrl.loops.rollouts import JoinedBatches, Rollouts, WholeEpisodes

__all__ = ["JoinedBatches", "Rollouts", "WholeEpisodes"]
