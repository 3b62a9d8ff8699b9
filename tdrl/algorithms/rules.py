"""The rules by which the tuned presets suit their settings to a task."""

import math
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar

from tdrl.config.rules import Rules
from tdrl.config.settings import AUTO, IfAbsent
from tdrl.envs.building.registry import is_suite_task
from tdrl.spaces import Spaces

_SHORTEST_HORIZON = 20  # decisions


@dataclass(frozen=True, kw_only=True)
class TaskRules:
    """The setting that turns an algorithm's tuned rules off."""

    paper: ClassVar[dict[str, Any]] = {"task_rules": False}

    task_rules: Annotated[bool, IfAbsent(False)] = True
    """Suit the settings that are not given to the task, such as --discount."""


def is_large(spaces: Spaces) -> bool:
    """Tell whether observation and action have more than 48 dimensions, without any history."""
    return spaces.unstacked.observation_size + spaces.action.size > 48


def usual_hidden(spaces: Spaces) -> tuple[int, ...]:
    """Return the layer widths of an off-policy algorithm."""
    return (256, 256) if is_large(spaces) else (128, 128)


class TunedRules(Rules):
    """Rules that hold for one agent, which sees a vector and has no memory."""

    def applies(self) -> bool:
        if not self.config.task_rules:
            return False
        return not (self.spaces.images or self.spaces.agents or self.config.recurrent)

    @property
    def is_large(self) -> bool:
        """Whether the task has many dimensions."""
        return is_large(self.spaces)

    @property
    def may_terminate(self) -> bool:
        """False only where episodes are known to end at their time limit."""
        return self.behaviour.terminates is not False

    def per_decision(self, per_frame: float) -> float:
        """Return the discount per decision that looks as far ahead as this one per frame.

        In short episodes it looks only half of one ahead, though at least 20 decisions.
        """
        repeat = self.config.frames_per_decision
        horizon = max((self.behaviour.time_limit or math.inf) / repeat / 2, _SHORTEST_HORIZON)
        return float(round(min(per_frame**repeat, 1 - 1 / horizon), 3))


class _Continuous(TunedRules):
    def applies(self) -> bool:
        return super().applies() and bool(self.spaces.action.low)


class RepeatRules(_Continuous):
    """Hold each action on a slow plant, where a single frame's hardly changes the value."""

    def applies(self) -> bool:
        config = self.config
        return not (is_suite_task(config.env_name) or config.her) and super().applies()

    def action_repeat(self) -> Any:
        seen = self.behaviour
        if (seen.time_scale or 0) < 12:
            return AUTO
        frames = seen.length if seen.terminates else seen.time_limit
        return max(min(5, (frames or 500) // 100), 1)  # an episode keeps 100 decisions


class HistoryRules(_Continuous):
    """With a history or a smoothness, a move pays late, and by an amount that is partly hidden."""

    n_step = 3
    dynamics_weight = 0.0  # most of the vector only shifts, or is a sensor's noise
    critics, combine, updates_per_step, actor_every = 2, "min", 1.0, 2

    def applies(self) -> bool:
        return super().applies() and self.spaces.history is not None


class CriticRules(_Continuous):
    """Critics and replay, for any off-policy actor-critic."""

    residual_critics = True

    def critic_hidden(self) -> Any:
        # They pay for their third layer with a quarter of their width.
        if self.config.preset == "efficient" or self.config.hidden != usual_hidden(self.spaces):
            return AUTO
        return (192, 192, 192) if self.is_large else (96, 96, 96)

    def discount(self) -> float:
        # A fall is rare and costly, so look far ahead.
        return self.per_decision(0.995 if self.may_terminate or self.is_large else 0.99)

    def n_step(self) -> int:
        return 3 if self.may_terminate or self.is_large else 1

    def damp_spikes(self) -> bool:
        return self.may_terminate and self.is_large and bool(self.config.normalize)

    def recency(self) -> float:
        return 0.0 if self.config.priority_alpha else 1.0

    def final_lr(self) -> float:
        return 0.1 if self.config.lr_schedule == "constant" else 1.0

    def novelty_bonus(self) -> float:
        # Its weight is in scaled units. Among many dimensions, nearly every observation is new.
        suits = self.config.scale_rewards and not self.is_large and self.config.init is None
        return 0.2 if suits else 0.0


class DynamicsRules(_Continuous):
    """Predicting the dynamics, for critics that learn scaled rewards by squared errors."""

    def dynamics_weight(self) -> float:
        suits = self.config.scale_rewards and not (self.is_large or self.may_terminate)
        return 10.0 if suits else 0.0


class TwinCriticRules(_Continuous):
    """Trust the lower of two critics where there can be a fall."""

    def combine(self) -> str:
        return "min" if self.may_terminate else "mean"


class SingleCriticRules(_Continuous):
    """Where there is no fall, spend the second critic's time on more updates."""

    updates_per_step = 2.0

    def applies(self) -> bool:
        return super().applies() and not self.may_terminate and self.config.preset != "efficient"

    def critics(self) -> int:
        return 1 if self.config.combine == "mean" else 2

    def actor_every(self) -> int:
        return 4 if self.config.updates_per_step == self.updates_per_step else 2


class EntropyRules(_Continuous):
    """How a Gaussian actor explores. It stays noisier where there can be a fall."""

    def correlated_noise(self) -> bool:
        # Long pushes on many joints tip a light body over, and it then learns to move on its back.
        return not (self.may_terminate and self.spaces.action.size > 3 and not self.is_large)

    def temperature(self) -> Any:
        if not self.config.tune_temperature:
            return AUTO
        return 0.01 if self.is_large else 0.1

    def target_entropy(self) -> float:
        return -0.25 * self.spaces.action.size

    def final_entropy(self) -> float | None:
        if self.config.target_entropy != self.target_entropy():
            return None
        return (-1.0 if self.may_terminate else -2.0) * self.spaces.action.size

    def min_temperature(self) -> float:
        # Where the reward is flat, a policy can only get narrower by following the critics' errors.
        config, tuned = self.config, (self.temperature(), self.final_entropy())
        is_tuned = config.final_entropy and (config.temperature, config.final_entropy) == tuned
        suits = is_tuned and config.scale_rewards and not (self.is_large or self.may_terminate)
        return 0.01 if suits else 0.0


class CorrelatedNoiseRules(TunedRules):
    """How a deterministic actor explores."""

    noise = "correlated"


class OnPolicyLagRules(TunedRules):
    """What PPO-Lag and TRPO-Lag share."""

    gae_lambda = 0.9
    cost_margin = 0.3

    def discount(self) -> float:
        return self.per_decision(0.99)
