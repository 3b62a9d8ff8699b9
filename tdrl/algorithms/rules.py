"""The rules by which the tuned presets suit their settings to a task."""

import inspect
from dataclasses import dataclass
from typing import Any

from tdrl.config.presets import defaults_of, given_settings, preset_values
from tdrl.config.run_config import RunConfig
from tdrl.envs.registry import is_suite_task
from tdrl.spaces import Spaces


@dataclass(frozen=True)
class Task:
    """What the rules can see of a task before it runs.

    Attributes:
        actions: The action's dimensions.
        is_large: Observation and action have more than 48 dimensions together.
        may_terminate: False only where it is known that every episode ends at its time limit.
        is_plain: There is one agent, which sees a vector and has no memory.
        repeat: The frames of a decision.
    """

    actions: int
    is_large: bool
    may_terminate: bool
    is_plain: bool
    repeat: int

    @classmethod
    def of(cls, config: RunConfig, spaces: Spaces) -> "Task":
        """Describe the task of a run."""
        endless = is_suite_task(config.env_name) and not config.env_name.startswith("lqr")
        return cls(
            actions=spaces.action.size,
            is_large=spaces.observation_size + spaces.action.size > 48,
            may_terminate=not endless and config.reset_cost is None,
            is_plain=not (spaces.images or spaces.agents or getattr(config, "recurrent", None)),
            repeat=config.frames_per_decision,
        )

    def discount(self, per_frame: float) -> float:
        """Return the discount per decision that looks as far ahead as this one per frame."""
        return round(per_frame**self.repeat, 3)


def sac_rules(task: Task, narrow: bool = True) -> dict[str, Any]:
    """Return SAC's settings for a task. docs/algorithms/sac.md has the evidence for them.

    Args:
        narrow: Whether the critics pay for their third layer with a quarter of their width.
    """
    if not task.is_plain:
        return {}
    settings: dict[str, Any] = {
        "residual_critics": True,
        "correlated_noise": True,
        "recency": 1.0,
        "final_lr": 0.1,
        "temperature": 0.01 if task.is_large else 0.1,
        "target_entropy": -0.25 * task.actions,
        # Among many dimensions, nearly every observation is new.
        "novelty_bonus": 0.0 if task.is_large else 0.2,
    }
    if narrow:
        settings["critic_hidden"] = (192 if task.is_large else 96,) * 3
    if task.may_terminate:
        # A fall is rare and costly, so look far ahead, trust the lower critic, and stay noisy.
        return settings | {
            "discount": task.discount(0.995),
            "combine": "min",
            "n_step": 1 if task.is_large else 3,
            "final_entropy": -1.0 * task.actions,
        }
    return settings | {
        "discount": task.discount(0.995 if task.is_large else 0.99),
        "n_step": 3 if task.is_large else 1,
        "final_entropy": -2.0 * task.actions,
    }


def sac_lag_rules(task: Task) -> dict[str, Any]:
    """Return SAC-Lag's settings for a task. docs/algorithms/lagrangian.md has the evidence."""
    if not task.is_plain:
        return {}
    narrow = {"hidden": (128, 128)} if task.actions <= 2 else {}
    return narrow | {
        "discount": task.discount(0.99),
        "n_step": 3,
        "updates_per_step": 0.5,
        "final_lr": 0.1,
        "temperature": 0.02,
        "target_entropy": -1.5 * task.actions,
        # Recent data and quick targets make the cost critic describe the present policy.
        "recency": 3.0,
        "polyak": 0.02,
        "multiplier_gains": (0.5, 0.05, 0.0),
        "cost_margin": 0.2,
    }


# A rule for the first setting would undo a choice of any of the others.
_YIELDS_TO = {
    "critic_hidden": {"hidden"},
    "final_lr": {"lr_schedule"},
    "final_entropy": {"target_entropy"},
    "temperature": {"tune_temperature"},
    "multiplier_gains": {"multiplier"},
}


def open_to_rules(config: RunConfig, rules: dict[str, Any]) -> dict[str, Any]:
    """Return those of `rules` whose settings no user, preset or subclass has chosen."""
    kind = type(config)
    chosen = given_settings(config) | preset_values(kind, config.preset).keys()
    chosen |= {name for name, value in defaults_of(kind).items() if getattr(config, name) != value}
    for base in kind.__mro__:
        if not base.__module__.startswith("tdrl."):
            chosen |= inspect.get_annotations(base).keys()
    if getattr(config, "priority_alpha", 0):
        chosen |= {"recency"}
    return {
        name: value
        for name, value in rules.items()
        if chosen.isdisjoint({name, *_YIELDS_TO.get(name, ())})
    }
