"""The learner's end of the broker: a run's queues, and the answers to its workers."""

import json
import queue
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

from tdrl.collectors.rabbitmq.address import Address
from tdrl.collectors.rabbitmq.chunks import split
from tdrl.collectors.rabbitmq.link import Channel, Link

DIRECTORY = "tdrl.runs"
SECONDS_BETWEEN_ANNOUNCEMENTS = 0.5
_WEEK = {"x-expires": 7 * 24 * 3600 * 1000}  # the queues of an abandoned run go by themselves
_SECONDS_TO_CLOSE = 10
# Only a backstop. A restarting RabbitMQ 3.10 drops all past this length, even with reject-publish,
# and that counts the chunks that awaited our commit.
_BOUNDED = {"x-max-length": 100_000, "x-overflow": "reject-publish"}

Receipt = tuple[Channel, int]


def exchange_of(run: str) -> str:
    """Return the name of a run's exchange, with which those of its queues start too."""
    return f"tdrl.training.{run}"


class Hub:
    """Fetches chunks a little ahead into `inbox`, and leaves them with the broker until settled.

    Args:
        queue_length: A worker asks before each batch, and gets no reply while this many chunks
            wait in the broker.
        answer: Makes the reply to a worker's request. It is called in the link's thread.
    """

    def __init__(
        self,
        address: Address,
        run: str,
        queue_length: int,
        answer: Callable[[dict[str, Any]], bytes],
    ) -> None:
        self._run, self._queue_length, self._answer = run, queue_length, answer
        self._exchange = exchange_of(run)
        self._data, self._rejected = f"{self._exchange}.data", f"{self._exchange}.rejected"
        self.inbox: queue.Queue[tuple[bytes, Receipt]] = queue.Queue(min(queue_length, 2))
        self.depth = 0
        self._settled: queue.SimpleQueue[tuple[Receipt, bool]] = queue.SimpleQueue()
        self._requests: dict[str, bytes] = {}
        self._announced = 0.0
        self._admitting, self._deleted = True, False
        self.link = Link(address, self._declare, self._tick)

    def settle(self, receipts: Iterable[Receipt], accepted: bool = True) -> None:
        """Acknowledge chunks, or move them to the run's queue of rejected ones."""
        for receipt in receipts:
            self._settled.put((receipt, accepted))
        self.link.wake()

    def stop_admitting(self) -> None:
        """Have the broker confirm nothing more, which tells workers that the run has ended."""
        self._admitting = False
        self.link.call(lambda channel: channel.exchange_delete(self._exchange), _SECONDS_TO_CLOSE)

    def has_more(self) -> bool:
        """Fetch from the broker, and tell whether any chunk is in `inbox`."""
        self.link.call(self._tick, _SECONDS_TO_CLOSE)
        return not self.inbox.empty()

    def delete_queues(self) -> None:
        """Delete the run's queue of data, and that of rejected messages if it is empty."""

        def delete(channel: Channel) -> None:
            self._send_settlements(channel)
            self._deleted = True
            channel.queue_delete(self._data)
            if not channel.queue_declare(self._rejected, passive=True).method.message_count:
                channel.queue_delete(self._rejected)

        self.link.call(delete, _SECONDS_TO_CLOSE)

    def _declare(self, channel: Channel) -> None:
        # Exclusive, so this fails until the broker has let go of an earlier connection, and has
        # put the chunks that it held back in their places.
        requests = f"{self._exchange}.requests"
        channel.queue_declare(requests, exclusive=True, arguments={"x-message-ttl": 5_000})
        channel.queue_declare(self._rejected, durable=True, arguments={"x-max-length": 100} | _WEEK)
        if self._deleted:
            return
        aside = {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": self._rejected}
        classic = {"x-queue-type": "classic"}  # a new quorum queue does not survive a SIGKILL
        channel.queue_declare(
            self._data, durable=True, arguments=_BOUNDED | aside | classic | _WEEK
        )
        if not self._admitting:
            return
        channel.exchange_declare(self._exchange, durable=True, auto_delete=True)
        channel.queue_bind(self._data, self._exchange, "data")
        channel.queue_bind(requests, self._exchange, "request")
        channel.exchange_declare(DIRECTORY, "fanout", durable=True)
        channel.basic_consume(requests, self._note_request, auto_ack=True)

    def _tick(self, channel: Channel) -> None:
        self._send_settlements(channel)
        if self._admitting and time.monotonic() > self._announced + SECONDS_BETWEEN_ANNOUNCEMENTS:
            channel.basic_publish(DIRECTORY, "", self._run.encode())
            self._announced = time.monotonic()
        # Fetched one by one: a consumer's prefetch would have to cover all that awaits a commit,
        # and that much would then wait here, out of the queue's bound.
        while not self._deleted and not self.inbox.full():
            method, _, chunk = channel.basic_get(self._data)
            self.depth = method.message_count if method else 0
            if method is None:
                break
            self.inbox.put((chunk, (channel, method.delivery_tag)))
            if not self.depth:
                break
        if self._requests and self._admitting:
            self.depth = channel.queue_declare(self._data, passive=True).method.message_count
            while self._requests and self.depth < self._queue_length:
                self._reply(channel, *self._requests.popitem())

    def _send_settlements(self, channel: Channel) -> None:
        while not self._settled.empty():
            (origin, tag), accepted = self._settled.get()
            if origin is not channel:  # the broker delivers it again, as a duplicate
                continue
            if accepted:
                channel.basic_ack(tag)
            else:
                channel.basic_reject(tag, requeue=False)

    def _note_request(self, channel: Channel, _: Any, properties: Any, body: bytes) -> None:
        if properties.reply_to:
            self._requests[properties.reply_to] = body[:1000]

    def _reply(self, channel: Channel, reply_to: str, body: bytes) -> None:
        chunks = []
        with suppress(ValueError, LookupError, TypeError, ArithmeticError, RecursionError):
            request = json.loads(body)
            chunks = list(split(self._answer(request), 0, int(request["number"]) % 2**53))
        for chunk in chunks:
            channel.basic_publish("", reply_to, chunk)
