"""Distributional DDPG with n-step returns and prioritised replay."""

from dataclasses import dataclass, replace
from typing import Annotated, Any, ClassVar, Literal, Self

from tdrl.algorithms.families import DeterministicConfig, check_dropped
from tdrl.algorithms.off_policy import Agent
from tdrl.algorithms.rules import Task, TaskRules
from tdrl.algorithms.tuning import critic_rules
from tdrl.config.presets import given_settings
from tdrl.config.settings import Count, CountOrZero, Fraction, Range
from tdrl.envs.registry import is_suite_task
from tdrl.errors import TdrlError
from tdrl.modules import Blueprint
from tdrl.objectives import CategoricalValues, D4PGLoss, TruncatedQuantiles
from tdrl.objectives.values import Values
from tdrl.spaces import Spaces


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

    priority_alpha: Fraction = 0.6
    """The exponent of prioritised replay; 0 samples uniformly."""
    critics: Count = 1
    """Members of the critic ensemble."""
    distribution: Literal["categorical", "quantile"] = "quantile"
    """The paper's categorical critic, or TQC's quantile critics, which need no support."""
    atoms: Annotated[int, Range(2)] = 51
    """Of the categorical critic."""
    support: Annotated[tuple[float, float] | None, Range()] = None
    """Its lowest and highest return. Unset: ±150 x action repeat on dm_control, or ±1000."""
    quantiles: Count = 25
    """Per quantile critic."""
    drop_per_critic: CountOrZero = 0
    """Top quantiles dropped from targets."""

    def rules(self, task: Task) -> dict[str, Any]:
        rules = critic_rules(task) | {"noise": "correlated"}
        if self.distribution == "categorical":  # its support is for the env's own values
            del rules["novelty_bonus"], rules["discount"]
        return rules

    def with_spaces(self, spaces: Spaces) -> Self:
        check_dropped(self.drop_per_critic, self.quantiles)
        limit = 150.0 * self.frames_per_decision if is_suite_task(self.env_name) else 1000.0
        support = self.support or (-limit, limit)
        if support[0] >= support[1]:
            raise TdrlError("--support takes the lowest return and then a higher one.")
        scales = self.scale_rewards and self.distribution != "categorical"
        if self.scale_rewards != scales and "scale_rewards" in given_settings(self):
            raise TdrlError("--support is in the env's own units: give --no-scale-rewards.")
        return replace(super().with_spaces(spaces), support=support, scale_rewards=scales)

    def make_agent(self, plan: Blueprint) -> Agent:
        values: Values = TruncatedQuantiles(self.drop_per_critic)
        outputs = self.quantiles
        if self.distribution == "categorical":
            low, high = self.filled("support")
            values, outputs = CategoricalValues(low, high, self.atoms), self.atoms
        actor = self.actor(plan)
        loss = D4PGLoss(actor, self.critic(plan, outputs), values, discount=self.discount)
        noise = self.exploration(plan)
        return self.assemble(plan, actor, loss, noise, actor_every=self.actor_every)
