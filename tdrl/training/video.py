"""Forwards to `tdrl.observers.video`."""

from tdrl.observers.video import Recorder

__all__ = ["Recorder"]
