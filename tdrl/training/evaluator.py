"""Forwards to `tdrl.observers.evaluation`."""

from tdrl.observers.evaluation import Evaluator

__all__ = ["Evaluator"]
