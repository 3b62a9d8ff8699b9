"""A copy of a ring's fields on a device, so that only row numbers travel there for a sample."""

from typing import TypeVar

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor

from tdrl.buffers.storage.manifest import Key
from tdrl.buffers.storage.ring import Ring
from tdrl.errors import StorageError

Data = TypeVar("Data", Tensor, TensorDictBase)
_ROWS_PER_COPY = 4096


class DeviceCopy:
    """Holds every field of a ring on a device, row for row, from its present steps on."""

    def __init__(self, ring: Ring, device: torch.device | str) -> None:
        self._ring, self._device, manifest = ring, device, ring.manifest
        try:
            self._columns = {
                key: torch.from_numpy(column.array[:0].copy()).new_empty(
                    (manifest.ring, *column.array.shape[1:]), device=device
                )
                for key, column in ring.fields.items()
            }
        except torch.OutOfMemoryError as error:
            raise StorageError(
                f"A buffer of {manifest.capacity:,} steps does not fit on {device}. Sample on the "
                "host with --no-device-buffer, or give a new run a lower --capacity."
            ) from error
        for first in range(manifest.tail, manifest.head, _ROWS_PER_COPY):
            self.copy(np.arange(first, min(first + _ROWS_PER_COPY, manifest.head)) % manifest.ring)

    def copy(self, rows: np.ndarray) -> None:
        """Bring these rows, shape [count], up to date with the files."""
        places = self._sent(rows)
        for key, column in self._columns.items():
            column[places] = self._sent(self._ring.fields[key].array.take(rows, axis=0))

    def take(self, key: Key, rows: np.ndarray) -> Tensor:
        """Return a field's values in these rows, with the shape [*rows.shape, *field.shape]."""
        return self._columns[key][self._sent(rows)]

    def _sent(self, array: np.ndarray) -> Tensor:
        return sent(torch.from_numpy(array), self._device)


def sent(data: Data, device: torch.device | str) -> Data:
    """Return host data on a device, without waiting for the work that a GPU still has to do."""
    # CUDA has read unpinned memory when the call returns. MPS would read it later.
    return data.to(device, non_blocking=str(device).startswith("cuda"))
