"""Plain functions that choose an algorithm's parts by ordinary arguments. No config is needed."""

from tdrl.builders.model_based import choose_termination
from tdrl.builders.off_policy import make_rewards, make_sampler, make_target_updater
from tdrl.builders.on_policy import make_distribution_actor
from tdrl.builders.schedules import (
    annealing_schedules,
    beta_schedules,
    final_lr_schedules,
    lr_schedules,
)

__all__ = [
    "annealing_schedules",
    "beta_schedules",
    "choose_termination",
    "final_lr_schedules",
    "lr_schedules",
    "make_distribution_actor",
    "make_rewards",
    "make_sampler",
    "make_target_updater",
]
