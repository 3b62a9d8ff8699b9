"""The names that a training script needs: the loops, the run, and their interfaces.

They live in `tdrl.loops`, `tdrl.run`, `tdrl.config` and `tdrl.protocols`. The modules in this
package only forward the import paths of the first release.
"""

from tdrl.config.run_config import RunConfig
from tdrl.envs.evaluation import evaluate
from tdrl.loops.off_policy import train_off_policy
from tdrl.loops.on_policy import train_on_policy
from tdrl.loops.rollouts import JoinedBatches, Rollouts, WholeEpisodes
from tdrl.protocols import Learner, Observer, Replay, RolloutLearner, Schedule, Source, Stateful
from tdrl.run.run import Run
from tdrl.run.signals import Interrupted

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
