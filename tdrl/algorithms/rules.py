"""How a tuned preset suits its settings to a task, and leaves alone those that were chosen."""

import inspect
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Self

from tdrl.config.presets import defaults_of, given_settings, preset_values
from tdrl.config.run_config import RunConfig
from tdrl.config.settings import IfAbsent
from tdrl.envs.registry import is_suite_task
from tdrl.spaces import Spaces

if TYPE_CHECKING:
    from tdrl.algorithms.base import AlgorithmConfig as _Config
else:  # inherited fields would replace the defaults of the algorithm that this is mixed into
    _Config = object

_SHORTEST_HORIZON = 20  # decisions


@dataclass(frozen=True)
class Task:
    """What the rules can see of a task before it runs.

    Attributes:
        actions: The action's dimensions.
        is_large: Observation and action have more than 48 dimensions together.
        may_terminate: False only where it is known that every episode ends at its time limit.
        is_plain: There is one agent, which sees a vector and has no memory.
        repeat: The frames of a decision.
        time_limit: The most frames that an episode has, if that is known.
    """

    actions: int
    is_large: bool
    may_terminate: bool
    is_plain: bool
    repeat: int
    time_limit: int | None

    @classmethod
    def of(cls, config: RunConfig, spaces: Spaces) -> "Task":
        """Describe the task of a run."""
        endless = is_suite_task(config.env_name) and not config.env_name.startswith("lqr")
        limits = filter(None, (config.max_episode_steps, spaces.time_limit))
        return cls(
            actions=spaces.action.size,
            is_large=spaces.observation_size + spaces.action.size > 48,
            may_terminate=not endless and config.reset_cost is None,
            is_plain=not (spaces.images or spaces.agents or getattr(config, "recurrent", None)),
            repeat=config.frames_per_decision,
            time_limit=min(limits, default=None),
        )

    def discount(self, per_frame: float) -> float:
        """Return the discount per decision that looks as far ahead as this one per frame.

        In short episodes it looks only half of one ahead, though at least 20 decisions.
        """
        discount = per_frame**self.repeat
        if self.time_limit:
            horizon = max(self.time_limit / self.repeat / 2, _SHORTEST_HORIZON)
            discount = min(discount, 1 - 1 / horizon)
        return round(discount, 3)


@dataclass(frozen=True, kw_only=True)
class TaskRules(_Config):
    """Fills the settings that nobody chose from `rules`. List it first among a config's bases."""

    paper: ClassVar[dict[str, Any]] = {"task_rules": False}

    task_rules: Annotated[bool, IfAbsent(False)] = True
    """Suit the settings that are not given to the task, such as --discount."""

    def rules(self, task: Task) -> dict[str, Any]:
        """Return the settings that suit a task of one agent, which sees a vector."""
        raise NotImplementedError

    def with_spaces(self, spaces: Spaces) -> Self:
        task = Task.of(self, spaces)
        rules = self.rules(task) if self.task_rules and task.is_plain else {}
        return super(TaskRules, replace(self, **open_to_rules(self, rules))).with_spaces(spaces)


# A rule for the first setting would undo a choice of any of the others.
_YIELDS_TO = {
    "critics": {"combine"},
    "actor_every": {"updates_per_step"},
    "critic_hidden": {"hidden"},
    "final_lr": {"lr_schedule"},
    "final_entropy": {"target_entropy"},
    "min_temperature": {"temperature", "tune_temperature", "target_entropy", "final_entropy"},
    "temperature": {"tune_temperature"},
    "multiplier_gains": {"multiplier"},
    "noise": {"noise_theta"},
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
    if not getattr(config, "scale_rewards", True):  # these weights are in scaled units
        chosen |= {"novelty_bonus", "min_temperature", "dynamics_weight"}
    if not getattr(config, "normalize", True):
        chosen |= {"damp_spikes"}
    return {
        name: value
        for name, value in rules.items()
        if chosen.isdisjoint({name, *_YIELDS_TO.get(name, ())})
    }
