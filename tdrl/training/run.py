"""Forwards to `tdrl.run.run`."""

from tdrl.run.run import Config, Run

__all__ = ["Config", "Run"]
