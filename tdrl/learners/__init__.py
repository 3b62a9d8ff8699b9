"""Learners turn batches into updates of a `LossModule`."""

from tdrl.learners.eager import EagerLearner
from tdrl.learners.traced import TracedLearner

__all__ = ["EagerLearner", "TracedLearner"]
