"""`manifest.json`: the one small file whose atomic replacement is a commit."""

import json
import zlib
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np

from tdrl.buffers.storage.open_episodes import OpenEpisodes
from tdrl.buffers.storage.origin import DataOrigin
from tdrl.errors import StorageError
from tdrl.files import check_format, write_atomically

MANIFEST_FILE = "manifest.json"
_FORMAT, _VERSION = "tdrl buffer", 3  # 2 added `origin`, and 3 its `wrappers` and `evaluation`
_MAX_BYTES = 16 << 20

Key = tuple[str, ...]
Kind = Literal["observation", "step"]


@dataclass(frozen=True)
class Field:
    """One stored entry of the steps.

    Attributes:
        key: Its nested key.
        kind: An "observation" is stored once, and read under both `key` and `next`.
        dtype: NumPy's code for its type, such as "<f4".
        shape: Its shape in one step.
        file: The name of its file.
    """

    key: Key
    kind: Kind
    dtype: str
    shape: tuple[int, ...]
    file: str

    def describe(self) -> str:
        """Return the dtype and shape for a message, such as `float32[3]`."""
        return f"{np.dtype(self.dtype).name}{list(self.shape)}"


@dataclass
class Manifest:
    """What a buffer holds as of one commit; docs/buffer-format.md describes each entry.

    Positions count every row ever written, and position p lies in row p % ring of the files.
    """

    env: str | None
    action_repeat: int
    capacity: int
    ring: int
    fields: list[Field] = field(default_factory=list)
    commit: int = 0
    for_checkpoint: bool = False
    tail: int = 0
    head: int = 0
    steps: int = 0
    id_offset: int = 0
    first_episode: int = 0
    next_episode: int = 0
    open_episodes: OpenEpisodes = field(default_factory=OpenEpisodes)
    origin: dict[str, Any] = field(default_factory=dict)

    @property
    def oldest_open(self) -> int:
        """The lowest number of an episode in progress, or else that of the next episode."""
        return int(self.open_episodes.entries["number"].min(initial=self.next_episode))

    def read_origin(self) -> DataOrigin:
        """Return where the data is from, and raise `ValueError` if that is not valid."""
        named = {"env": self.env, "action_repeat": self.action_repeat}
        return DataOrigin.from_json({**self.origin, **named})

    def set_origin(self, origin: DataOrigin) -> None:
        """Record where the data is from."""
        self.origin = origin.to_json()
        self.env, self.action_repeat = self.origin.pop("env"), self.origin.pop("action_repeat")

    def to_json(self) -> dict[str, Any]:
        """Return the entries as a JSON object."""
        episodes = self.open_episodes.to_json()
        return asdict(replace(self, open_episodes=OpenEpisodes())) | {"open_episodes": episodes}

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Self:
        """Read what `to_json` returned, and raise `ValueError` at a field that is not valid."""
        fields = [
            Field(**{**entry, "key": tuple(entry["key"]), "shape": tuple(entry["shape"])})
            for entry in data["fields"]
        ]
        for entry in fields:
            if Path(entry.file).name != entry.file or np.dtype(entry.dtype).kind not in "biuf":
                raise ValueError(f"the field in {entry.file!r} is not valid")
        episodes = OpenEpisodes(dict(data["open_episodes"]))
        manifest = cls(**{**data, "fields": fields, "open_episodes": episodes})
        if kwargs := manifest.read_origin().env_kwargs:  # an older manifest may hold secrets
            manifest.origin = manifest.origin | {"env_kwargs": kwargs}
        return manifest

    def write(self, folder: Path) -> None:
        """Replace the folder's manifest atomically."""
        body = self.to_json()
        document = {"format": _FORMAT, "version": _VERSION, "crc32": _checksum(body), **body}
        write_atomically(folder / MANIFEST_FILE, json.dumps(document, indent=1).encode())

    @classmethod
    def read(cls, folder: Path) -> Self:
        """Read the folder's manifest, and raise `StorageError` if it is missing or damaged."""
        path = folder / MANIFEST_FILE
        if not path.is_file():
            why = f"it has no {MANIFEST_FILE}" if folder.is_dir() else "there is no such folder"
            raise StorageError(f"{folder} is not a buffer: {why}.")
        try:
            if path.stat().st_size > _MAX_BYTES:
                raise ValueError(f"it is larger than {_MAX_BYTES >> 20} MiB")
            body = json.loads(path.read_bytes())
            check_format(path, body, _FORMAT, _VERSION)
            del body["format"], body["version"]
            if body.pop("crc32") != _checksum(body):
                raise ValueError("its checksum does not match")
            return cls.from_json(body)
        except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
            raise StorageError(f"{path} is damaged: {error}.") from error


def _checksum(body: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(body, sort_keys=True).encode())
