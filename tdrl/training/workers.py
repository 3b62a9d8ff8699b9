"""Forwards to `tdrl.parallel.workers`."""

from tdrl.parallel.workers import start_workers as hire
from tdrl.parallel.workers import stop_workers as dismiss

__all__ = ["dismiss", "hire"]
