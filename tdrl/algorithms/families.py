"""Settings shared within a family of algorithms."""

from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal

from torch import nn

from tdrl import builders
from tdrl.agents import Agent
from tdrl.algorithms.off_policy import OffPolicyConfig
from tdrl.config.rules import RuleGroups, Rules
from tdrl.config.settings import (
    AUTO,
    Count,
    CountOrZero,
    Fraction,
    IfAbsent,
    Inherited,
    Needs,
    NotNegative,
    Number,
    OptionalNumber,
    Positive,
    Range,
    Search,
    needs,
)
from tdrl.errors import TdrlError
from tdrl.modules import (
    Blueprint,
    CorrelatedNoise,
    Critic,
    DeterministicActor,
    GaussianActor,
    GaussianNoise,
    OrnsteinUhlenbeckNoise,
    PolicySampling,
)
from tdrl.objectives.max_entropy import EntropyOptions
from tdrl.protocols import Schedule
from tdrl.spaces import Spaces


@dataclass(frozen=True, kw_only=True)
class ActorCriticConfig(OffPolicyConfig):
    """The settings of an algorithm with an actor and an ensemble of critics."""

    paper: ClassVar[dict[str, Any]] = OffPolicyConfig.paper | {"layer_norm": False}

    scale_rewards: bool = True
    critics: Annotated[Count, Inherited.CRITICS] = 2
    """Members of the critic ensemble."""
    critic_hidden: Annotated[tuple[int, ...] | None, Range(1), Inherited.CRITICS] = None
    """The critics' layer widths, if they differ from --hidden."""
    layer_norm: Annotated[bool, Inherited.CRITICS] = True
    """LayerNorm in the critics."""
    residual_critics: Annotated[bool, Inherited.CRITICS] = False
    """Add each hidden layer of the critics to the one before, and give them one more by default."""
    self_prediction: Annotated[NotNegative, IfAbsent(0.0), Inherited.CRITICS] = 0.0
    """The weight with which tdrl's own critics also learn to predict their next hidden layer."""
    dynamics_weight: Annotated[NotNegative, IfAbsent(0.0), Inherited.CRITICS] = 0.0
    """The weight with which they also learn to predict the observation's change."""
    actor_every: Count = 1
    """Critic updates per actor update."""

    @property
    def critic_widths(self) -> tuple[int, ...]:
        """The widths of the critics' hidden layers."""
        if self.critic_hidden:
            return self.critic_hidden
        return (*self.widths, *self.widths[-1:]) if self.residual_critics else self.widths

    def delays(self) -> dict[str, int]:
        return {"actor_every": self.actor_every, "target_every": 1}

    def critic(self, plan: Blueprint, outputs: int = 1, members: int | None = None) -> Critic:
        """Build the critics, with `outputs` each; `members` of them if that is given."""
        if plan.own.critics:
            return plan.own_critic(plan.own.critics, outputs)
        return plan.critic(
            self.critic_widths,
            self.dynamics_weight,
            self.self_prediction,
            members=members or self.filled("critics"),
            outputs=outputs,
            layer_norm=self.layer_norm,
            residual=self.residual_critics,
        )


class _MaxEntropyRules(Rules):
    def temperature(self) -> float:
        if self.config.preset != "paper":
            return 0.05
        return 1.0 if self.config.tune_temperature else 0.2

    def target_entropy(self) -> float:
        return (-1.0 if self.config.preset == "paper" else -0.5) * self.spaces.action.size


@dataclass(frozen=True, kw_only=True)
class MaxEntropyConfig(ActorCriticConfig):
    """The settings of an algorithm with a Gaussian actor and an entropy bonus."""

    paper: ClassVar[dict[str, Any]] = ActorCriticConfig.paper | {
        "actor_every": 1,
        "center_entropy": False,
    }
    RULES: ClassVar[RuleGroups] = (_MaxEntropyRules,)

    temperature: Number = AUTO
    """The entropy bonus's weight, or its first value if it is tuned."""
    tune_temperature: bool = True
    """Adjust the temperature towards --target-entropy."""
    target_entropy: Annotated[Number, needs("tune_temperature")] = AUTO
    """What the temperature is tuned towards. Auto: it follows from the action dimension."""
    final_entropy: Annotated[
        OptionalNumber, needs("tune_temperature"), Search(times=(0.5, 2, 3))
    ] = None
    """What the target entropy moves to over --anneal-steps. With none, it stays."""
    min_temperature: Annotated[NotNegative, needs("tune_temperature")] = 0.0
    """Tuning lowers the temperature no further than about this."""
    center_entropy: Annotated[bool, IfAbsent(False)] = True
    """Give the entropy bonus a mean of 0, so that it does not pay for putting off an ending."""
    correlated_noise: bool = False
    """Collect with the actor's own noise, but correlated in time."""

    def check(self, spaces: Spaces) -> None:
        super().check(spaces)
        if self.temperature < 0 or (self.temperature == 0 and self.tune_temperature):
            raise TdrlError("--temperature must be above 0, or 0 with --no-tune-temperature.")

    def actor(self, plan: Blueprint) -> Any:
        """Build the actor."""
        return plan.actor(GaussianActor, self.widths)

    def exploration(self, plan: Blueprint) -> nn.Module:
        """Build the strategy that collects."""
        return CorrelatedNoise() if self.correlated_noise else PolicySampling()

    def entropy_options(self) -> EntropyOptions:
        """Return the arguments that the losses of this family share."""
        return {
            "discount": self.discount,
            "temperature": self.filled("temperature"),
            "tune_temperature": self.tune_temperature,
            "target_entropy": self.filled("target_entropy"),
            "center_entropy": self.center_entropy,
            "min_temperature": self.min_temperature,
        }

    def agent_schedules(self, agent: Agent) -> list[Schedule]:
        entropy = builders.annealing_schedules(
            agent.learner, final_entropy=self.final_entropy, span=self.anneal_span
        )
        return [*super().agent_schedules(agent), *entropy]


class _SampleEfficientRules(Rules):
    def warmup(self) -> int:
        # So many updates commit to whatever the first data shows, so a larger env needs more of it.
        dimensions = self.spaces.observation_size + self.spaces.action.size
        return min(max(200 * dimensions, 1_000), 5_000)


@dataclass(frozen=True, kw_only=True)
class SampleEfficientConfig(MaxEntropyConfig):
    """The settings of an algorithm that makes many updates per step, for runs of few steps."""

    paper: ClassVar[dict[str, Any]] = MaxEntropyConfig.paper | {
        "warmup": 5_000,
        "updates_per_step": 20.0,
    }
    RULES: ClassVar[RuleGroups] = (_SampleEfficientRules,)

    eval_every: CountOrZero = 2_500
    num_envs: Count = 1
    actor_every: Count = 2
    warmup: CountOrZero = AUTO
    """Frames of random actions first. Auto: 200 per dimension, from 1,000 to 5,000."""


@dataclass(frozen=True, kw_only=True)
class DeterministicConfig(ActorCriticConfig):
    """The settings of an algorithm with a deterministic actor, which explores by noise."""

    paper: ClassVar[dict[str, Any]] = ActorCriticConfig.paper | {"noise_std": 0.1}

    noise: Literal["gaussian", "ou", "correlated"] = "gaussian"
    """Exploration noise: independent, Ornstein-Uhlenbeck, or correlated over many time scales."""
    noise_std: Annotated[NotNegative, Search(times=(0.25, 0.5, 2))] = 0.2
    """In units of half the action range."""
    noise_theta: Annotated[
        Fraction, Needs("--noise ou", lambda config, _: config.noise == "ou")
    ] = 0.15
    """How fast Ornstein-Uhlenbeck noise returns to 0."""

    def actor(self, plan: Blueprint) -> DeterministicActor:
        """Build the actor."""
        return plan.actor(DeterministicActor, self.widths)

    def exploration(self, plan: Blueprint) -> nn.Module:
        """Build the exploration noise."""
        if self.noise == "gaussian":
            return GaussianNoise(self.noise_std)
        if self.noise == "correlated":
            return CorrelatedNoise(self.noise_std)
        shape = (self.num_envs, plan.spaces.action.size)
        return OrnsteinUhlenbeckNoise(shape, self.noise_std, self.noise_theta)


@dataclass(frozen=True, kw_only=True)
class SmoothedTargets:
    """The settings that TD3 and TD3+BC share."""

    actor_every: Count = 2
    """Critic updates per update of the actor and the targets."""
    target_noise: NotNegative = 0.2
    """Noise on the target action, in units of half the action range."""
    target_noise_clip: NotNegative = 0.5
    """The most that this noise can be."""

    def smoothing(self) -> dict[str, Any]:
        """Return the loss's arguments for its discount and its target noise."""
        names = ("discount", "target_noise", "target_noise_clip")
        return {name: getattr(self, name) for name in names}

    def delays(self) -> dict[str, int]:
        """Return the updates between two of the actor, and between two of the target networks."""
        return {"actor_every": self.actor_every, "target_every": self.actor_every}


_OF_COLLECTING = Needs("an algorithm that collects", lambda *_: False)


class _OfflineRules(Rules):
    def capacity(self) -> Any:
        return self.task.earlier_rows or AUTO


@dataclass(frozen=True, kw_only=True)
class OfflineConfig(ActorCriticConfig):
    """Nothing is collected: --buffer is all the data, and steps count updates."""

    offline: ClassVar[bool] = True
    paper: ClassVar[dict[str, Any]] = {
        name: value
        for name, value in (ActorCriticConfig.paper | {"normalize": True}).items()
        if name not in ("action_repeat", "warmup", "steps_per_batch")  # the data decides
    }
    RULES: ClassVar[RuleGroups] = (_OfflineRules,)

    warmup: Annotated[CountOrZero, _OF_COLLECTING] = 0
    """Not used offline."""
    updates_per_step: Annotated[Positive, _OF_COLLECTING] = 1.0
    """Not used offline."""
    steps_per_batch: Count = 50
    """Updates sampled for at once."""

    @property
    def frames_per_decision(self) -> int:
        return 1

    def check(self, spaces: Spaces) -> None:
        super().check(spaces)
        if self.distributed:
            raise TdrlError("An offline run collects nothing, so workers do not apply.")


def check_dropped(drop_per_critic: int, quantiles: int) -> None:
    """Refuse to drop all of a critic's quantiles."""
    if drop_per_critic >= quantiles:
        raise TdrlError(f"--drop-per-critic must be below the {quantiles} quantiles of a critic.")


def check_subset(subset: int | None, critics: int) -> None:
    """Refuse a subset that is larger than the ensemble."""
    if subset is not None and subset > critics:
        raise TdrlError(f"--subset {subset} cannot be drawn from --critics {critics}.")
