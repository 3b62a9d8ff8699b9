"""Sources of experience. Local rollouts use a subclass of TorchRL's `Collector`."""

from tdrl.collectors.local import NoCollection, make_collector
from tdrl.collectors.rabbitmq.broker import PrivateBroker
from tdrl.collectors.rabbitmq.collector import RabbitMQCollector
from tdrl.collectors.rabbitmq.worker import work

__all__ = ["NoCollection", "PrivateBroker", "RabbitMQCollector", "make_collector", "work"]
