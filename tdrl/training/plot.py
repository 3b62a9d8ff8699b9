"""Forwards to `tdrl.observers.plot`."""

from tdrl.observers.plot import plot_curves

__all__ = ["plot_curves"]
