"""The rules by which the tuned presets suit their settings to a task."""

import math
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar

from tdrl.config.rules import Rules
from tdrl.config.settings import AUTO, IfAbsent
from tdrl.envs.building.registry import is_suite_task
from tdrl.spaces import Spaces

_SHORTEST_HORIZON = 20  # decisions
_SLOW = 12  # frames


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
    def is_small(self) -> bool:
        """Whether one observation and the action have at most 16 dimensions together."""
        return self.spaces.unstacked.observation_size + self.spaces.action.size <= 16

    @property
    def may_terminate(self) -> bool:
        """False only where episodes are known to end at their time limit."""
        return self.behaviour.terminates is not False

    def per_decision(self, per_frame: float, share: float = 1 / 2) -> float:
        """Return the discount per decision that looks as far ahead as this one per frame.

        In short episodes it looks only a `share` of one ahead, though at least 20 decisions.
        """
        repeat = self.config.frames_per_decision
        horizon = max((self.behaviour.time_limit or math.inf) / repeat * share, _SHORTEST_HORIZON)
        return float(round(min(per_frame**repeat, 1 - 1 / horizon), 3))


class ContinuousRules(TunedRules):
    """Rules for continuous actions, with the kinds of task that they tell apart."""

    def applies(self) -> bool:
        return super().applies() and bool(self.spaces.action.low)

    @property
    def is_sparse(self) -> bool:
        """Whether neither rewards nor endings tell a policy anything, most of the time."""
        return self.behaviour.shaped is False and not self.may_terminate

    @property
    def is_faint(self) -> bool:
        """Whether rewards show the way, but one action changes them only a little."""
        seen = self.behaviour
        is_slow = (seen.time_scale or 0) >= max(_SLOW, 2 * self.config.frames_per_decision)
        return is_slow and bool(seen.shaped)

    @property
    def is_slow_plant(self) -> bool:
        """Whether disturbances may well matter more than one action."""
        return self.is_small and self.is_faint

    @property
    def has_few_actions(self) -> bool:
        """Whether exploration disturbs little, even over many steps."""
        return self.spaces.action.size <= 3

    @property
    def is_staged(self) -> bool:
        """Whether a shaped reward may well hold a policy at a first stage, such as reaching."""
        if self.has_few_actions or self.is_large or self.is_slow_plant:
            return False
        return bool(self.behaviour.time_limit and self.behaviour.shaped) and not self.may_terminate


class RepeatRules(ContinuousRules):
    """Hold each action in a slow task, where a single frame's hardly changes the value."""

    def applies(self) -> bool:
        config = self.config
        return not (is_suite_task(config.env_name) or config.her) and super().applies()

    def action_repeat(self) -> Any:
        seen = self.behaviour
        if (seen.time_scale or 0) < _SLOW:
            return AUTO
        frames = seen.time_limit or (seen.length if seen.terminates else None)
        return max(min(5, (frames or 500) // 100), 1)  # an episode keeps 100 decisions


class CriticRules(ContinuousRules):
    """Critics and replay, for any off-policy actor-critic."""

    residual_critics = True

    def critic_hidden(self) -> Any:
        if self.config.hidden != usual_hidden(self.spaces):
            return AUTO
        if self.is_slow_plant:  # larger ones learn the disturbances by heart
            return (48, 48, 48)
        return (192, 192, 192) if self.is_large and self.config.preset != "efficient" else AUTO

    @property
    def can_look_far(self) -> bool:
        """Whether episodes are long, and long sums of their rewards mostly show the policy."""
        return self.has_few_actions and not (self.is_sparse or self.behaviour.time_limit)

    def discount(self) -> float:
        per_frame = 0.985 if self.is_slow_plant else 0.995 if self.can_look_far else 0.99
        if self.is_large:
            per_frame **= 1 / self.config.frames_per_decision
        return self.per_decision(per_frame, 1 / 5 if self.behaviour.shaped else 1 / 2)

    def n_step(self) -> int:
        if self.is_slow_plant:
            return 4
        if self.can_look_far:  # a fall that exploration caused would count against earlier actions
            return 3 if self.may_terminate else 6
        return 1 if self.is_sparse and self.has_few_actions else 2

    def normalize(self) -> bool:
        config = self.config
        if config.her or config.history > 1 or self.spaces.privileged:
            return True
        # Standardising would blow up the jitter of an object at rest, and skew distances to it.
        return not (self.is_staged and self.behaviour.unit_sized) or bool(config.damp_spikes)

    def damp_spikes(self) -> bool:
        return self.is_large and self.may_terminate and bool(self.config.normalize)

    def recency(self) -> float:
        return 0.0 if self.config.priority_alpha or self.is_slow_plant else 1.0

    def final_lr(self) -> float:
        return 0.1 if self.config.lr_schedule == "constant" else 1.0

    def novelty_bonus(self) -> float:
        config = self.config
        # Its weight is in scaled units. Among many dimensions, nearly every observation is new.
        if not config.scale_rewards or self.is_large or config.init is not None or config.real:
            return 0.0
        return 0.35 if self.is_staged else 0.0 if self.is_faint else 0.2


class TwinCriticRules(ContinuousRules):
    """For critics that learn by squared errors."""

    self_prediction = 100.0

    def dynamics_weight(self) -> float:
        if not self.config.scale_rewards or self.is_large:
            return 0.0
        # Until a reward is found, the hidden layer holds little of what earns it.
        return 10.0 if self.is_sparse else 0.0

    def combine(self) -> str:
        # The minimum slows exploration. It pays where errors could hide a fall or a small gain.
        return "min" if self.may_terminate or self.is_faint or self.is_staged else "mean"


class EntropyRules(ContinuousRules):
    """How a Gaussian actor explores."""

    def correlated_noise(self) -> bool:
        # Long pushes find rare rewards, but on many joints they tip a body over.
        return self.has_few_actions or self.behaviour.shaped is False

    def temperature(self) -> Any:
        if not self.config.tune_temperature:
            return AUTO
        return 0.01 if self.is_large else 0.1

    def target_entropy(self) -> float:
        return -0.25 * self.spaces.action.size

    def final_entropy(self) -> float | None:
        # A slow plant filters the noise, and hides small changes. But --smoothness counts it.
        # A staged task needs it to the end, to find its next stage.
        stays_noisy = (self.is_slow_plant or self.is_staged) and not self.config.smoothness
        if self.config.target_entropy != self.target_entropy() or stays_noisy:
            return None
        # A reward that pays only near a goal asks for precise actions.
        return (-2.0 if self.is_sparse and not self.is_large else -1.5) * self.spaces.action.size


class CorrelatedNoiseRules(TunedRules):
    """How a deterministic actor explores."""

    noise = "correlated"


class OnPolicyLagRules(TunedRules):
    """What PPO-Lag and TRPO-Lag share."""

    gae_lambda = 0.9
    cost_margin = 0.3

    def discount(self) -> float:
        return self.per_decision(0.99)
