"""The training loop, and the run around it."""

from tdrl.training.config import RunConfig
from tdrl.training.evaluation import evaluate
from tdrl.training.off_policy import train_off_policy
from tdrl.training.on_policy import train_on_policy
from tdrl.training.rollouts import JoinedBatches, Rollouts, WholeEpisodes
from tdrl.training.run import Run
from tdrl.training.signals import Interrupted

__all__ = [
    "Interrupted",
    "JoinedBatches",
    "Rollouts",
    "Run",
    "RunConfig",
    "WholeEpisodes",
    "evaluate",
    "train_off_policy",
    "train_on_policy",
]
