"""Recording the operations that a function performs, and the memory that each one touches."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten
Step = Callable[[], Sequence[Tensor]]
Rewrites = Mapping[Any, Callable[..., Any]]
_UNDECLARED_WRITES = ("running_mean", "running_var")  # of batch norm


@dataclass(eq=False)
class Buffer:
    """A block of memory. It has a `storage` if it was there before the recording."""

    nbytes: int
    device: torch.device
    storage: torch.UntypedStorage | None = None


@dataclass(frozen=True)
class View:
    """Where a tensor's elements are. Reshaping and slicing leave no other trace."""

    buffer: Buffer
    dtype: torch.dtype
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


@dataclass(eq=False)
class Call:
    """An operation, with a `View` for each tensor. `results` has one for each new tensor."""

    op: Any
    arguments: dict[str, Any]
    results: list[View | None]
    reads: set[Buffer]
    writes: set[Buffer]

    @property
    def is_random(self) -> bool:
        return torch.Tag.nondeterministic_seeded in self.op.tags


@dataclass
class Tape:
    calls: list[Call]
    outputs: list[View]


def record(step: Step, rewrites: Rewrites | None = None) -> Tape:
    """Run `step` once. What neither its outputs nor any lasting tensor depends on is left out.

    Random draws all stay, so that a replay takes the same numbers from the generator.
    """
    validating = Distribution._validate_args
    Distribution.set_default_validate_args(False)  # it branches on data
    try:
        with _Recorder(rewrites or {}) as recorder:
            outputs = [t.detach().clone(memory_format=torch.contiguous_format) for t in step()]
    finally:
        Distribution.set_default_validate_args(validating)
    views = [recorder.view(output) for output in outputs]
    needed, kept = {view.buffer for view in views}, []
    for call in reversed(recorder.calls):
        if call.is_random or any(b in needed or b.storage is not None for b in call.writes):
            kept.append(call)
            needed |= call.reads
    return Tape(kept[::-1], views)


@contextmanager
def undone(tensors: Sequence[Tensor]) -> Iterator[None]:
    """Afterwards, `tensors` and the random generators are as they were before."""
    saved = [tensor.detach().clone() for tensor in tensors]
    devices = {tensor.device for tensor in tensors if tensor.is_cuda}
    with torch.random.fork_rng(devices=list(devices)):
        try:
            yield
        finally:
            for tensor, value in zip(tensors, saved, strict=True):
                if not torch.equal(tensor, value):  # an expanded one cannot be written to
                    tensor.data.copy_(value)


def replacing(value: Any, kind: type, convert: Callable[[Any], Any]) -> Any:
    """An argument, with each `kind` in it converted."""
    if isinstance(value, list | tuple):
        return [replacing(item, kind, convert) for item in value]
    return convert(value) if isinstance(value, kind) else value


def leaves(value: Any) -> list[Any]:
    if isinstance(value, list | tuple):
        return [leaf for item in value for leaf in leaves(item)]
    return [value]


class _Recorder(TorchDispatchMode):
    def __init__(self, rewrites: Rewrites) -> None:
        super().__init__()
        self.calls: list[Call] = []
        self._rewrites = rewrites
        self._constants: set[Buffer] = set()  # made from literals alone
        # Weak, so that values are freed as usual while their identities stay unique.
        self._buffers: dict[StorageWeakRef, Buffer] = {}

    def view(self, tensor: Tensor, is_new: bool = False) -> View:
        storage = tensor.untyped_storage()
        unknown = Buffer(0, tensor.device, None if is_new else storage)
        buffer = self._buffers.setdefault(StorageWeakRef(storage), unknown)
        buffer.nbytes = max(buffer.nbytes, storage.nbytes())
        offset = int(tensor.storage_offset())
        return View(buffer, tensor.dtype, offset, tuple(tensor.shape), tensor.stride())

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op in self._rewrites:
            with self:
                result = self._rewrites[op](*args, **kwargs)
            if result is not NotImplemented:
                return result
        if is_literal := op is aten.lift_fresh.default:  # what follows may change it in place
            op = aten.clone.default
        if op.is_view:
            self.view(args[0])
            with self:  # within a rewrite, `to` and `contiguous` arrive whole, and may copy
                result = op.decompose(*args, **kwargs)
            return op(*args, **kwargs) if result is NotImplemented else result
        schema = op._schema.arguments
        named = dict(zip((a.name for a in schema), args, strict=False)) | kwargs
        arguments = {name: replacing(value, Tensor, self.view) for name, value in named.items()}
        result = op(*args, **kwargs)

        name = op.overloadpacket.__name__
        if name.endswith("_like") or name.startswith("new_"):  # only its layout matters
            model = arguments["self"]
            arguments["self"] = replace(model, buffer=replace(model.buffer, storage=None))
        reads = _buffers_in(list(arguments.values()))
        results = [
            self.view(leaf, is_new=True)
            if isinstance(leaf, Tensor)
            and StorageWeakRef(leaf.untyped_storage()) not in self._buffers
            else None
            for leaf in leaves(result)
        ]
        changed = [arguments.get(a.name) for a in schema if a.alias_info and a.alias_info.is_write]
        changed += [arguments.get(key) for key in _UNDECLARED_WRITES]
        call = Call(op, arguments, results, reads, _buffers_in([results, changed]))
        if is_literal or (reads <= self._constants and not call.is_random):
            self._constants |= call.writes
        elif _depends_on_data(op, args):
            raise RuntimeError(f"{op} depends on the data")
        else:
            self._constants -= call.writes
        if "empty" not in name.split("_") and torch.Tag.inplace_view not in op.tags:
            self.calls.append(call)
        return result


def _buffers_in(value: Any) -> set[Buffer]:
    return {leaf.buffer for leaf in leaves(value) if isinstance(leaf, View)}


def _depends_on_data(op: Any, args: Any) -> bool:
    """Whether Python could see a value, directly or as a shape."""
    if op is aten.index.Tensor:
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    return bool({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {*op.tags})
