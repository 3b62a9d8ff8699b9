"""Forwards to `tdrl.observers.loggers`."""

from tdrl.observers.loggers import KINDS, Mirror, TensorBoard, WeightsAndBiases, require_loggers

__all__ = ["KINDS", "Mirror", "TensorBoard", "WeightsAndBiases", "require_loggers"]
