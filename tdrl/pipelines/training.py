"""Any algorithm, from its config to a finished run."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import nn

from tdrl.algorithms import AlgorithmConfig, OffPolicyConfig, OnPolicyConfig
from tdrl.collectors import NoCollection
from tdrl.modules import Networks
from tdrl.training import Run, train_off_policy, train_on_policy


def train(
    config: AlgorithmConfig,
    *,
    encoder: nn.Module | None = None,
    actor: nn.Module | None = None,
    critic: nn.Module | Sequence[nn.Module] | None = None,
) -> Path:
    """Train, or resume, and return the run's folder. Modules that you give are trained in place."""
    own = Networks(encoder, actor, critic)
    with Run[Any](config) as run:
        (_on_policy if isinstance(config, OnPolicyConfig) else _off_policy)(run, own)
    return run.path


def _off_policy(run: Run[OffPolicyConfig], own: Networks) -> None:
    config = run.config
    agent = config.build(run.spaces, own)
    run.constraint = agent.constraint
    buffer = run.open_buffer(config.capacity, config.buffer, **config.sampling())
    if config.offline:
        source = NoCollection(config.steps_per_batch)
    else:
        source = run.make_collector(agent.explorer, config.steps_per_batch)
    train_off_policy(
        run,
        source,
        config.replay(run, buffer, agent),
        agent.learner,
        agent.explorer,
        warmup=config.warmup or 0,
        batch_size=config.draws_per_update,
        updates_per_step=config.updates_per_step,
        schedules=config.schedules(agent.learner.optimizer, buffer),
    )


def _on_policy(run: Run[OnPolicyConfig], own: Networks) -> None:
    config = run.config
    agent = config.build(run.spaces, own)
    run.constraint = agent.constraint
    if config.record:
        run.open_buffer(config.capacity)
    train_on_policy(
        run,
        run.make_collector(agent.explorer, config.steps_per_collection),
        agent.rollouts,
        agent.learner,
        agent.explorer,
        schedules=config.lr_schedules(agent.learner.optimizer),
    )
