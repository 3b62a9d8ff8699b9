"""Advantage actor-critic."""

from dataclasses import dataclass
from typing import Annotated, Any, ClassVar

from tdrl.algorithms.on_policy import OnPolicyConfig
from tdrl.config.settings import Count, NotNegative, OptionalCount, Positive, Range
from tdrl.learners import EpochLearner
from tdrl.modules import DistributionActor
from tdrl.objectives import A2CLoss, Advantages


@dataclass(frozen=True, kw_only=True)
class A2CConfig(OnPolicyConfig):
    """A2C: one policy-gradient step per rollout, for continuous or discrete actions."""

    algorithm: ClassVar[str] = "a2c"
    default_env: ClassVar[str] = "CartPole-v1"
    paper: ClassVar[dict[str, Any]] = OnPolicyConfig.paper | {
        "steps_per_batch": 5,
        "lr": 7e-4,
        "normalize_advantages": True,
        "entropy_weight": 0.01,
    }

    steps_per_batch: Count = 16
    epochs: Count = 1
    lr: Positive = 2e-3
    # Once a small rollout shows nothing to improve, standardising would magnify its noise.
    normalize_advantages: bool = False
    batch_size: OptionalCount = None
    max_grad_norm: Annotated[float | None, Range(0, open_below=True)] = 0.5
    critic_weight: NotNegative = 0.5
    """Of the critic's squared error."""

    def make_learner(self, actor: DistributionActor, advantages: Advantages) -> EpochLearner:
        weights = {"entropy_weight": self.entropy_weight, "critic_weight": self.critic_weight}
        return self.epoch_learner(A2CLoss(actor, advantages.critic, **weights), advantages)
