"""A broker's URL, whose password is never shown."""

import os
import ssl
from dataclasses import dataclass, field
from urllib.parse import parse_qsl, unquote, urlsplit

import pika

from tdrl.errors import BrokerError, suggest
from tdrl.secrecy import without_passwords

PASSWORD_VARIABLE = "TDRL_BROKER_PASSWORD"
_OPTIONS = ("heartbeat", "cacertfile", "certfile", "keyfile")
_SECONDS_TO_CONNECT = 10


@dataclass(frozen=True)
class Address:
    """Where a broker is: its `url`, which has no password in it, and the `password`."""

    url: str
    password: str = field(repr=False)

    @classmethod
    def parse(cls, url: str) -> "Address":
        """Read amqp[s]://user:password@host:port/vhost?option=value, with or without password."""
        public = without_passwords(url.strip(), one_url=True)
        scheme, _, rest = url.strip().partition("://")
        given = unquote(rest.rpartition("@")[0].partition(":")[2])
        if scheme.lower() not in ("amqp", "amqps"):
            raise BrokerError("A broker's URL looks like amqp://user:password@host:5672/vhost.")
        address = cls(public, given or os.environ.get(PASSWORD_VARIABLE) or "guest")
        address.parameters()
        return address

    def parameters(self) -> pika.ConnectionParameters:
        """Return pika's settings for a connection, or raise `BrokerError` at a bad URL."""
        try:
            parts = urlsplit(self.url)
            options = dict(parse_qsl(parts.query, keep_blank_values=True))
            secure = parts.scheme == "amqps"
            if unknown := options.keys() - set(_OPTIONS):
                name = min(unknown)
                raise BrokerError(
                    f"A broker's URL has no option {name!r}.{suggest(name, _OPTIONS)}"
                )
            if not secure and options.keys() - {"heartbeat"}:
                raise ValueError("certificates are for TLS, so it must start with amqps://")
            if "keyfile" in options and "certfile" not in options:
                raise ValueError("a keyfile needs its certfile")
            if not parts.hostname:
                raise ValueError("it names no host")
            return pika.ConnectionParameters(
                parts.hostname,
                parts.port or (5671 if secure else 5672),
                unquote(parts.path[1:]) or "/",
                pika.PlainCredentials(unquote(parts.username or "guest"), self.password),
                heartbeat=int(options.get("heartbeat", 15)),
                ssl_options=pika.SSLOptions(_tls(options), parts.hostname) if secure else None,
                socket_timeout=_SECONDS_TO_CONNECT,
                stack_timeout=_SECONDS_TO_CONNECT,
                blocked_connection_timeout=30,
            )
        except (ValueError, OSError) as error:
            raise BrokerError(f"Cannot use the broker URL {self.url}: {error}.") from None

    def __str__(self) -> str:
        return self.url.partition("?")[0]


def _tls(options: dict[str, str]) -> ssl.SSLContext:
    context = ssl.create_default_context(cafile=options.get("cacertfile"))
    if "certfile" in options:
        context.load_cert_chain(options["certfile"], options.get("keyfile"))
    return context
