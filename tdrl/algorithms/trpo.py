"""Trust Region Policy Optimization, with and without cost limits."""

from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal

from tdrl.agents import Agent
from tdrl.algorithms.constrained import CostLimits
from tdrl.algorithms.on_policy import OnPolicyConfig
from tdrl.algorithms.rules import OnPolicyLagRules, TaskRules, TunedRules
from tdrl.config.rules import RuleGroups
from tdrl.config.settings import Count, CountOrZero, Fraction, IfAbsent, NotNegative, Positive
from tdrl.learners import TrustRegionLearner
from tdrl.modules import DistributionActor
from tdrl.objectives import Advantages, TRPOLoss
from tdrl.protocols import Schedule


@dataclass(frozen=True, kw_only=True)
class TrustRegionConfig(OnPolicyConfig):
    """The settings that TRPO and TRPO-Lag share."""

    # An encoder that the critic also trains would move the policy outside its trust region.
    supports: ClassVar[set[str]] = OnPolicyConfig.supports - {"mixed", "images", "encoder"}
    paper: ClassVar[dict[str, Any]] = OnPolicyConfig.paper | {
        "num_envs": 5,
        "steps_per_batch": 1000,
        "batch_size": 64,
        "discount": 0.995,
        "cg_steps": 15,
        "max_kl": 0.01,
        "anneal_kl": False,
    }

    steps_per_batch: Count = 256
    gae_lambda: Fraction = 0.97
    epochs: Count = 5
    """The critic's passes over each rollout."""
    lr: Positive = 1e-3
    """The critic's learning rate."""
    lr_schedule: Literal["constant", "linear", "cosine"] = "constant"
    max_kl: Positive = 0.01
    """The mean KL divergence that no step exceeds."""
    anneal_kl: Annotated[bool, IfAbsent(False)] = False
    """Let that bound fall linearly to 0 over the run."""
    damping: NotNegative = 0.1
    """Added to the diagonal of the Fisher matrix."""
    cg_steps: Count = 10
    """Of conjugate gradient."""
    backtracks: CountOrZero = 10
    """How often a step is shortened before it is given up."""

    def make_learner(self, actor: DistributionActor, advantages: Advantages) -> TrustRegionLearner:
        loss = TRPOLoss(actor, advantages.critic, entropy_weight=self.entropy_weight)
        return TrustRegionLearner(
            loss,
            self.epoch_learner(loss.critic_loss, advantages),
            max_kl=self.max_kl,
            damping=self.damping,
            cg_steps=self.cg_steps,
            backtracks=self.backtracks,
            compiled=self.learner == "compiled",
        )

    def agent_schedules(self, agent: Agent) -> list[Schedule]:
        def anneal_kl(progress: float) -> None:
            agent.learner.max_kl = self.max_kl * (1 - progress)

        return [anneal_kl] if self.anneal_kl else []


@dataclass(frozen=True, kw_only=True)
class TRPOConfig(TrustRegionConfig):
    """Trust Region Policy Optimization, for continuous or discrete actions."""

    algorithm: ClassVar[str] = "trpo"

    # With no multiplier that has to keep up, it can look further, explore more and step wider.
    discount: Fraction = 0.995
    initial_std: Positive = 1.0
    max_kl: Positive = 0.02


class _TRPOLagRules(TunedRules):
    max_kl = 0.02


@dataclass(frozen=True, kw_only=True)
class TRPOLagConfig(CostLimits, TaskRules, TrustRegionConfig):
    """TRPO under limits on an episode's costs."""

    algorithm: ClassVar[str] = "trpo-lag"
    paper: ClassVar[dict[str, Any]] = TrustRegionConfig.paper | CostLimits.paper | TaskRules.paper
    RULES: ClassVar[RuleGroups] = (
        _TRPOLagRules,
        OnPolicyLagRules,
    )

    # With steps of a constant size, the cost would keep swinging around its limit.
    anneal_kl: bool = True
