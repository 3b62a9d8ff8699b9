"""Between TensorDicts of transitions and a buffer's columns."""

import re
from dataclasses import dataclass

import numpy as np
import torch
from tensordict import TensorDictBase

from tdrl.buffers.storage.journal import REWARD
from tdrl.buffers.storage.keys import FLAGS, KeyFilter
from tdrl.buffers.storage.manifest import Field, Key, Kind
from tdrl.buffers.storage.ring import Ending
from tdrl.errors import StorageError
from tdrl.protocols import AUTORESET

_MUST_BE_FINITE = ("observation", "action", "reward", "cost")
_MARKS = {(AUTORESET,), *(("next", name) for name in FLAGS)}
_ENDINGS = np.array([Ending.OPEN, Ending.TRUNCATED, Ending.TERMINATED, Ending.BOTH])


@dataclass
class Steps:
    """Consecutive steps of several envs, as NumPy arrays.

    Attributes:
        arrays: The entries to store, by key. Each has shape [envs, time, ...].
        shape: The numbers of envs and of steps in time.
        flags: `terminated`, and `done` and `truncated` if they were given. Each has one bool for
            each step.
        skipped: Shape [envs, time], if some steps are no transitions. Those are not stored.
    """

    arrays: dict[Key, np.ndarray]
    shape: tuple[int, int]
    flags: dict[str, np.ndarray]
    skipped: np.ndarray | None = None

    @classmethod
    def from_tensordict(cls, batch: TensorDictBase, envs: int, keys: KeyFilter) -> "Steps":
        """Take the steps of a batch of transitions, sharing its memory where that is possible.

        The batch has its `envs` one after another, each with its steps in order of time.
        """
        arrays: dict[Key, np.ndarray] = {}
        flags: dict[str, np.ndarray] = {}
        _collect(batch, (), keys, arrays, flags)
        marks = flags.pop(AUTORESET, None)
        if REWARD not in arrays or "terminated" not in flags:
            missing = ("next", "terminated") if REWARD in arrays else REWARD
            raise StorageError(
                f"The data has no {missing}. A buffer takes transitions, and needs `terminated` "
                "to tell a time limit from the end of the task."
            )
        if ("steps_to_next_obs",) in arrays:
            raise StorageError(
                "The buffer stores single steps, and these are n-step rows. Give it n_step instead."
            )
        keys.warn()
        given = batch.batch_size
        count, dims = given.numel() or 1, len(given)
        shape = envs, count // envs
        for flag in flags.values():
            if flag.size != count:
                raise StorageError("A step needs one `done`, one `terminated` and one `truncated`.")
        if given != shape:
            arrays = {
                key: array.reshape(shape + array.shape[dims:]) for key, array in arrays.items()
            }
        skipped = marks.reshape(shape) if marks is not None and marks.any() else None
        return cls(arrays, shape, flags, skipped)

    @property
    def all_go_on(self) -> bool:
        """Whether all are transitions, and none ends its episode."""
        flags = b"".join(map(np.ndarray.tobytes, self.flags.values()))
        return self.skipped is None and 1 not in flags

    def endings(self) -> np.ndarray:
        """Return the `Ending` of each step's episode after it, shape [envs, time]."""
        terminated = self.flags["terminated"].reshape(self.shape)
        truncated = self.flags.get("done", terminated).reshape(self.shape) > terminated
        if "truncated" in self.flags:
            truncated |= self.flags["truncated"].reshape(self.shape)
        endings: np.ndarray = _ENDINGS.take(2 * terminated + truncated)
        return endings

    def infer_fields(self) -> list[Field]:
        """Return the fields that these steps need. A key that is under `next` too is observed."""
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


class Layout:
    """What steps must be like to be stored in these `fields`.

    Attributes:
        observed: The keys of the observations.
        sources: For each field, the entry of a step that is written to it.
    """

    def __init__(self, fields: list[Field]) -> None:
        self.fields = fields
        self.observed = [field.key for field in fields if field.kind == "observation"]
        self.sources = {
            f.key: ("next", *f.key) if f.key in self.observed else f.key for f in fields
        }
        entries = {f.key: f for f in fields} | {self.sources[f.key]: f for f in fields}
        self._expected = {key: (field, np.dtype(field.dtype)) for key, field in entries.items()}

    def check(self, steps: Steps) -> None:
        """Raise `StorageError` unless the steps have exactly these fields, and are finite."""
        expected, arrays = self._expected, steps.arrays
        if expected.keys() != arrays.keys():
            missing = [_name(key) for key in expected if key not in arrays]
            extra = [_name(key) for key in arrays if key not in expected]
            advice = " The first batch fixed the keys; name the others in drop=." if extra else ""
            raise StorageError(
                "The data's keys differ from the buffer's. "
                f"Missing: {', '.join(missing) or 'none'}. "
                f"Unexpected: {', '.join(extra) or 'none'}.{advice}"
            )
        for key, (field, dtype) in expected.items():
            array = arrays[key]
            if array.shape[2:] != field.shape or array.dtype != dtype:
                raise StorageError(
                    f"The data's {_name(key)} is {array.dtype}{list(array.shape[2:])}, "
                    f"and the buffer's is {field.describe()}."
                )
            # A search for a byte takes a fraction of the time of `all`.
            if (
                key[-1] in _MUST_BE_FINITE
                and dtype.kind == "f"
                and 0 in np.isfinite(array).tobytes()
            ):
                env, step = np.argwhere(~np.isfinite(array))[0][:2]
                raise StorageError(
                    f"{_name(key)} is not finite at step {step} of env {env}; nothing was stored."
                )


def source_of(batch: TensorDictBase) -> str:
    """Return the name of the worker whose episodes a batch continues; empty if it has none."""
    labels = batch.get("collector", None)
    source = None if labels is None else labels.get("source", None)
    return "" if source is None or not source.numel() else f"worker {source.flatten()[0].item()}"


def array_of(tensor: torch.Tensor) -> np.ndarray:
    """Return `tensor.numpy(force=True)`, in half the time for a plain one on the CPU."""
    try:
        return tensor.numpy()
    except (TypeError, RuntimeError):
        return tensor.numpy(force=True)


def _collect(
    batch: TensorDictBase,
    prefix: Key,
    keys: KeyFilter,
    arrays: dict[Key, np.ndarray],
    flags: dict[str, np.ndarray],
) -> None:
    for name, value in batch.items():
        key = (*prefix, name)
        if isinstance(value, torch.Tensor):
            try:
                if keys[key]:
                    arrays[key] = array_of(value)
                elif key in _MARKS:
                    flags[name] = array_of(value if value.dtype is torch.bool else value.bool())
            except TypeError:
                raise StorageError(
                    f"Cannot store {_name(key)}: NumPy has no {value.dtype}."
                ) from None
        elif isinstance(value, TensorDictBase):
            _collect(value, key, keys, arrays, flags)
        elif keys[key]:
            raise StorageError(
                f"Cannot store {_name(key)}: a buffer holds tensors only. Name it in drop=."
            )


def _name(key: Key) -> str:
    return repr(key[0] if len(key) == 1 else key)
