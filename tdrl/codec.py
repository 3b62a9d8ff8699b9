"""Nested TensorDicts as bytes, without pickle: a short envelope around a safetensors file."""

import json
import math
import struct
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import safetensors
import safetensors.torch
import torch
from tensordict import TensorDict, TensorDictBase

from tdrl.errors import MessageError

VERSION = 1
MAX_BYTES, MAX_HEADER_BYTES, MAX_DEPTH = 2**30, 2**20, 16
_MAGIC = b"TDRL"
_ENVELOPE = struct.Struct("<4sHI")  # magic, version, CRC-32 of the rest
_DTYPES = {
    **{"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16},
    **{"I64": torch.int64, "I32": torch.int32, "I16": torch.int16, "I8": torch.int8},
    **{"U8": torch.uint8, "BOOL": torch.bool},
}

Key = tuple[str, ...]
Layout = Mapping[Key, tuple[torch.dtype, tuple[int, ...]]]


@dataclass(frozen=True)
class Message:
    """What was decoded: the `data`, and the JSON object `info` that came with it."""

    data: TensorDictBase
    info: dict[str, Any]


def layout_of(data: TensorDictBase) -> Layout:
    """Return the dtype and shape of each tensor, by its nested key."""
    return {
        (key,) if isinstance(key, str) else key: (value.dtype, tuple(value.shape))
        for key, value in data.items(True, True)
    }


def encode(data: TensorDictBase, info: Mapping[str, Any] | None = None) -> bytes:
    """Encode real or boolean tensors, up to 16 levels deep and 1 GiB, and a JSON object `info`."""
    tensors: dict[str, torch.Tensor] = {}

    def describe(node: Any, path: Key) -> Any:
        if len(path) > MAX_DEPTH:
            raise MessageError(f"{path} is nested deeper than {MAX_DEPTH} levels")
        if isinstance(node, TensorDict):
            entries = {key: describe(value, (*path, key)) for key, value in node.items()}
            return {"batch_size": list(node.shape), "names": node.names, "entries": entries}
        if not isinstance(node, torch.Tensor) or node.dtype not in _DTYPES.values():
            raise MessageError(f"{path} is not a tensor of real numbers or booleans")
        name = str(len(tensors))
        tensors[name] = node.detach().cpu().clone(memory_format=torch.contiguous_format)
        return name

    tree = json.dumps({"data": describe(data, ()), "info": dict(info or {})})
    body = safetensors.torch.save(tensors, {"tree": tree})
    if len(body) > MAX_BYTES - _ENVELOPE.size:
        raise MessageError(f"{len(body):,} bytes are past a message's limit of {MAX_BYTES:,}")
    return seal(body)


def seal(body: bytes) -> bytes:
    """Put the envelope, with its version and checksum, around a safetensors file."""
    return _ENVELOPE.pack(_MAGIC, VERSION, zlib.crc32(body)) + body


def decode(payload: bytes, layout: Layout | None = None) -> Message:
    """Turn what `encode` returned back into a TensorDict and its `info`.

    Args:
        payload: The bytes, which may come from anyone.
        layout: The keys, dtypes and shapes that the data must have, if they are known.

    Raises:
        MessageError: If anything is wrong. Size, nesting and layout are checked before any tensor
            is made.
    """
    body = _unseal(payload)
    try:
        length = int.from_bytes(body[:8], "little")
        if length > min(MAX_HEADER_BYTES, len(body)):
            raise MessageError(f"its header claims {length:,} bytes")
        header = json.loads(body[8 : 8 + length])
        tree = json.loads(header.pop("__metadata__")["tree"])
        found = dict(_leaves(tree["data"], header, (), ()))
        if sum(math.prod(shape) * dtype.itemsize for dtype, shape in found.values()) > len(body):
            raise MessageError("its tensors claim more bytes than it has")
        if layout is not None and found != layout:
            key = min(key for key in {*found, *layout} if found.get(key) != layout.get(key))
            raise MessageError(f"{key!r:.80} is {found.get(key)!r:.80}, not {layout.get(key)}")
        return Message(_assemble(tree["data"], safetensors.torch.load(body)), {**tree["info"]})
    except MessageError:
        raise
    except Exception as error:  # whatever a parser makes of foreign bytes
        raise MessageError(f"it cannot be read ({error!r:.120})") from error


def _unseal(payload: bytes) -> bytes:
    if not _ENVELOPE.size + 8 <= len(payload) <= MAX_BYTES or payload[:4] != _MAGIC:
        raise MessageError("it is not a tdrl message")
    _, version, crc = _ENVELOPE.unpack_from(payload)
    if version != VERSION:
        raise MessageError(f"it has format version {version}, and this tdrl reads {VERSION}")
    body = payload[_ENVELOPE.size :]
    if zlib.crc32(body) != crc:
        raise MessageError("its checksum does not match")
    return body


def _leaves(node: Any, unused: dict[str, Any], path: Key, batch: tuple[int, ...]) -> Any:
    if len(path) > MAX_DEPTH:
        raise MessageError(f"it is nested deeper than {MAX_DEPTH} levels")
    entry = unused.pop(node) if isinstance(node, str) else None
    shape = tuple(node["batch_size"] if entry is None else entry["shape"])
    valid = len(shape) <= 32 and all(type(size) is int and 0 <= size < 2**31 for size in shape)
    if not valid or shape[: len(batch)] != batch:
        raise MessageError(f"{path!r:.80} has the shape {shape!r:.80} in a batch of {batch}")
    if entry is not None:
        yield path, (_DTYPES[entry["dtype"]], shape)
    else:
        for key, child in node["entries"].items():
            yield from _leaves(child, unused, (*path, key), shape)


def _assemble(node: Any, tensors: dict[str, torch.Tensor]) -> TensorDictBase:
    entries = {}
    for key, child in node["entries"].items():
        value = tensors[child] if isinstance(child, str) else _assemble(child, tensors)
        is_flag = isinstance(child, str) and value.dtype == torch.bool
        entries[key] = value.view(torch.uint8) != 0 if is_flag else value  # any byte may be there
    return TensorDict(
        entries, node["batch_size"], names=node["names"] if any(node["names"]) else None
    )
