"""A connection to the broker that a thread of its own keeps alive, whatever the caller is doing."""

import logging
import queue
import random
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, TypeVar

import pika
from pika import exceptions
from pika.adapters.utils.connection_workflow import AMQPConnectorException

from tdrl.collectors.rabbitmq.address import PASSWORD_VARIABLE, Address
from tdrl.errors import BrokerError, log

Result = TypeVar("Result")
Channel = Any
_Call = tuple[Callable[[Channel], Any], Future[Any]]
_LOST = (exceptions.AMQPError, AMQPConnectorException, OSError)
_LONGEST_PAUSE = 2.0


def connect(address: Address) -> pika.BlockingConnection:
    """Connect to the broker in one attempt of at most ten seconds, or raise `BrokerError`."""
    logging.getLogger("pika").setLevel(logging.CRITICAL)  # a traceback for every failed attempt
    try:
        return pika.BlockingConnection(address.parameters())
    except _LOST as error:
        if "ACCESS_REFUSED" in repr(error):
            raise BrokerError(
                f"The broker at {address} refused the user name or password. Give the password in "
                f"the URL, or in {PASSWORD_VARIABLE}."
            ) from None
        if "NOT_ALLOWED" in repr(error):
            raise BrokerError(
                f"The broker at {address} has no such virtual host for this user."
            ) from None
        raise BrokerError(f"Cannot reach a broker at {address}: {_cause(error)}.") from None


class Link:
    """A connection that a thread keeps alive, and makes anew when it is lost.

    Every function gets the channel, and runs in that thread: a connection belongs to one thread.

    Args:
        prepare: Runs on each new connection.
        tick: Runs whenever no call is waiting, at least 20 times a second.
    """

    def __init__(
        self,
        address: Address,
        prepare: Callable[[Channel], None],
        tick: Callable[[Channel], None] | None = None,
    ) -> None:
        self.address, self._prepare, self._tick = address, prepare, tick
        self.reconnects = 0
        self.problem: str | None = None
        """Why there is no connection at present."""
        self.alarm: str | None = None
        """Why the broker last refused to take messages, until it takes them again."""
        self._failure: BaseException | None = None
        self._calls: queue.SimpleQueue[_Call] = queue.SimpleQueue()
        self._call: _Call | None = None
        self._closing = threading.Event()
        self._connection = connect(address)
        self._thread = threading.Thread(target=self._keep_alive, name="tdrl link", daemon=True)
        self._thread.start()

    def call(self, action: Callable[[Channel], Result], timeout: float) -> Result:
        """Return the result of `action`, which is repeated if the connection is lost under it."""
        future: Future[Result] = Future()
        self._calls.put((action, future))
        self.wake()
        deadline = time.monotonic() + timeout
        while time.monotonic() < deadline:
            self.raise_if_failed()
            with suppress(TimeoutError):
                return future.result(0.2)
        raise BrokerError(
            f"The broker at {self.address} has not answered for {timeout:g} s. "
            f"{self.alarm or self.problem or ''}"
        )

    def wake(self) -> None:
        """Make the link's thread look for work now."""
        with suppress(*_LOST):
            self._connection.add_callback_threadsafe(lambda: None)

    def raise_if_failed(self) -> None:
        """Raise the error that has ended the link's thread, if one has."""
        if self._failure is not None:
            raise self._failure

    def close(self) -> None:
        """Close the connection, and wait up to five seconds for the thread."""
        self._closing.set()
        self.wake()
        self._thread.join(5)

    def _keep_alive(self) -> None:
        pause = 0.1
        while not self._closing.is_set():
            try:
                if self.problem is not None:
                    self._connection = connect(self.address)
                # The public connection would hold these back while a call hangs on the alarm.
                self._connection._impl.add_on_connection_blocked_callback(self._note_alarm)
                self._connection._impl.add_on_connection_unblocked_callback(self._note_alarm)
                channel = self._connection.channel()
                self._prepare(channel)
                self.problem, self.alarm, pause = None, None, 0.1
                self._serve(channel)
            except (*_LOST, BrokerError) as error:
                if isinstance(error, exceptions.ChannelClosedByBroker) and error.reply_code == 403:
                    self._failure = BrokerError(f"The broker refused: {error.reply_text}.")
                elif self.problem is None and self.alarm is None:
                    log.warning(f"Lost the broker at {self.address}; reconnecting.")
                    self.reconnects += 1
                self.problem = str(error) if isinstance(error, BrokerError) else _cause(error)
            except Exception as error:
                self._failure = error
            with suppress(*_LOST):
                self._connection.close()
            if self._failure is not None:
                return
            self._closing.wait(pause * random.SystemRandom().uniform(0.5, 1))
            pause = min(2 * pause, _LONGEST_PAUSE)

    def _note_alarm(self, _: object, frame: Any) -> None:
        """A broker that is short of disk or memory stops reading from whoever publishes."""
        reason = getattr(frame.method, "reason", None)
        alarm = reason and f"The broker at {self.address} takes no messages: it is {reason}."
        if alarm and alarm != self.alarm:
            log.warning(alarm)
        self.alarm = alarm

    def _serve(self, channel: Channel) -> None:
        while not self._closing.is_set():
            if self._call is None and not self._calls.empty():
                self._call = self._calls.get()
            if self._call is not None:
                action, future = self._call
                future.set_result(action(channel))
                self._call = None
                continue
            if self._tick is not None:
                self._tick(channel)
            self._connection.process_data_events(0.05 if self._calls.empty() else 0)


def _cause(error: BaseException) -> str:
    """pika wraps the socket's own error in several layers."""
    inner = getattr(error, "exception", None) or (getattr(error, "exceptions", None) or [None])[-1]
    inner = inner or next((arg for arg in error.args if isinstance(arg, BaseException)), None)
    return _cause(inner) if inner else f"{str(error) or type(error).__name__:.200}"
