"""Hindsight experience replay."""

from tdrl.buffers.hindsight.goals import Goals
from tdrl.buffers.hindsight.relabelling import Hindsight, Relabelling

__all__ = ["Goals", "Hindsight", "Relabelling"]
