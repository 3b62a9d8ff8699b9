"""Soft Actor-Critic, with and without cost limits."""

import math
from dataclasses import dataclass, replace
from typing import Annotated, Any, ClassVar, Literal

from torch import nn

from tdrl.agents import Agent
from tdrl.algorithms.constrained import CostLimits
from tdrl.algorithms.corrections import CorrectionRules
from tdrl.algorithms.efficient import EveryFrameRules, GettingUpRules, MoreUpdatesRules
from tdrl.algorithms.families import MaxEntropyConfig
from tdrl.algorithms.many_envs import SACManyEnvs
from tdrl.algorithms.rules import (
    CriticRules,
    EntropyRules,
    RepeatRules,
    TaskRules,
    TunedRules,
    TwinCriticRules,
)
from tdrl.config.rules import RuleGroups, Rules
from tdrl.config.settings import (
    AUTO,
    Count,
    CountOrZero,
    Fraction,
    IfAbsent,
    Inherited,
    Needs,
    Positive,
    Search,
    flag,
)
from tdrl.errors import TdrlError
from tdrl.modules import Blueprint, CategoricalActor, ChoiceSampling, Critic, MixedGaussianActor
from tdrl.objectives import DiscreteSACLoss, MixedSACLoss, ReturnScale, SACLagLoss, SACLoss
from tdrl.objectives.max_entropy import MaxEntropyLoss
from tdrl.objectives.mixed_sac import CHOICE_ENTROPY
from tdrl.spaces import Spaces

_OF_MIXED = Needs(
    "mixed actions and --tune-temperature",
    lambda config, spaces: spaces.action.mixed and config.tune_temperature,
)


class _SoftRules(Rules):
    def applies(self) -> bool:
        return bool(self.config.preset != "paper")

    def target_entropy(self) -> float:
        # With less, some seeds settle on a poor gait; with more, small systems balance poorly.
        return min(-0.25 * self.spaces.action.size, -1.0)


@dataclass(frozen=True, kw_only=True)
class SoftConfig(TaskRules, MaxEntropyConfig):
    """The settings that SAC and SAC-Lag share."""

    paper: ClassVar[dict[str, Any]] = MaxEntropyConfig.paper | TaskRules.paper | {"combine": "min"}
    plain: ClassVar[dict[str, Any]] = {
        "task_rules": False,
        "scale_rewards": False,
        "center_entropy": False,
    }
    RULES: ClassVar[RuleGroups] = (_SoftRules,)

    actor_every: Count = 2
    combine: Literal["min", "mean"] = "mean"
    """How the critics' values become one."""


def _most_entropy(spaces: Spaces) -> float:
    """That of uniform choices."""
    return sum(map(math.log, spaces.action.counts))


class _DiscreteRules(Rules):
    def applies(self) -> bool:
        return not self.spaces.action.low

    @property
    def is_tuned(self) -> bool:
        return self.config.preset != "paper" and not self.config.recurrent

    def target_entropy(self) -> float:
        share = 0.98 if self.config.preset == "paper" else 0.5
        return share * _most_entropy(self.spaces)

    def n_step(self) -> Any:
        return 3 if self.is_tuned else AUTO

    def combine(self) -> Any:
        return "min" if self.is_tuned else AUTO

    def final_lr(self) -> Any:
        return 0.1 if self.is_tuned and self.config.lr_schedule == "constant" else AUTO


@dataclass(frozen=True, kw_only=True)
class SACConfig(SoftConfig):
    """Soft Actor-Critic, for continuous, discrete or mixed actions."""

    algorithm: ClassVar[str] = "sac"
    supports: ClassVar[set[str]] = SoftConfig.supports | {"discrete", "multi-discrete", "mixed"}
    supports |= {"memory", "agents"}
    efficient: ClassVar[dict[str, Any]] = {"actor_every": 3}
    RULES: ClassVar[RuleGroups] = (
        SACManyEnvs,
        CorrectionRules,
        _DiscreteRules,
        GettingUpRules,
        MoreUpdatesRules,
        TwinCriticRules,
        RepeatRules,
        EveryFrameRules,
        CriticRules,
        EntropyRules,
    )

    choice_entropy: Annotated[Fraction, IfAbsent(CHOICE_ENTROPY), _OF_MIXED, Search((0.1, 0.5))] = (
        CHOICE_ENTROPY
    )
    """The target entropy of the choices in a mixed action, as a share of the most it can be."""

    def check(self, spaces: Spaces) -> None:
        super().check(spaces)
        if spaces.action.low:
            return
        if self.correlated_noise:
            raise TdrlError("--correlated-noise is for continuous actions: leave it out.")
        most, choices = _most_entropy(spaces), math.prod(spaces.action.counts)
        for name in ("target_entropy", "final_entropy"):
            if (entropy := getattr(self, name)) is not None and not 0 <= entropy <= most:
                raise TdrlError(
                    f"With {choices} discrete actions, {flag(name)} must be from 0 to {most:.3f}, "
                    f"which is the entropy of a uniform choice; not {entropy}."
                )

    def make_agent(self, plan: Blueprint) -> Agent:
        actor, critic = self.actor(plan), self.critic(plan)
        return self.assemble(plan, actor, self.loss(plan, actor, critic), self.exploration(plan))

    def loss(self, plan: Blueprint, actor: nn.Module, critic: Critic) -> MaxEntropyLoss:
        """Build the loss that suits the env's actions."""
        options: dict[str, Any] = {"combine": self.combine, **self.entropy_options()}
        if plan.spaces.action.parts:
            return MixedSACLoss(actor, critic, choice_entropy=self.choice_entropy, **options)
        kind = DiscreteSACLoss if plan.spaces.action.discrete else SACLoss
        return kind(actor, critic, **options)

    def actor(self, plan: Blueprint) -> Any:
        if plan.spaces.action.discrete:
            return plan.actor(CategoricalActor, self.widths, "relu")
        if plan.spaces.action.parts:
            return plan.actor(MixedGaussianActor, self.widths)
        return super().actor(plan)

    def critic(self, plan: Blueprint, outputs: int = 1, members: int | None = None) -> Critic:
        action = plan.spaces.action
        return super().critic(plan, action.choices if action.discrete else outputs, members)

    def exploration(self, plan: Blueprint) -> nn.Module:
        return ChoiceSampling() if plan.spaces.action.discrete else super().exploration(plan)


class _SACLagRules(TunedRules):
    residual_critics, self_prediction = True, 100.0
    updates_per_step, n_step, lr = 0.5, 3, 5e-4
    cost_critics, cost_combine = 2, "max"  # the actor seeks out costs that are underestimated
    multiplier_hold = 0.1
    # Quick targets and recent data make the cost critic describe the present policy.
    polyak = 0.02

    def recency(self) -> float:
        return 0.0 if self.config.priority_alpha else 4.0

    def hidden(self) -> Any:
        return (128, 128) if self.spaces.action.size <= 2 else AUTO

    def critic_hidden(self) -> Any:
        return (96, 96, 96) if self.config.hidden == self.hidden() else AUTO

    def discount(self) -> float:
        return self.per_decision(0.994)

    def final_lr(self) -> float:
        return 0.1 if self.config.lr_schedule == "constant" else 1.0

    def temperature(self) -> Any:
        return 0.02 if self.config.tune_temperature else AUTO

    def target_entropy(self) -> float:
        return -2.5 * self.spaces.action.size

    def final_entropy(self) -> float | None:
        is_tuned = self.config.target_entropy == self.target_entropy()
        return -5.0 * self.spaces.action.size if is_tuned else None

    def multiplier_gains(self) -> Any:
        return (0.5, 0.06, 0.0) if self.config.multiplier == "pid" else AUTO


@dataclass(frozen=True, kw_only=True)
class SACLagConfig(CostLimits, SoftConfig):
    """SAC under limits on an episode's costs, for continuous actions."""

    algorithm: ClassVar[str] = "sac-lag"
    paper: ClassVar[dict[str, Any]] = SoftConfig.paper | CostLimits.paper
    paper["updates_per_step"] = 1.0
    RULES: ClassVar[RuleGroups] = (
        SACManyEnvs,
        CorrectionRules,
        _SACLagRules,
    )

    steps: Count = 300_000
    eval_every: CountOrZero = 50_000
    updates_per_step: Positive = 0.25
    cost_critics: Annotated[Count, Inherited.CRITICS] = 1
    """Members of the cost critic."""
    cost_combine: Annotated[Literal["max", "mean"], IfAbsent("mean")] = "mean"
    """How their values become one target."""

    def multiplier_scale(self) -> ReturnScale | None:
        return ReturnScale(self.discount, len(self.cost_limit)) if self.preset != "paper" else None

    def make_agent(self, plan: Blueprint) -> Agent:
        actor, constraint = self.actor(plan), self.constraint()
        shape = {"members": self.cost_critics, "outputs": plan.spaces.costs}
        layers = {"layer_norm": self.layer_norm, "residual": self.residual_critics}
        costs = plan.critic(self.critic_widths, **shape, **layers)
        options: dict[str, Any] = {"combine": self.combine, "cost_combine": self.cost_combine}
        options |= self.entropy_options()
        loss = SACLagLoss(actor, self.critic(plan), costs, constraint, **options)
        agent = self.assemble(plan, actor, loss, self.exploration(plan))
        return replace(agent, constraint=constraint)
