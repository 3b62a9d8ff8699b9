"""The settings and the assembly that all on-policy algorithms share."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal, Self

import torch
from torchrl.objectives import LossModule

from tdrl.algorithms.base import AlgorithmConfig
from tdrl.config.settings import (
    Count,
    CountOrZero,
    Fraction,
    NotNegative,
    OptionalCount,
    Positive,
)
from tdrl.errors import TdrlError, log
from tdrl.learners import EpochLearner, TracedLearner, TrustRegionLearner
from tdrl.learners.team import Team
from tdrl.loops.off_policy import Schedule
from tdrl.loops.rollouts import JoinedBatches, Rollouts, WholeEpisodes
from tdrl.modules import (
    CategoricalActor,
    DistributionActor,
    DistributionSampling,
    Explorer,
    MultiCategoricalActor,
    Networks,
    NormalActor,
    Policy,
)
from tdrl.objectives import Advantages, Constraint, ReturnScale
from tdrl.spaces import Spaces

_STEPS_BETWEEN_EPISODE_COUNTS = 16


@dataclass(frozen=True)
class OnPolicyAgent:
    explorer: Explorer
    learner: EpochLearner | TrustRegionLearner
    rollouts: Rollouts
    constraint: Constraint | None


@dataclass(frozen=True, kw_only=True)
class OnPolicyConfig(AlgorithmConfig):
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
    """Batches of --num-envs envs that make up a rollout. Unset: one per local worker."""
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
        if self.warmup:
            log.info(f"--warmup is ignored: {self.algorithm} learns from its first rollout.")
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
        if self.episodes_per_batch is None:
            return self.steps_per_batch
        return min(self.steps_per_batch, _STEPS_BETWEEN_EPISODE_COUNTS)

    def build(self, spaces: Spaces, own: Networks | None = None) -> OnPolicyAgent:
        plan, constraint = self.blueprint(spaces, own), self.constraint()
        shape, costs = (self.widths, self.activation), 0 if constraint is None else spaces.costs
        actor: DistributionActor
        if spaces.action.kind == "continuous":
            actor = plan.actor(NormalActor, *shape, self.initial_std)
        else:
            actor = plan.actor(
                MultiCategoricalActor if spaces.action.parts else CategoricalActor, *shape
            )
        critic = plan.state_values(*shape, costs=costs, central=self.central_critic).to(self.device)
        policy = Policy(spaces, actor, self.normalize, plan.encoder)
        explorer = Explorer(policy, DistributionSampling()).to(self.device)
        advantages = Advantages(
            critic,
            self.discount,
            self.gae_lambda,
            normalize=self.normalize_advantages,
            constraint=constraint,
            encoder=plan.encoder,
        )
        scale = ReturnScale(self.discount, costs) if self.scale_rewards else None
        gather: JoinedBatches | WholeEpisodes = JoinedBatches(self._batches)
        if self.episodes_per_batch:
            gather = WholeEpisodes(
                self.episodes_per_batch, max(self.batch_size or 0, self.sequence_length)
            )
        rollouts = Rollouts(policy, scale, gather, self.max_policy_lag)
        return OnPolicyAgent(explorer, self.make_learner(actor, advantages), rollouts, constraint)

    def make_learner(
        self, actor: DistributionActor, advantages: Advantages
    ) -> EpochLearner | TrustRegionLearner:
        raise NotImplementedError

    def schedules(self, learner: EpochLearner | TrustRegionLearner) -> list[Schedule]:
        return self.lr_schedules(learner.optimizer)

    def epoch_learner(self, loss: LossModule, advantages: Advantages) -> EpochLearner:
        encoder = advantages.encoder
        parameters = [
            *loss.to(self.device).parameters(),
            *(encoder.parameters() if encoder else ()),
        ]
        optimizer = torch.optim.Adam(parameters, lr=self.lr, eps=1e-5)
        # A trace is of one shape, and whole episodes come in many.
        mode = "eager" if self.episodes_per_batch and not self.batch_size else self.learner
        options = {"transform": encoder and encoder.minibatch, "max_grad_norm": self.max_grad_norm}
        learner = TracedLearner(loss, optimizer, mode=mode, **options)
        length = self.sequence_length if self.recurrent else None
        return EpochLearner(
            learner, advantages, self.epochs, self.batch_size, self.refresh_advantages, length
        )
