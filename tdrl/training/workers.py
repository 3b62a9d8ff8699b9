"""A run's workers, from their start to their last batch."""

from collections.abc import Callable
from typing import Any

from torch import nn

from tdrl.buffers import EpisodicBuffer
from tdrl.collectors import RabbitMQCollector
from tdrl.config.run_config import RunConfig
from tdrl.errors import BrokerError, log


def start_workers(
    config: RunConfig, policy: nn.Module, costs: int, **options: Any
) -> RabbitMQCollector:
    """Return the collector for a run's workers and broker.

    Args:
        config: The run's settings, which name the env.
        policy: What the workers act with.
        costs: How many costs each step of the env has.
        options: Further arguments of `RabbitMQCollector`.
    """
    return RabbitMQCollector(
        config.env_name,
        policy,
        broker=config.broker,
        workers=config.workers,
        num_envs=config.num_envs,
        seed=config.seed,
        env_options=config.env_options() | {"costs": costs},
        timeout=config.worker_timeout,
        **options,
    )


def stop_workers(
    workers: RabbitMQCollector, buffer: EpisodicBuffer | None, save: Callable[[], None]
) -> None:
    """Send the workers away, and store what the broker has confirmed to them in `buffer`.

    `save` writes a checkpoint, and is called whenever the buffer needs one.
    """
    try:
        for batch in workers.drain():
            if buffer is not None:
                buffer.extend(batch)
                if not buffer.can_take(batch.numel()):
                    save()
    except BrokerError as error:
        log.warning(f"{error} Its last batches wait there for --resume.")
        save()
    else:
        workers.shutdown()
