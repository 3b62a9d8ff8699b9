"""Distributional DDPG with n-step returns and prioritised replay."""

from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal

from tdrl.agents import Agent
from tdrl.algorithms.corrections import CorrectionRules
from tdrl.algorithms.families import DeterministicConfig, check_dropped
from tdrl.algorithms.rules import CorrelatedNoiseRules, CriticRules, RepeatRules, TaskRules
from tdrl.config.rules import RuleGroups, Rules
from tdrl.config.settings import AUTO, Count, CountOrZero, Fraction, Inherited, Needs, Range
from tdrl.envs.building.registry import is_suite_task
from tdrl.errors import TdrlError
from tdrl.modules import Blueprint
from tdrl.objectives import CategoricalValues, D4PGLoss, TruncatedQuantiles
from tdrl.objectives.values import Values
from tdrl.spaces import Spaces

_OF_CATEGORICAL = Needs("--distribution categorical", lambda c, _: c.distribution == "categorical")
_OF_QUANTILES = Needs("--distribution quantile", lambda c, _: c.distribution == "quantile")


class _D4PGRules(Rules):
    """A categorical critic's support is in the env's own units, and for the usual discount."""

    def support(self) -> tuple[float, float]:
        config = self.config
        limit = 150.0 * config.frames_per_decision if is_suite_task(config.env_name) else 1000.0
        return -limit, limit

    def scale_rewards(self) -> Any:
        return False if self.config.distribution == "categorical" else AUTO

    def discount(self) -> Any:
        is_categorical = self.config.distribution == "categorical"
        return self.config.without_rules("discount") if is_categorical else AUTO


@dataclass(frozen=True, kw_only=True)
class D4PGConfig(TaskRules, DeterministicConfig):
    """D4PG: DDPG with a distributional critic, for continuous actions."""

    algorithm: ClassVar[str] = "d4pg"
    paper: ClassVar[dict[str, Any]] = DeterministicConfig.paper | {
        **TaskRules.paper,
        "distribution": "categorical",
        "n_step": 5,
        "noise_std": 0.2,
        "hard_update_every": 100,
        "actor_every": 1,
    }
    RULES: ClassVar[RuleGroups] = (
        CorrectionRules,
        _D4PGRules,
        RepeatRules,
        CriticRules,
        CorrelatedNoiseRules,
    )

    priority_alpha: Fraction = 0.6
    """The exponent of prioritised replay; 0 samples uniformly."""
    critics: Count = 1
    """Members of the critic ensemble."""
    distribution: Annotated[Literal["categorical", "quantile"], Inherited.CRITICS] = "quantile"
    """The paper's categorical critic, or TQC's quantile critics, which need no support."""
    atoms: Annotated[int, Range(2), Inherited.CRITICS, _OF_CATEGORICAL] = 51
    """Of the categorical critic."""
    support: Annotated[tuple[float, float], Range(), Inherited.CRITICS, _OF_CATEGORICAL] = AUTO
    """Its lowest and highest return. Auto: ±150 x action repeat on dm_control, or ±1000."""
    quantiles: Annotated[Count, Inherited.CRITICS, _OF_QUANTILES] = 25
    """Per quantile critic."""
    drop_per_critic: Annotated[CountOrZero, _OF_QUANTILES] = 0
    """Top quantiles dropped from targets."""

    def check(self, spaces: Spaces) -> None:
        super().check(spaces)
        check_dropped(self.drop_per_critic, self.quantiles)
        if self.support[0] >= self.support[1]:
            raise TdrlError("--support takes the lowest return and then a higher one.")
        if self.scale_rewards and self.distribution == "categorical":
            raise TdrlError("--support is in the env's own units: give --no-scale-rewards.")

    def make_agent(self, plan: Blueprint) -> Agent:
        values: Values = TruncatedQuantiles(self.drop_per_critic)
        outputs = self.quantiles
        if self.distribution == "categorical":
            low, high = self.filled("support")
            values, outputs = CategoricalValues(low, high, self.atoms), self.atoms
        actor = self.actor(plan)
        loss = D4PGLoss(actor, self.critic(plan, outputs), values, discount=self.discount)
        return self.assemble(plan, actor, loss, self.exploration(plan))
