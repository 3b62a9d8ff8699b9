"""Forwards to `tdrl.observers.renderer`."""

from tdrl.observers.renderer import Renderer as Studio
from tdrl.observers.renderer import main

__all__ = ["Studio", "main"]
