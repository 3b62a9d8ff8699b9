"""Arrays that are NumPy's on the host, and tensors if they are kept on a GPU.

What is written with these works on both. Only what returns to the host waits for a GPU.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

Array = Any
"""An `np.ndarray`, or a `Tensor` that is not on the CPU."""
_TORCH_TYPES: dict[type, torch.dtype] = {
    np.float32: torch.float32,
    np.float64: torch.float64,
    np.int64: torch.int64,
    np.uint8: torch.uint8,
}


def as_array(value: Any) -> Array:
    """Leave a tensor on its GPU, and turn anything else into an `np.ndarray`."""
    return value if isinstance(value, Tensor) and not value.is_cpu else np.asarray(value)


def on_host(value: Any) -> Any:
    """Turn a tensor into an `np.ndarray`, and leave anything else as it is."""
    return value.numpy(force=True) if isinstance(value, Tensor) else value


def on_device(array: Array, device: torch.device) -> Tensor:
    """Return a copy as a tensor on `device`."""
    if isinstance(array, Tensor):
        return array.to(device, copy=True)
    return torch.from_numpy(np.array(array, order="C")).to(device, non_blocking=True)


def beside(array: Array, other: Array) -> Array:
    """Send an array from the host to the GPU of `other`, if that is on one."""
    if type(other) is np.ndarray or isinstance(array, Tensor):
        return array
    return on_device(array, other.device)


def copy_as(array: Array, dtype: type) -> Array:
    """Return a contiguous copy in one of NumPy's float32, float64, int64 and uint8."""
    if type(array) is np.ndarray:
        return array.astype(dtype, order="C")
    return array.to(_TORCH_TYPES[dtype], copy=True, memory_format=torch.contiguous_format)


def join(parts: Sequence[Array], axis: int, dtype: type | None = None) -> Array:
    """Concatenate arrays, on a GPU if any of them is there."""
    for part in parts:
        if type(part) is not np.ndarray:
            cast = [copy_as(each, dtype) for each in parts] if dtype else parts
            return torch.cat([beside(each, part) for each in cast], axis)
    return np.concatenate(parts, axis, dtype=dtype)


def where(mask: np.ndarray, new: Array, old: Array) -> Array:
    """Take `new` where the mask is true and `old` elsewhere, on a GPU if either is there."""
    if type(new) is np.ndarray and type(old) is np.ndarray:
        return np.where(mask, new, old)
    new = beside(new, old)
    return torch.where(beside(mask, new), new, beside(old, new))


def column_sums(rows: Array) -> np.ndarray:
    """Sum [rows, size] over the rows where they are, and return the result on the host."""
    sums: np.ndarray = np.add.reduce(rows) if type(rows) is np.ndarray else on_host(rows.sum(0))
    return sums


def all_finite(values: Array) -> bool:
    """Tell whether an array is free of NaN and infinity."""
    if type(values) is not np.ndarray and isinstance(values, Tensor):  # the first is quicker
        return not values.is_floating_point() or bool(values.isfinite().all())
    return 0 not in np.isfinite(values).tobytes()  # a reduction's set-up takes several times longer
