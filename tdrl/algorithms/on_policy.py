"""The settings and the assembly that all on-policy algorithms share."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal, Self

from torchrl.objectives import LossModule

from tdrl import builders
from tdrl.algorithms.base import AlgorithmConfig
from tdrl.builders import OnPolicyAgent
from tdrl.config.settings import (
    Count,
    CountOrZero,
    Fraction,
    NotNegative,
    OptionalCount,
    Positive,
)
from tdrl.errors import TdrlError
from tdrl.learners import EpochLearner, TrustRegionLearner
from tdrl.learners.team import Team
from tdrl.modules import (
    Blueprint,
    DistributionActor,
    DistributionSampling,
    Explorer,
    Networks,
    Policy,
)
from tdrl.objectives import Advantages, ReturnScale
from tdrl.protocols import Schedule
from tdrl.spaces import Spaces

__all__ = ["OnPolicyAgent", "OnPolicyConfig"]

_STEPS_BETWEEN_EPISODE_COUNTS = 16


@dataclass(frozen=True, kw_only=True)
class OnPolicyConfig(AlgorithmConfig):
    """The settings of an on-policy algorithm. A subclass adds its own, and a `make_learner`."""

    supports: ClassVar[set[str]] = AlgorithmConfig.supports | {"discrete", "multi-discrete"}
    default_env: ClassVar[str] = "Hopper-v5"
    paper: ClassVar[dict[str, Any]] = {
        "hidden": (64, 64),
        "activation": "tanh",
        "initial_std": 1.0,
        "refresh_advantages": False,
    }

    steps: Count = 1_000_000
    num_envs: Count = 16
    eval_every: CountOrZero = 100_000
    checkpoint_every: CountOrZero = 100_000
    lr_schedule: Literal["constant", "linear", "cosine"] = "linear"
    steps_per_batch: Count = 128
    """Decisions per env in a rollout."""
    episodes_per_batch: OptionalCount = None
    """Learn from this many whole episodes at a time, in place of rollouts of a fixed length."""
    batches_per_rollout: OptionalCount = None
    """Batches of --num-envs envs that a rollout has at least. Unset: one per local worker."""
    max_policy_lag: CountOrZero = 2
    """Leave out a worker's batch if more updates than this were made since its policy."""
    epochs: Count = 10
    """Passes over each rollout."""
    batch_size: OptionalCount = 128
    """Rows per update. Unset: the whole rollout."""
    gae_lambda: Fraction = 0.95
    """0 trusts the critic after one step, and 1 sums the rollout's rewards."""
    normalize_advantages: bool = True
    """Standardise advantages over each rollout."""
    refresh_advantages: bool = False
    """Estimate advantages anew before each pass."""
    scale_rewards: bool = True
    """Divide rewards by the running deviation of their discounted sum."""
    entropy_weight: NotNegative = 0.0
    """Of the entropy bonus."""
    activation: Literal["tanh", "relu"] = "tanh"
    """Of the hidden layers."""
    initial_std: Positive = 0.5
    """Of continuous actions at the start, in units of half the action range."""
    squash_mean: bool = False
    """Pass the mean of continuous actions through tanh, as off-policy actors do."""
    central_critic: bool = True
    """With several agents, the critic sees what all of them observe."""
    record: bool = False
    """Keep every step in the run's buffer, for off-policy and offline runs to reuse."""
    warmup: CountOrZero = 0
    """Not used: an on-policy algorithm learns from its first rollout."""

    def __post_init__(self) -> None:
        super().__post_init__()
        rollout = self.num_envs * self.steps_per_batch * self._batches
        needed = max(self.batch_size or 1, 2 if self.normalize_advantages else 1)
        if self.episodes_per_batch is None and rollout < needed:
            use = "--batch-size" if needed == self.batch_size else "normalising advantages, which"
            raise TdrlError(
                f"A rollout of --num-envs {self.num_envs} times --steps-per-batch "
                f"{self.steps_per_batch} has {rollout} steps: too few for {use} "
                f"{'' if needed == self.batch_size else 'takes '}{needed}."
            )

    def with_spaces(self, spaces: Spaces) -> Self:
        config = super().with_spaces(spaces)
        if (
            self.recurrent
            and not self.episodes_per_batch
            and self.steps_per_batch % self.sequence_length
        ):
            raise TdrlError("--steps-per-batch must be a multiple of --sequence-length.")
        if Team.current.size > 1 and (self.episodes_per_batch or self.distributed):
            raise TdrlError(
                "Several on-policy learners must all update at the same moments, which rules out "
                "--episodes-per-batch and workers."
            )
        width = 64 if spaces.observation_size + spaces.action.size <= 100 else 256
        return replace(
            config, hidden=self.hidden or (width, width), batches_per_rollout=self._batches
        )

    @property
    def _batches(self) -> int:
        return self.batches_per_rollout or max(self.workers, 1)

    @property
    def steps_per_collection(self) -> int:
        """The decisions per env in each batch of the collector."""
        if self.episodes_per_batch is None:
            return self.steps_per_batch
        return min(self.steps_per_batch, _STEPS_BETWEEN_EPISODE_COUNTS)

    def build(self, spaces: Spaces, own: Networks | None = None) -> OnPolicyAgent:
        """Build the agent as a run on these spaces does, around the user's `own` networks."""
        config = self.resolved(spaces)
        return config.make_agent(config.blueprint(spaces, own))

    def make_agent(self, plan: Blueprint) -> OnPolicyAgent:
        """Build the networks by `plan`, the advantages and the rollouts, and `make_learner`."""
        constraint, shape = self.constraint(), (self.widths, self.activation)
        costs = 0 if constraint is None else plan.spaces.costs
        actor = builders.make_distribution_actor(plan, *shape, self.initial_std, self.squash_mean)
        critic = plan.state_values(*shape, costs=costs, central=self.central_critic).to(self.device)
        policy = Policy(plan.spaces, actor, self.normalize, plan.encoder, self.damp_spikes)
        explorer = Explorer(policy, DistributionSampling()).to(self.device)
        advantages = Advantages(
            critic,
            self.discount,
            self.gae_lambda,
            normalize=self.normalize_advantages,
            constraint=constraint,
            encoder=plan.encoder,
        )
        rollouts = builders.make_rollouts(
            policy,
            ReturnScale(self.discount, costs) if self.scale_rewards else None,
            batches=self._batches,
            episodes=self.episodes_per_batch,
            min_steps=max(self.batch_size or 0, self.sequence_length),
            max_lag=self.max_policy_lag,
        )
        return OnPolicyAgent(explorer, self.make_learner(actor, advantages), rollouts, constraint)

    def make_learner(
        self, actor: DistributionActor, advantages: Advantages
    ) -> EpochLearner | TrustRegionLearner:
        """Build the loss of `actor` and of `advantages.critic`, and its learner."""
        raise NotImplementedError

    def epoch_learner(self, loss: LossModule, advantages: Advantages) -> EpochLearner:
        """Build a loss's learner by `builders.make_epoch_learner`, with these settings."""
        # A trace is of one shape. Whole episodes come in many, and remote workers come and go.
        varies = self.episodes_per_batch or self.broker
        return builders.make_epoch_learner(
            loss.to(self.device),
            advantages,
            lr=self.lr,
            epochs=self.epochs,
            batch_size=self.batch_size,
            refresh_advantages=self.refresh_advantages,
            sequence_length=self.sequence_length if self.recurrent else None,
            mode="eager" if varies and not self.batch_size else self.learner,
            max_grad_norm=self.max_grad_norm,
        )

    def schedules(self, learner: EpochLearner | TrustRegionLearner) -> list[Schedule]:
        """Return what the loop changes over the run, such as the learning rate."""
        return self.lr_schedules(learner.optimizer)
