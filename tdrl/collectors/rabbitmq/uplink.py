"""A worker's end of the broker: finding a run, asking its learner, and delivering batches."""

import json
import random
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

import pika
from pika import exceptions

from tdrl.collectors.rabbitmq.address import Address
from tdrl.collectors.rabbitmq.chunks import Assembler, split
from tdrl.collectors.rabbitmq.hub import DIRECTORY, SECONDS_BETWEEN_ANNOUNCEMENTS, exchange_of
from tdrl.collectors.rabbitmq.link import Channel, Link
from tdrl.errors import BrokerError, MessageError, log

Result = TypeVar("Result")
_SECONDS_FOR_A_REPLY, _SECONDS_BEFORE_NOTICE = 5, 30
_PERSISTENT = pika.BasicProperties(delivery_mode=2)


class RunEnded(Exception):
    """The learner has ended the run, so the worker can leave."""


class Uplink:
    """A worker's connection to a run.

    Args:
        worker: The worker's number, which no other has.
        patience: Seconds after which any wait ends in a `BrokerError`.
    """

    def __init__(self, address: Address, worker: int, patience: float) -> None:
        self._worker, self._patience = worker, patience
        self._exchange, self._requests = "", 0
        self._replies: list[bytes] = []
        self.link = Link(address, self._declare)

    def find_run(self, prefix: str) -> str:
        """Join the one run on the broker whose name starts with `prefix`, and return its name."""
        wanted = f"run named {prefix}*" if prefix else "run"
        names = self._insist(partial(self._listen, prefix), f"The broker has had no {wanted}")
        if len(names) > 1:
            raise BrokerError(f"Choose one of the broker's runs with --run: {', '.join(names)}.")
        self._exchange = exchange_of(names[0])
        return names[0]

    def ask(self, **request: Any) -> bytes:
        """Send the learner a request of JSON values, and return its encoded reply."""
        return self._insist(partial(self._ask, request), "The learner has asked for no batch")

    def deliver(self, payload: bytes, number: int) -> None:
        """Send the worker's `number`-th batch, and return once the broker has confirmed it all."""
        for chunk in split(payload, self._worker, number):
            publish = partial(self._publish, "data", chunk, _PERSISTENT)
            self._insist(publish, "The broker has taken no batch")

    def _insist(self, attempt: Callable[[Channel], Result | None], complaint: str) -> Result:
        started, pause, noticed = time.monotonic(), 0.005, False
        while not (result := self.link.call(attempt, self._patience)):
            waited = time.monotonic() - started
            if waited > self._patience:
                raise BrokerError(f"{complaint} for {self._patience:g} s, the --patience.")
            if waited > _SECONDS_BEFORE_NOTICE and not noticed:
                log.warning(f"{complaint} for {waited:.0f} s; waiting up to {self._patience:g} s.")
                noticed = True
            time.sleep(pause * random.SystemRandom().uniform(0.5, 1))
            pause = min(2 * pause, 0.2)
        return result

    def _declare(self, channel: Channel) -> None:
        channel.confirm_delivery()
        self._reply_queue = channel.queue_declare("", exclusive=True).method.queue
        channel.basic_consume(self._reply_queue, lambda *m: self._replies.append(m[-1]), True)

    def _listen(self, prefix: str, channel: Channel) -> list[str]:
        channel.exchange_declare(DIRECTORY, "fanout", durable=True)
        channel.queue_bind(self._reply_queue, DIRECTORY)
        deadline = time.monotonic() + 4 * SECONDS_BETWEEN_ANNOUNCEMENTS
        while time.monotonic() < deadline and prefix.encode() not in self._replies:
            channel.connection.process_data_events(0.05)
        channel.queue_unbind(self._reply_queue, DIRECTORY, "")
        heard = {name[:100].decode("ascii", "replace") for name in self._replies}
        self._replies.clear()
        names = [name for name in heard if name.startswith(prefix) and name.isprintable()]
        return [prefix] if prefix in names else sorted(names)

    def _ask(self, request: dict[str, Any], channel: Channel) -> bytes | None:
        self._requests += 1
        body = json.dumps({**request, "number": self._requests}).encode()
        properties = pika.BasicProperties(reply_to=self._reply_queue)
        if not self._publish("request", body, properties, channel):
            return None
        assembler, seconds = Assembler(), min(_SECONDS_FOR_A_REPLY, self._patience / 2)
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            channel.connection.process_data_events(0 if self._replies else 0.05)
            with suppress(MessageError):  # a late announcement
                if self._replies:
                    parcel = assembler.add(self._replies.pop(0))
                    if parcel is not None and parcel.number == self._requests:
                        return parcel.payload
                    deadline = time.monotonic() + seconds  # more chunks are on their way
        return None

    def _publish(self, key: str, body: bytes, properties: Any, channel: Channel) -> bool:
        try:
            # Without `mandatory`, a message that reached no queue would be confirmed too.
            channel.basic_publish(self._exchange, key, body, properties, mandatory=True)
        except (exceptions.NackError, exceptions.UnroutableError):
            return False
        except exceptions.ChannelClosedByBroker as error:
            if error.reply_code == 404:
                raise RunEnded from None
            raise
        return True
