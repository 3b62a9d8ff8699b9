"""Forwards to `tdrl.parallel.workers`."""

from tdrl.parallel.workers import dismiss, hire

__all__ = ["dismiss", "hire"]
