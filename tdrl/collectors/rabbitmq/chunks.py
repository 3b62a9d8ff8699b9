"""Cutting a payload into pieces that any broker takes, and putting them together again."""

import struct
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from tdrl.codec import MAX_BYTES
from tdrl.errors import MessageError

CHUNK_BYTES = 4 * 2**20  # RabbitMQ 4 refuses a message past 16 MiB
_HEADER = struct.Struct("<4sQQII")  # magic, sender, number, part, parts
_MAGIC = b"TDRC"


def split(payload: bytes, sender: int, number: int) -> Iterator[bytes]:
    """Yield the chunks, of up to 4 MiB, of the `number`-th payload of a `sender`."""
    starts = range(0, len(payload), CHUNK_BYTES)
    for part, start in enumerate(starts):
        header = _HEADER.pack(_MAGIC, sender, number, part, len(starts))
        yield header + payload[start : start + CHUNK_BYTES]


@dataclass
class Parcel:
    """The `number`-th payload of a `sender`, with a receipt for each chunk that brought it."""

    sender: int
    number: int
    count: int
    parts: dict[int, bytes] = field(default_factory=dict)
    receipts: list[Any] = field(default_factory=list)

    @property
    def payload(self) -> bytes:
        """The parts, joined in order."""
        return b"".join(self.parts[part] for part in range(self.count))


class Assembler:
    """Puts payloads together from chunks that come in any order, and more than once."""

    def __init__(self) -> None:
        self._open: dict[tuple[int, int, int], Parcel] = {}

    def add(self, chunk: bytes, receipt: Any = None) -> Parcel | None:
        """Take a chunk with its receipt, and return the parcel that it completes, if any."""
        if not _HEADER.size < len(chunk) <= _HEADER.size + CHUNK_BYTES or chunk[:4] != _MAGIC:
            raise MessageError("it is not a chunk of a tdrl message")
        _, sender, number, part, count = _HEADER.unpack_from(chunk)
        if not part < count <= MAX_BYTES // CHUNK_BYTES or max(sender, number) >= 2**53:
            raise MessageError(f"it claims to be part {part} of {count} of message {number}")
        parcel = self._open.setdefault((sender, number, count), Parcel(sender, number, count))
        parcel.parts[part] = chunk[_HEADER.size :]
        parcel.receipts.append(receipt)
        return self._open.pop((sender, number, count)) if len(parcel.parts) == count else None

    def evict(self) -> list[Parcel]:
        """Give up the oldest unfinished parcels, if they hold more than two of the largest."""
        evicted = []
        while sum(len(p.receipts) for p in self._open.values()) > 2 * MAX_BYTES // CHUNK_BYTES:
            evicted.append(self._open.pop(next(iter(self._open))))
        return evicted
