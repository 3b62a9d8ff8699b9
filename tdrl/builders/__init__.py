"""Plain functions that build an algorithm's parts from ordinary arguments. No config is needed."""

from tdrl.builders.model_based import choose_termination, make_imagined_replay
from tdrl.builders.off_policy import (
    Agent,
    make_agent,
    make_critic,
    make_rewards,
    make_sampler,
    make_target_updater,
)
from tdrl.builders.on_policy import (
    OnPolicyAgent,
    make_distribution_actor,
    make_epoch_learner,
    make_rollouts,
)
from tdrl.builders.schedules import annealing_schedules, beta_schedules, lr_schedules

__all__ = [
    "Agent",
    "OnPolicyAgent",
    "annealing_schedules",
    "beta_schedules",
    "choose_termination",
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
