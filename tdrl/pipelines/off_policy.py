"""Any off-policy algorithm, from its config to a finished run."""

from pathlib import Path

from tdrl.algorithms import OffPolicyConfig
from tdrl.collectors import NoCollection, make_collector
from tdrl.training import Run, train_off_policy


def train(config: OffPolicyConfig) -> Path:
    """Train, or resume, and return the run's folder."""
    with Run(config) as run:
        config = run.config
        env = None if config.offline else run.make_env()
        agent = config.build(run.spaces)
        buffer = run.open_buffer(config.capacity, config.buffer, **config.sampling())
        if env is None:
            source = NoCollection(config.steps_per_batch)
        else:
            source = make_collector(env, agent.explorer, config.steps_per_batch)
        train_off_policy(
            run,
            source,
            config.replay(run, buffer, agent),
            agent.learner,
            agent.explorer,
            warmup=config.warmup or 0,
            batch_size=config.batch_size,
            updates_per_step=config.updates_per_step,
            schedules=config.schedules(agent.learner.optimizer, buffer),
        )
    return run.path
