"""Forwards to `tdrl.observers.tracking`."""

from tdrl.observers.tracking import EpisodeTracker

__all__ = ["EpisodeTracker"]
