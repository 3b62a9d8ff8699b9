"""Settings shared within a family of algorithms."""

from dataclasses import dataclass, replace
from typing import Annotated, Any, ClassVar, Literal, Self

from torch import nn

from tdrl import builders
from tdrl.algorithms.off_policy import OffPolicyConfig
from tdrl.buffers import EpisodicBuffer
from tdrl.buffers.transfer import room_for
from tdrl.config.settings import (
    Count,
    CountOrZero,
    Fraction,
    IfAbsent,
    NotNegative,
    OptionalCountOrZero,
    OptionalNumber,
    Widths,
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
from tdrl.spaces import Spaces


@dataclass(frozen=True, kw_only=True)
class ActorCriticConfig(OffPolicyConfig):
    """The settings of an algorithm with an actor and an ensemble of critics."""

    paper: ClassVar[dict[str, Any]] = OffPolicyConfig.paper | {"layer_norm": False}

    scale_rewards: bool = True
    critics: Count = 2
    """Members of the critic ensemble."""
    critic_hidden: Widths = None
    """The critics' layer widths, if they differ from --hidden."""
    layer_norm: bool = True
    """LayerNorm in the critics."""
    residual_critics: bool = False
    """Add each hidden layer of the critics to the one before, and give them one more by default."""
    dynamics_weight: Annotated[NotNegative, IfAbsent(0.0)] = 0.0
    """The weight with which tdrl's own critics also learn to predict the observation's change."""
    actor_every: Count = 1
    """Critic updates per actor update."""

    @property
    def critic_widths(self) -> tuple[int, ...]:
        """The widths of the critics' hidden layers."""
        return self.critic_hidden or self.widths + self.widths[-1:] * self.residual_critics

    def critic(self, plan: Blueprint, outputs: int = 1, members: int | None = None) -> Critic:
        """Build the critics, with `outputs` each; `members` of them if that is given."""
        if plan.own.critics:
            check_subset(getattr(self, "subset", None), len(plan.own.critics))
        shape = {"members": members or self.critics, "outputs": outputs}
        layers: dict[str, Any] = {"layer_norm": self.layer_norm, "residual": self.residual_critics}
        layers |= {"dynamics_weight": self.dynamics_weight} if self.dynamics_weight else {}
        return builders.make_critic(plan, self.critic_widths, **shape, **layers)


@dataclass(frozen=True, kw_only=True)
class MaxEntropyConfig(ActorCriticConfig):
    """The settings of an algorithm with a Gaussian actor and an entropy bonus."""

    paper: ClassVar[dict[str, Any]] = ActorCriticConfig.paper | {
        "actor_every": 1,
        "center_entropy": False,
    }

    temperature: OptionalNumber = None
    """The entropy bonus's weight, or its first value. Unset: 0.05; for paper 1, or 0.2 if fixed."""
    tune_temperature: bool = True
    """Adjust the temperature towards --target-entropy."""
    target_entropy: OptionalNumber = None
    """Unset, it follows from the action dimension; for paper, it is minus that."""
    final_entropy: OptionalNumber = None
    """What the target entropy moves to over --anneal-steps. Unset: it stays."""
    min_temperature: NotNegative = 0.0
    """Tuning lowers the temperature no further than about this."""
    center_entropy: Annotated[bool, IfAbsent(False)] = True
    """Give the entropy bonus a mean of 0, so that it does not pay for putting off an ending."""
    correlated_noise: bool = False
    """Collect with the actor's own noise, but correlated in time."""

    def with_spaces(self, spaces: Spaces) -> Self:
        paper, temperature, entropy = self.preset == "paper", self.temperature, self.target_entropy
        if temperature is None:
            temperature = (1.0 if self.tune_temperature else 0.2) if paper else 0.05
        if temperature < 0 or (temperature == 0 and self.tune_temperature):
            raise TdrlError("--temperature must be above 0, or 0 with --no-tune-temperature.")
        if entropy is None:
            entropy = -float(spaces.action.size) if paper else self.fast_entropy(spaces.action.size)
        return replace(super().with_spaces(spaces), temperature=temperature, target_entropy=entropy)

    def fast_entropy(self, dimensions: int) -> float:
        """Return the `fast` preset's target entropy for so many action dimensions."""
        return -0.5 * dimensions

    def actor(self, plan: Blueprint) -> GaussianActor:
        """Build the actor."""
        return plan.actor(GaussianActor, self.widths)

    def exploration(self, plan: Blueprint) -> nn.Module:
        """Build the strategy that collects."""
        return CorrelatedNoise() if self.correlated_noise else PolicySampling()

    def loss_options(self) -> EntropyOptions:
        """Return `entropy_options`, and the arguments that only tdrl's own losses take."""
        return {
            **self.entropy_options(),
            "center_entropy": self.center_entropy,
            "min_temperature": self.min_temperature,
        }

    def entropy_options(self) -> EntropyOptions:
        """Return the arguments that the losses of this family share."""
        return {
            "discount": self.discount,
            "temperature": self.filled("temperature"),
            "tune_temperature": self.tune_temperature,
            "target_entropy": self.filled("target_entropy"),
        }


@dataclass(frozen=True, kw_only=True)
class SampleEfficientConfig(MaxEntropyConfig):
    """The settings of an algorithm that makes many updates per step, for runs of few steps."""

    paper: ClassVar[dict[str, Any]] = MaxEntropyConfig.paper | {
        "warmup": 5_000,
        "updates_per_step": 20.0,
    }

    eval_every: CountOrZero = 2_500
    num_envs: Count = 1
    actor_every: Count = 2
    warmup: OptionalCountOrZero = None
    """Frames of random actions first. Unset: 200 per dimension, from 1,000 to 5,000."""

    def with_spaces(self, spaces: Spaces) -> Self:
        # So many updates commit to whatever the first data shows, so a larger env needs more of it.
        frames = min(max(200 * (spaces.observation_size + spaces.action.size), 1_000), 5_000)
        warmup = frames if self.warmup is None else self.warmup
        return replace(super().with_spaces(spaces), warmup=warmup)


@dataclass(frozen=True, kw_only=True)
class DeterministicConfig(ActorCriticConfig):
    """The settings of an algorithm with a deterministic actor, which explores by noise."""

    paper: ClassVar[dict[str, Any]] = ActorCriticConfig.paper | {"noise_std": 0.1}

    noise: Literal["gaussian", "ou", "correlated"] = "gaussian"
    """Exploration noise: independent, Ornstein-Uhlenbeck, or correlated over many time scales."""
    noise_std: NotNegative = 0.2
    """In units of half the action range."""
    noise_theta: Fraction = 0.15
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
        """Return the arguments of `assemble` that delay the actor and the targets."""
        return {"actor_every": self.actor_every, "target_every": self.actor_every}


@dataclass(frozen=True, kw_only=True)
class OfflineConfig(ActorCriticConfig):
    """Nothing is collected: --buffer is all the data, and steps count updates."""

    offline: ClassVar[bool] = True
    paper: ClassVar[dict[str, Any]] = {
        name: value
        for name, value in (ActorCriticConfig.paper | {"normalize": True}).items()
        if name not in ("action_repeat", "warmup", "steps_per_batch")  # the data decides
    }

    warmup: OptionalCountOrZero = 0
    """Not used offline."""
    steps_per_batch: Count = 50
    """Updates sampled for at once."""

    @property
    def frames_per_decision(self) -> int:
        return 1

    def with_env(self) -> Self:
        if not self.buffers:
            raise TdrlError(f"{self.algorithm} learns from earlier data: give --buffer DIR.")
        if self.warmup or self.updates_per_step != 1 or self.distributed:
            raise TdrlError(
                "--warmup, --updates-per-step and workers do not apply to an offline run."
            )
        config = super().with_env()
        if self.resume is not None:
            return config
        data = [EpisodicBuffer.open(path) for path in config.buffers]
        if not any(map(len, data)):
            raise TdrlError(f"{data[0].path} is empty, so there is nothing to learn from.")
        return replace(config, capacity=self.capacity or sum(map(room_for, data)))


def check_dropped(drop_per_critic: int, quantiles: int) -> None:
    """Refuse to drop all of a critic's quantiles."""
    if drop_per_critic >= quantiles:
        raise TdrlError(f"--drop-per-critic must be below the {quantiles} quantiles of a critic.")


def check_subset(subset: int | None, critics: int) -> None:
    """Refuse a subset that is larger than the ensemble."""
    if subset is not None and subset > critics:
        raise TdrlError(f"--subset {subset} cannot be drawn from --critics {critics}.")
