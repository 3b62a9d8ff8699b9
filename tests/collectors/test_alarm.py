"""A broker that is short of disk."""

import pytest

import tdrl
from tdrl.collectors import PrivateBroker, RabbitMQCollector
from tdrl.errors import BrokerError
from tdrl.modules import Explorer, GaussianActor, Policy, PolicySampling
from tests.distributed import url_of


@pytest.mark.slow
def test_a_disk_alarm_is_reported_in_the_brokers_own_words(rabbitmq, caplog):
    spaces = tdrl.make_env("Pendulum-v1").spaces
    explorer = Explorer(Policy(spaces, GaussianActor(*spaces.specs(), (4,))), PolicySampling())
    with PrivateBroker(settings="disk_free_limit.absolute = 1000000GB") as broker:
        collector = RabbitMQCollector("Pendulum-v1", explorer, broker=url_of(broker), timeout=3)
        with pytest.raises(BrokerError, match="low on disk"), collector:
            next(iter(collector))
    assert "low on disk" in caplog.text and "Lost the broker" not in caplog.text
