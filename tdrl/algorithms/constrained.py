"""The settings that turn an algorithm into its Lagrangian version."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal

from tdrl.config.rules import RuleGroups, Rules
from tdrl.config.settings import AUTO, Count, Fraction, IfAbsent, Range
from tdrl.envs.simulators.safety import SAFETY_TASKS
from tdrl.errors import TdrlError
from tdrl.objectives import Constraint, ReturnScale
from tdrl.spaces import Spaces

if TYPE_CHECKING:
    from tdrl.algorithms.base import AlgorithmConfig as _Config
else:  # inherited fields would replace the defaults of the algorithm that this is mixed into
    _Config = object

_GAINS = {
    ("fast", "pid"): (1.0, 0.1, 0.5),
    ("fast", "ascent"): (0.0, 0.05, 0.0),
    ("paper", "pid"): (0.1, 0.01, 0.01),
    ("paper", "ascent"): (0.0, 0.035, 0.0),
}


class _CostRules(Rules):
    def action_repeat(self) -> Any:
        # Safety-Gymnasium's robots need seconds to get anywhere, in steps of 20 ms or so.
        return 4 if self.config.task_rules and self.config.env_name in SAFETY_TASKS else AUTO

    def multiplier_gains(self) -> tuple[float, float, float]:
        return _GAINS["paper" if self.config.preset == "paper" else "fast", self.config.multiplier]

    def multiplier_period(self) -> int:
        return int(max(self.config.steps // 100, 1))


@dataclass(frozen=True, kw_only=True)
class CostLimits(_Config):
    """The settings of cost limits. List it first among a config's bases."""

    default_env: ClassVar[str] = "SafetyPointCircle1-v0"
    paper: ClassVar[dict[str, Any]] = {
        "multiplier": "ascent",
        "multiplier_period": 20_000,
        "cost_margin": 0.0,
    }
    RULES: ClassVar[RuleGroups] = (_CostRules,)

    cost_limit: Annotated[tuple[float, ...], Range()] = (25.0,)
    """The most that an episode may cost on average; one limit per cost."""
    cost_margin: Fraction = 0.1
    """Aim this share below the limit, since the cost swings around its aim."""
    multiplier: Literal["pid", "ascent"] = "pid"
    """How the Lagrange multipliers follow the measured cost."""
    multiplier_gains: Annotated[tuple[float, float, float], Range(0)] = AUTO
    """Proportional, integral and derivative. Auto: they follow from --multiplier."""
    multiplier_period: Count = AUTO
    """The frames that the gains take as their unit of time. Auto: a hundredth of --steps."""
    multiplier_hold: Annotated[Fraction, IfAbsent(0.0)] = 0.0
    """The last share of --steps in which the multipliers do not fall."""

    def check(self, spaces: Spaces) -> None:
        super().check(spaces)
        if not spaces.costs:
            raise TdrlError(
                f"{self.env_name} gives no costs, so {self.algorithm} has nothing to limit. Use "
                f"{self.algorithm.removesuffix('-lag')}, or have step() give a cost as a sixth "
                'value or as info["cost"]. If it does so rarely, give the env a `num_costs`.'
            )
        if len(self.cost_limit) != spaces.costs:
            raise TdrlError(
                f"--cost-limit takes one limit per cost: {self.env_name} has {spaces.costs}, and "
                f"{len(self.cost_limit)} were given."
            )

    def constraint(self) -> Constraint:
        hold = self.multiplier_hold
        return Constraint(
            self.cost_limit,
            self.filled("multiplier_gains"),
            self.filled("multiplier_period"),
            margin=self.cost_margin,
            hold_from=(1 - hold) * self.steps if hold else math.inf,
            # The published PID gains are per unit of cost.
            relative=(self.preset, self.multiplier) != ("paper", "pid"),
            scale=self.multiplier_scale(),
            device=self.device,
        )

    def multiplier_scale(self) -> ReturnScale | None:
        """Build what measures rewards and costs for the multipliers, if they need it."""
        return None
