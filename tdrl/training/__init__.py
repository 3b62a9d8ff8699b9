"""The training loop, and the run around it."""

from tdrl.config.run_config import RunConfig
from tdrl.envs.evaluation import evaluate
from tdrl.loops.off_policy import train_off_policy
from tdrl.loops.on_policy import train_on_policy
from tdrl.loops.rollouts import JoinedBatches, Rollouts, WholeEpisodes
from tdrl.run.run import Run
from tdrl.run.signals import Interrupted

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
