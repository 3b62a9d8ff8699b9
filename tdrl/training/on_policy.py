"""Forwards to `tdrl.loops.on_policy`."""

from tdrl.loops.on_policy import RolloutLearner, train_on_policy

__all__ = ["RolloutLearner", "train_on_policy"]
