"""Between TensorDicts of transitions and a buffer's columns."""

import re
from dataclasses import dataclass

import numpy as np
import torch
from tensordict import TensorDictBase

from tdrl.buffers.journal import REWARD
from tdrl.buffers.manifest import Field, Key, Kind
from tdrl.errors import StorageError

_FLAGS = ("done", "terminated", "truncated", "is_init")
# Bookkeeping of collectors and samplers, which the buffer works out for itself.
_NOT_STORED = {*_FLAGS, "collector", "episode", "index", "row", "td_error", "priority_weight"}
_NOT_STORED |= {"sample", "action_log_prob", "recurrent_state"}  # of no use to a later policy
_MUST_BE_FINITE = ("observation", "action", "reward", "cost")


@dataclass
class Steps:
    """Consecutive steps of E envs: every array is [E, T, ...]."""

    arrays: dict[Key, np.ndarray]
    terminated: np.ndarray
    truncated: np.ndarray

    @classmethod
    def from_tensordict(cls, batch: TensorDictBase, envs: int) -> "Steps":
        found: dict[Key, np.ndarray] = {}
        _collect(batch, (), found)
        for needed in (REWARD, ("next", "terminated")):
            if needed not in found:
                raise StorageError(
                    f"The data has no {needed}. A buffer takes transitions, and needs `terminated` "
                    "to tell a time limit from the end of the task."
                )
        if ("steps_to_next_obs",) in found:
            raise StorageError("The buffer stores single steps, and these are n-step rows.")
        shape, dims = (envs, batch.numel() // envs), batch.ndim
        terminated = found["next", "terminated"].reshape(shape).astype(bool, copy=False)
        truncated = np.zeros(shape, bool)
        if ("next", "truncated") in found:
            truncated |= found["next", "truncated"].reshape(shape).astype(bool, copy=False)
        if ("next", "done") in found:
            truncated |= found["next", "done"].reshape(shape) > terminated
        arrays = {
            key: array if dims == 2 else array.reshape(*shape, *array.shape[dims:])
            for key, array in found.items()
            if key[-1] not in _FLAGS
        }
        return cls(arrays, terminated, truncated)

    def infer_fields(self) -> list[Field]:
        fields: list[Field] = []
        for key, array in sorted(self.arrays.items()):
            if key[0] == "next" and key[1:] in self.arrays:
                continue
            if array.dtype.kind not in "biuf" or not array.size:
                raise StorageError(
                    f"Cannot store {_name(key)}: {array.dtype}{list(array.shape[2:])}."
                )
            name = re.sub(r"[^A-Za-z0-9_.]", "_", ".".join(key))[:80]
            kind: Kind = "observation" if ("next", *key) in self.arrays else "step"
            file = f"{len(fields)}-{name}.bin"
            fields.append(Field(key, kind, array.dtype.str, array.shape[2:], file))
        if not any(field.kind == "observation" for field in fields):
            raise StorageError("The data has no observation: no key is also found under `next`.")
        return fields

    def check(self, fields: list[Field]) -> None:
        expected = {field.key: field for field in fields}
        expected |= {("next", *f.key): f for f in fields if f.kind == "observation"}
        if expected.keys() != self.arrays.keys():
            missing = [_name(key) for key in expected if key not in self.arrays]
            extra = [_name(key) for key in self.arrays if key not in expected]
            raise StorageError(
                "The data's keys differ from the buffer's. "
                f"Missing: {', '.join(missing) or 'none'}. "
                f"Unexpected: {', '.join(extra) or 'none'}."
            )
        for key, field in expected.items():
            array = self.arrays[key]
            if array.shape[2:] != field.shape or array.dtype != field.dtype:
                raise StorageError(
                    f"The data's {_name(key)} is {array.dtype}{list(array.shape[2:])}, "
                    f"and the buffer's is {field.describe()}."
                )
            if (
                key[-1] in _MUST_BE_FINITE
                and array.dtype.kind == "f"
                and not np.isfinite(array).all()
            ):
                env, step = np.argwhere(~np.isfinite(array))[0][:2]
                raise StorageError(
                    f"{_name(key)} is not finite at step {step} of env {env}; nothing was stored."
                )


def source_of(batch: TensorDictBase) -> str:
    """The worker whose episodes a batch continues; empty for a local collector."""
    labels = batch.get("collector", None)
    source = None if labels is None else labels.get("source", None)
    return "" if source is None else f"worker {source.flatten()[0].item()}"


def _collect(batch: TensorDictBase, prefix: Key, found: dict[Key, np.ndarray]) -> None:
    for name, value in batch.items():
        if name.startswith("_") or (
            not prefix and (name in _NOT_STORED or name in ("reward", "cost"))
        ):
            continue
        key = (*prefix, name)
        if isinstance(value, torch.Tensor):
            found[key] = value.numpy(force=True)
        elif isinstance(value, TensorDictBase):
            _collect(value, key, found)
        else:
            raise StorageError(f"Cannot store {_name(key)}: a buffer holds tensors only.")


def _name(key: Key) -> str:
    return repr(key[0] if len(key) == 1 else key)
