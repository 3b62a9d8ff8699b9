"""Proximal Policy Optimization, with and without cost limits."""

from dataclasses import dataclass
from typing import Annotated, Any, ClassVar

from tdrl.algorithms.constrained import CostLimits
from tdrl.algorithms.many_envs import PPOManyEnvs
from tdrl.algorithms.on_policy import OnPolicyConfig
from tdrl.algorithms.rules import OnPolicyLagRules, TaskRules, TunedRules
from tdrl.config.rules import RuleGroups
from tdrl.config.settings import AUTO, NotNegative, Positive, Range
from tdrl.learners import EpochLearner
from tdrl.modules import DistributionActor
from tdrl.objectives import Advantages, PPOLoss


@dataclass(frozen=True, kw_only=True)
class ClippedConfig(OnPolicyConfig):
    """The settings that PPO and PPO-Lag share."""

    paper: ClassVar[dict[str, Any]] = OnPolicyConfig.paper | {
        "num_envs": 1,
        "steps_per_batch": 2048,
        "batch_size": 64,
        "lr": 3e-4,
    }
    RULES: ClassVar[RuleGroups] = (PPOManyEnvs,)

    lr: Positive = 5e-4
    max_grad_norm: Annotated[float | None, Range(0, open_below=True)] = 0.5
    refresh_advantages: bool = True
    clip: Annotated[float, Range(0, 0.99, open_below=True)] = 0.2
    """How far an action's probability may move, as a ratio, and still be rewarded for it."""
    critic_weight: NotNegative = 0.5
    """Of the critic's squared error."""

    def make_learner(self, actor: DistributionActor, advantages: Advantages) -> EpochLearner:
        weights = {"entropy_weight": self.entropy_weight, "critic_weight": self.critic_weight}
        loss = PPOLoss(actor, advantages.critic, clip=self.clip, **weights)
        return self.epoch_learner(loss, advantages)


@dataclass(frozen=True, kw_only=True)
class PPOConfig(ClippedConfig):
    """Proximal Policy Optimization, for continuous or discrete actions."""

    algorithm: ClassVar[str] = "ppo"
    supports: ClassVar[set[str]] = ClippedConfig.supports | {"memory", "agents"}


class _PPOLagRules(TunedRules):
    # A rollout has few costly events. Many passes fit their noise, and the policy then wanders
    # and learns to avoid nothing, however large the multiplier is.
    epochs = 2
    lr = 2e-3

    def multiplier_gains(self) -> Any:
        # The multiplier has to reach its level while the learning rate is still high.
        is_tuned = self.config.multiplier == "pid" and self.config.preset != "paper"
        return (1.0, 0.2, 0.5) if is_tuned else AUTO


@dataclass(frozen=True, kw_only=True)
class PPOLagConfig(CostLimits, TaskRules, ClippedConfig):
    """PPO under limits on an episode's costs."""

    algorithm: ClassVar[str] = "ppo-lag"
    paper: ClassVar[dict[str, Any]] = ClippedConfig.paper | CostLimits.paper | TaskRules.paper
    RULES: ClassVar[RuleGroups] = (PPOManyEnvs, _PPOLagRules, OnPolicyLagRules)
