"""A run, and the two loops that train in it. They know no algorithm."""

from tdrl.agents import JoinedBatches, Rollouts, WholeEpisodes
from tdrl.config.run_config import RunConfig
from tdrl.envs.evaluation import evaluate
from tdrl.protocols import Learner, Observer, Replay, RolloutLearner, Schedule, Source, Stateful
from tdrl.training.loop import train_off_policy, train_on_policy
from tdrl.training.run import Run
from tdrl.training.signals import Interrupted

__all__ = [
    "Interrupted",
    "JoinedBatches",
    "Learner",
    "Observer",
    "Replay",
    "RolloutLearner",
    "Rollouts",
    "Run",
    "RunConfig",
    "Schedule",
    "Source",
    "Stateful",
    "WholeEpisodes",
    "evaluate",
    "train_off_policy",
    "train_on_policy",
]
