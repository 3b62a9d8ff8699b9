"""Forwards to `tdrl.observers.outputs`."""

from tdrl.observers.outputs import Callback, Outputs, headline

__all__ = ["Callback", "Outputs", "headline"]
