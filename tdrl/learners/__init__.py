"""Learners turn batches into updates of a `LossModule`."""

from tdrl.learners.eager import EagerLearner
from tdrl.learners.epochs import EpochLearner
from tdrl.learners.traced import TracedLearner
from tdrl.learners.trust_region import TrustRegionLearner

__all__ = ["EagerLearner", "EpochLearner", "TracedLearner", "TrustRegionLearner"]
