"""Plain functions that build an algorithm's parts from ordinary arguments. No config is needed."""

from tdrl.agents import Agent
from tdrl.builders.model_based import choose_termination, make_imagined_replay
from tdrl.builders.off_policy import (
    make_agent,
    make_critic,
    make_rewards,
    make_sampler,
    make_target_updater,
)
from tdrl.builders.on_policy import (
    make_distribution_actor,
    make_epoch_learner,
    make_rollouts,
)
from tdrl.builders.schedules import (
    annealing_schedules,
    beta_schedules,
    final_lr_schedules,
    lr_schedules,
)

__all__ = [
    "Agent",
    "annealing_schedules",
    "beta_schedules",
    "choose_termination",
    "final_lr_schedules",
    "lr_schedules",
    "make_agent",
    "make_critic",
    "make_distribution_actor",
    "make_epoch_learner",
    "make_imagined_replay",
    "make_rewards",
    "make_rollouts",
    "make_sampler",
    "make_target_updater",
]
