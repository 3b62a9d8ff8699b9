"""Forwards to `tdrl.observers.metrics`."""

from tdrl.observers.metrics import MetricsLog, read_metrics

__all__ = ["MetricsLog", "read_metrics"]
