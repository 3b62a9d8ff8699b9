"""Crash-safe, pickle-free files."""

import json
import os
import re
import shutil
import zlib
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch

from tdrl import system
from tdrl.errors import StorageError


def cache_folder() -> Path:
    """Return the folder for compiled code: TDRL_CACHE, or else tdrl's in the user's cache."""
    if chosen := os.environ.get("TDRL_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tdrl"


def read_text(path: Path, max_bytes: int) -> str:
    """Read a file that someone typed, in UTF-8, UTF-16 or UTF-32.

    Line ends and no-break spaces come back plain. A file of more than `max_bytes` is refused.
    """
    try:
        with path.open("rb") as file:
            content = file.read(max_bytes + 1)
        if len(content) > max_bytes:
            raise ValueError(f"it may have {max_bytes:,} bytes at most")
        text = content.decode(json.detect_encoding(content))
    except UnicodeError as error:
        raise StorageError(f"Cannot read {path}: {error}. Save it as UTF-8.") from error
    except (OSError, ValueError) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        raise StorageError(f"Cannot read {path}: {cause}.") from error
    return re.sub(r"\r\n?", "\n", text).replace("\N{NO-BREAK SPACE}", " ")


def require_own(path: Path, mark: str, what: str) -> None:
    """Refuse to replace a file unless it is missing, empty or has the `mark` of a tdrl `what`."""
    try:
        content = path.read_bytes() if path.exists() else b""
    except OSError as error:
        raise StorageError(f"Cannot write {path}: {error.strerror}.") from error
    if content and mark.encode() not in content:
        raise StorageError(
            f"{path} is not a tdrl {what}, so it is left as it is. Name another file, or remove it."
        )


def write_atomically(path: Path, content: bytes) -> None:
    """Write a file so that after a crash it holds either its old content or all of the new."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        partial.unlink(missing_ok=True)  # in a folder from elsewhere, it could be a link
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        if path.is_file():
            shutil.copymode(path, partial)
        system.replace(partial, path)
    except OSError as error:
        partial.unlink(missing_ok=True)
        raise StorageError(f"Cannot write {path}: {error.strerror}. It is unchanged.") from error
    system.flush_folder(path.parent)


def check_format(path: Path, header: object, kind: str, version: int) -> None:
    """Refuse a header that is not of format `kind`, or is newer than `version`."""
    if not isinstance(header, dict) or header.get("format") != kind:
        raise StorageError(f"{path} is not a {kind} file.")
    found = header.get("version")
    if not isinstance(found, int) or found < 1:
        raise StorageError(f"{path} is damaged: it has no format version.")
    if found > version:
        raise StorageError(
            f"{path} has format version {found}, and this tdrl reads up to {version}. "
            "Upgrade tdrl to open it."
        )


def save_tree(path: Path, tree: dict[str, Any], kind: str, version: int) -> None:
    """Write a tree (see `tree_to_bytes`) atomically, as a file of format `kind` and `version`."""
    write_atomically(path, tree_to_bytes(tree, {"format": kind, "version": version}))


def tree_to_bytes(tree: dict[str, Any], header: dict[str, Any]) -> bytes:
    """Encode nested dicts and lists of tensors and JSON values as one safetensors file."""
    tensors: dict[str, torch.Tensor] = {}

    def encode(node: Any, name: str) -> Any:
        if isinstance(node, torch.Tensor):
            if name in tensors:  # a key may hold a slash
                name += f"#{len(tensors)}"
            tensors[name] = node.detach().cpu().clone(memory_format=torch.contiguous_format)
            return {"$tensor": name}
        if isinstance(node, dict):
            return {key: encode(value, f"{name}/{key}") for key, value in node.items()}
        if isinstance(node, list | tuple):
            return [encode(value, f"{name}/{index}") for index, value in enumerate(node)]
        return node

    text = json.dumps(encode(tree, ""))
    header = {**header, "crc32": _checksum(text, tensors)}
    return safetensors.torch.save(tensors, {"header": json.dumps(header), "tree": text})


def tree_from_bytes(content: bytes) -> dict[str, Any]:
    """Decode what `tree_to_bytes` has made, without checking its format or its checksum."""
    header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
    return _decode(header["__metadata__"]["tree"], safetensors.torch.load(content))


def load_tree(path: Path, kind: str, version: int) -> dict[str, Any]:
    """Read what `save_tree` has written, and check it. Tuples come back as lists."""
    try:
        with safetensors.safe_open(path, framework="pt") as file:
            metadata = file.metadata() or {}
            header = json.loads(metadata.get("header", "null"))
            check_format(path, header, kind, version)
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    except (OSError, ValueError, safetensors.SafetensorError) as error:
        raise StorageError(f"{path} is damaged or unreadable: {error}") from error
    text = metadata.get("tree", "")
    if header.get("crc32") != _checksum(text, tensors):
        raise StorageError(f"{path} is damaged: its checksum does not match.")
    return _decode(text, tensors)


def _decode(text: str, tensors: dict[str, torch.Tensor]) -> dict[str, Any]:
    tree: dict[str, Any] = json.loads(
        text, object_hook=lambda node: tensors[node["$tensor"]] if "$tensor" in node else node
    )
    return tree


def _checksum(text: str, tensors: dict[str, torch.Tensor]) -> int:
    crc = zlib.crc32(text.encode())
    for name in sorted(tensors):
        if tensors[name].numel():
            crc = zlib.crc32(tensors[name].reshape(-1).view(torch.uint8).numpy().data, crc)
    return crc
