"""The settings and the assembly that all on-policy algorithms share."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal

import torch
from torch import nn
from torchrl.objectives import LossModule

from tdrl import builders
from tdrl.agents import Agent, JoinedBatches, Rollouts, WholeEpisodes
from tdrl.algorithms.base import OF_AGENTS, AlgorithmConfig
from tdrl.algorithms.capacity import default_capacity
from tdrl.config.rules import RuleGroups, Rules
from tdrl.config.settings import (
    AUTO,
    Count,
    CountOrZero,
    Fraction,
    Inherited,
    Needs,
    NotNegative,
    OptionalCount,
    Positive,
    Search,
    needs,
)
from tdrl.errors import TdrlError
from tdrl.learners import EpochLearner, TracedLearner, TrustRegionLearner
from tdrl.learners.team import Team
from tdrl.modules import (
    Blueprint,
    DistributionActor,
    DistributionSampling,
    Explorer,
    Policy,
)
from tdrl.objectives import Advantages, ReturnScale
from tdrl.spaces import Spaces

_STEPS_BETWEEN_EPISODE_COUNTS = 16
_OF_CONTINUOUS = Needs("continuous actions", lambda _, spaces: spaces.action.low)
_OF_WORKERS = Needs("--workers or --broker", lambda config, _: config.distributed)


class _OnPolicyRules(Rules):
    def hidden(self) -> tuple[int, ...]:
        dimensions = self.spaces.observation_size + self.spaces.action.size
        return (64, 64) if dimensions <= 100 else (256, 256)

    def batches_per_rollout(self) -> int:
        return int(max(self.config.workers, 1))

    def capacity(self) -> int:
        return default_capacity(self.config, self.spaces)


@dataclass(frozen=True, kw_only=True)
class OnPolicyConfig(AlgorithmConfig):
    """The settings of an on-policy algorithm. A subclass adds its own, and a `make_learner`."""

    supports: ClassVar[set[str]] = AlgorithmConfig.supports | {"discrete", "multi-discrete"}
    supports |= {"mixed"}
    default_env: ClassVar[str] = "Hopper-v5"
    paper: ClassVar[dict[str, Any]] = {
        "hidden": (64, 64),
        "activation": "tanh",
        "initial_std": 1.0,
        "refresh_advantages": False,
    }
    RULES: ClassVar[RuleGroups] = (_OnPolicyRules,)

    capacity: Annotated[Count, needs("record")] = AUTO
    steps: Count = 1_000_000
    num_envs: Count = 16
    eval_every: CountOrZero = 100_000
    checkpoint_every: CountOrZero = 100_000
    lr_schedule: Literal["constant", "linear", "cosine"] = "linear"
    steps_per_batch: Count = 128
    """Decisions per env in a rollout."""
    episodes_per_batch: OptionalCount = None
    """Learn from this many whole episodes at a time, in place of rollouts of a fixed length."""
    batches_per_rollout: Count = AUTO
    """Batches of --num-envs envs that a rollout has at least. Auto: one per local worker."""
    max_policy_lag: Annotated[CountOrZero, _OF_WORKERS] = 2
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
    scale_rewards: Annotated[bool, Inherited.CRITICS] = True
    """Divide rewards by the running deviation of their discounted sum."""
    entropy_weight: Annotated[NotNegative, Search((0.0, 0.003, 0.02))] = 0.0
    """Of the entropy bonus."""
    activation: Annotated[Literal["tanh", "relu"], Inherited.POLICY] = "tanh"
    """Of the hidden layers."""
    initial_std: Annotated[Positive, Inherited.POLICY, _OF_CONTINUOUS, Search(times=(0.5, 2))] = 0.5
    """Of continuous actions at the start, in units of half the action range."""
    squash_mean: Annotated[bool, Inherited.POLICY] = False
    """Pass the mean of continuous actions through tanh, as off-policy actors do."""
    central_critic: Annotated[bool, Inherited.CRITICS, OF_AGENTS] = True
    """With several agents, the critic sees what all of them observe."""
    record: bool = False
    """Keep every step in the run's buffer, for off-policy and offline runs to reuse."""
    warmup: Annotated[CountOrZero, Needs("an off-policy algorithm", lambda *_: False)] = 0
    """Not used: an on-policy algorithm learns from its first rollout."""

    def check(self, spaces: Spaces) -> None:
        super().check(spaces)
        rollout = self.num_envs * self.steps_per_batch * self.batches_per_rollout
        needed = max(self.batch_size or 1, 2 if self.normalize_advantages else 1)
        if self.episodes_per_batch is None and rollout < needed:
            use = "--batch-size" if needed == self.batch_size else "normalising advantages, which"
            raise TdrlError(
                f"A rollout of --num-envs {self.num_envs} times --steps-per-batch "
                f"{self.steps_per_batch} has {rollout} steps: too few for {use} "
                f"{'' if needed == self.batch_size else 'takes '}{needed}."
            )
        varies = (self.episodes_per_batch or self.broker) and not self.batch_size
        if varies and self.precision == "bfloat16":
            raise TdrlError(
                "Rollouts that vary in length are not compiled without --batch-size, so "
                "--precision bfloat16 has no effect. Give --precision float32."
            )
        in_sequences = self.recurrent and not self.episodes_per_batch
        if in_sequences and self.steps_per_batch % self.sequence_length:
            raise TdrlError("--steps-per-batch must be a multiple of --sequence-length.")
        if Team.current.size > 1 and (self.episodes_per_batch or self.distributed):
            raise TdrlError(
                "Several on-policy learners must all update at the same moments, which rules out "
                "--episodes-per-batch and workers."
            )

    @property
    def steps_per_collection(self) -> int:
        if self.episodes_per_batch is None:
            return self.steps_per_batch
        return min(self.steps_per_batch, _STEPS_BETWEEN_EPISODE_COUNTS)

    def make_agent(self, plan: Blueprint) -> Agent:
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
        if self.learner == "compiled":
            advantages.use_compiler()
        gather: WholeEpisodes | JoinedBatches
        gather = JoinedBatches(self.batches_per_rollout, shared=plan.spaces.images)
        if self.episodes_per_batch:
            min_steps = max(self.batch_size or 0, self.sequence_length)
            gather = WholeEpisodes(self.episodes_per_batch, min_steps)
        scale = ReturnScale(self.discount, costs) if self.scale_rewards else None
        rollouts = Rollouts(policy, scale, gather, self.max_policy_lag)
        learner = self.make_learner(actor, advantages)
        return self.complete(Agent(explorer, learner, constraint, rollouts=rollouts), plan.spaces)

    def make_optimizer(
        self, parameters: list[nn.Parameter]
    ) -> torch.optim.Optimizer | Sequence[torch.optim.Optimizer]:
        return torch.optim.Adam(parameters, lr=self.lr, eps=1e-5)

    def make_learner(
        self, actor: DistributionActor, advantages: Advantages
    ) -> EpochLearner | TrustRegionLearner:
        """Build the loss of `actor` and of `advantages.critic`, and its learner."""
        raise NotImplementedError

    def epoch_learner(self, loss: LossModule, advantages: Advantages) -> EpochLearner:
        """Build the learner that makes passes over each rollout. It trains the encoder too."""
        # A trace is of one shape. Whole episodes come in many, and remote workers come and go.
        varies = self.episodes_per_batch or self.broker
        loss, encoder = loss.to(self.device), advantages.encoder
        learner = TracedLearner(
            loss,
            self.make_optimizer([*loss.parameters(), *(encoder.parameters() if encoder else ())]),
            transform=encoder and encoder.minibatch,
            mode="eager" if varies and not self.batch_size else self.learner,
            precision=self.precision,
            max_grad_norm=self.max_grad_norm,
        )
        length = self.sequence_length if self.recurrent else None
        return EpochLearner(
            learner, advantages, self.epochs, self.batch_size, self.refresh_advantages, length
        )
