"""Forwards to `tdrl.run.signals`."""

from tdrl.run.signals import Interrupted, StopSignals

__all__ = ["Interrupted", "StopSignals"]
