"""Forwards to `tdrl.run.checkpoint`."""

from tdrl.protocols import Stateful
from tdrl.randomness import GlobalRandomState
from tdrl.run.checkpoint import read_checkpoint, restore, save_checkpoint

__all__ = ["GlobalRandomState", "Stateful", "read_checkpoint", "restore", "save_checkpoint"]
