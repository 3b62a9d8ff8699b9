"""Forwards to `tdrl.codec`."""

from tdrl.codec import (
    MAX_BYTES,
    MAX_DEPTH,
    MAX_HEADER_BYTES,
    VERSION,
    Key,
    Layout,
    Message,
    decode,
    encode,
    layout_of,
    seal,
)

__all__ = [
    "MAX_BYTES",
    "MAX_DEPTH",
    "MAX_HEADER_BYTES",
    "VERSION",
    "Key",
    "Layout",
    "Message",
    "decode",
    "encode",
    "layout_of",
    "seal",
]
