"""Forwards to `tdrl.observers.progress`."""

from tdrl.observers.progress import Notices, Progress

__all__ = ["Notices", "Progress"]
