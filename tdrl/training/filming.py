"""Forwards to `tdrl.observers.renderer`."""

from tdrl.observers.renderer import Studio, main

__all__ = ["Studio", "main"]
