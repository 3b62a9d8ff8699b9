"""From a run's config to its parts, and those into a loop."""

from typing import Any

from tdrl.algorithms import OffPolicyConfig, OnPolicyConfig
from tdrl.buffers import POLICY_KEYS
from tdrl.collectors import NoCollection
from tdrl.errors import log
from tdrl.modules import Networks
from tdrl.training import Run, train_off_policy, train_on_policy


def train_in(run: Run[Any], own: Networks) -> None:
    """Build the parts that the run's config describes, and train them until the run is done."""
    (_on_policy if isinstance(run.config, OnPolicyConfig) else _off_policy)(run, own)


def _off_policy(run: Run[OffPolicyConfig], own: Networks) -> None:
    config = run.config
    agent = config.build(run.spaces, own)
    run.constraint = agent.constraint
    buffer = run.open_buffer(config.capacity, config.buffer, drop=POLICY_KEYS, **config.sampling())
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
        schedules=[*agent.schedules, *config.schedules(agent.learner.optimizer, buffer)],
        overlap=config.overlap,
        rewards=agent.rewards,
    )


def _on_policy(run: Run[OnPolicyConfig], own: Networks) -> None:
    config = run.config
    agent = config.build(run.spaces, own)
    run.constraint = agent.constraint
    if config.warmup:
        log.info(f"--warmup is ignored: {config.algorithm} learns from its first rollout.")
    if config.record:
        run.open_buffer(config.capacity, drop=POLICY_KEYS)
    train_on_policy(
        run,
        run.make_collector(agent.explorer, config.steps_per_collection, queue_length=1),
        agent.rollouts,
        agent.learner,
        agent.explorer,
        schedules=config.schedules(agent.learner),
    )
