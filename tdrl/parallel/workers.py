"""A run's workers, from their start to their last batch."""

from collections.abc import Callable
from typing import Any

from torch import nn

from tdrl.buffers import EpisodicBuffer
from tdrl.collectors import RabbitMQCollector
from tdrl.config.run_config import RunConfig
from tdrl.errors import BrokerError, log


def hire(config: RunConfig, policy: nn.Module, costs: int, **options: Any) -> RabbitMQCollector:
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


def dismiss(
    workers: RabbitMQCollector, buffer: EpisodicBuffer | None, save: Callable[[], None]
) -> None:
    """What the broker has confirmed still goes into the buffer."""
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
