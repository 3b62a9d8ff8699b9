"""The settings that suit a task. The algorithms' pages have the evidence for them."""

from typing import Any

from tdrl.algorithms.rules import Task


def critic_rules(task: Task, narrow: bool = True) -> dict[str, Any]:
    """Return the settings of critics and replay, for any off-policy actor-critic.

    Args:
        narrow: Whether the critics pay for their third layer with a quarter of their width.
    """
    settings: dict[str, Any] = {
        "residual_critics": True,
        "recency": 1.0,
        "final_lr": 0.1,
        # Among many dimensions, nearly every observation is new.
        "novelty_bonus": 0.0 if task.is_large else 0.2,
    }
    if narrow:
        settings["critic_hidden"] = (192 if task.is_large else 96,) * 3
    if task.may_terminate:  # a fall is rare and costly, so look far ahead
        settings |= {"discount": task.discount(0.995), "n_step": 3}
        return settings | {"damp_spikes": task.is_large}
    return settings | {
        "discount": task.discount(0.995 if task.is_large else 0.99),
        "n_step": 3 if task.is_large else 1,
    }


def twin_critic_rules(task: Task, narrow: bool = True) -> dict[str, Any]:
    """Return `critic_rules`, and trust the lower of two critics where there can be a fall."""
    settings = critic_rules(task, narrow) | dynamics_rules(task)
    return settings | ({"combine": "min"} if task.may_terminate else {})


def dynamics_rules(task: Task) -> dict[str, Any]:
    """Return the weight of predicting the dynamics, for critics that learn by squared errors."""
    return {} if task.is_large or task.may_terminate else {"dynamics_weight": 10.0}


def single_critic_rules(task: Task) -> dict[str, Any]:
    """Return what spends the second critic's time on more updates, where there is no fall."""
    return {} if task.may_terminate else {"critics": 1, "updates_per_step": 2.0, "actor_every": 4}


def entropy_rules(task: Task) -> dict[str, Any]:
    """Return how a Gaussian actor explores. It stays noisier where there can be a fall."""
    # Long pushes on many joints tip a light body over, and it then learns to move on its back.
    may_tip_over = task.may_terminate and task.actions > 3 and not task.is_large
    return {
        "correlated_noise": not may_tip_over,
        "temperature": 0.01 if task.is_large else 0.1,
        "target_entropy": -0.25 * task.actions,
        "final_entropy": (-1.0 if task.may_terminate else -2.0) * task.actions,
        # Where the reward is flat, a policy can only get narrower by following the critics' errors.
        "min_temperature": 0.0 if task.is_large or task.may_terminate else 0.01,
    }


def sac_lag_rules(task: Task) -> dict[str, Any]:
    """Return SAC-Lag's settings."""
    narrow = {"hidden": (128, 128), "critic_hidden": (96, 96, 96)} if task.actions <= 2 else {}
    return narrow | {
        "residual_critics": True,
        "discount": task.discount(0.994),
        "n_step": 3,
        "updates_per_step": 1.0,
        "final_lr": 0.1,
        "temperature": 0.02,
        "target_entropy": -1.5 * task.actions,
        "final_entropy": -3.5 * task.actions,
        # Recent data and quick targets make the cost critic describe the present policy.
        "recency": 2.0,
        "polyak": 0.02,
        "multiplier_gains": (0.5, 0.05, 0.0),
    }


def on_policy_lag_rules(task: Task) -> dict[str, Any]:
    """Return the settings that PPO-Lag and TRPO-Lag share."""
    return {"discount": task.discount(0.99), "gae_lambda": 0.9, "cost_margin": 0.3}
