"""Recording the operations that a function performs, and the memory that each one touches."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.distributions import Distribution
from torch.multiprocessing.reductions import StorageWeakRef

from tdrl.global_state import shared_context
from tdrl.internals.compiler import (
    READS_A_NUMBER,
    TorchDispatchMode,
    schema,
    validates_distributions,
)
from tdrl.system import trim_heap

aten = torch.ops.aten
Step = Callable[[], Sequence[Tensor]]
Rewrites = Mapping[Any, Callable[..., Any]]
_UNDECLARED_WRITES = ("running_mean", "running_var")  # of batch norm
_TABLES = (aten.arange, aten.eye, aten.tril_indices, aten.triu_indices)
# The tape's small objects land between large tensors, and keep glibc from reusing their memory.
_LARGE = 4 << 20  # bytes


class UntraceableError(Exception):
    """A replay would not do what the function does. The message completes "..., because"."""


@dataclass(eq=False)
class Buffer:
    """A block of memory. It is lasting, and has a `storage`, if it was there before recording."""

    nbytes: int
    device: torch.device
    storage: UntypedStorage | None = None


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
    """An operation, with a `View` for each tensor. `results` has one for each new tensor.

    A product that is `rounded` takes its factors in bfloat16, once it is compiled.
    """

    op: Any
    arguments: dict[str, Any]
    results: list[View | None]
    reads: set[Buffer]
    writes: set[Buffer]
    rounded: bool = False

    @property
    def is_random(self) -> bool:
        """Whether it draws from torch's generator."""
        return torch.Tag.nondeterministic_seeded in self.op.tags


@dataclass
class Tape:
    """The operations of one run of a function.

    Attributes:
        outputs: Where the function's results are.
        failed: A flag that a replay sets if Python would have seen another value than it saw.
        seen: Where the values are that Python saw, by the number of calls that came before.
        verdicts: The results of `all` and `any`.
        values: The function's results in the run that was recorded.
        effects: What that run left in each lasting storage that it changed, if it was undone.
    """

    calls: list[Call]
    outputs: list[View]
    failed: Tensor
    seen: dict[int, list[View]] = field(default_factory=dict)
    verdicts: set[Buffer] = field(default_factory=set)
    values: list[Tensor] = field(default_factory=list)
    effects: dict[UntypedStorage, Tensor] = field(default_factory=dict)


@contextmanager
def undone(tensors: Sequence[Tensor]) -> Iterator[None]:
    """Afterwards, `tensors` and torch's generators on their devices are as they were before."""
    saved = [tensor.detach().clone() for tensor in tensors]
    devices = list({tensor.device for tensor in tensors if tensor.device.type != "cpu"})
    with torch.random.fork_rng(devices, device_type=devices[0].type if devices else "cuda"):
        try:
            yield
        finally:
            for tensor, value in zip(tensors, saved, strict=True):
                if not torch.equal(tensor, value):  # an expanded one cannot be written to
                    tensor.data.copy_(value)


def as_bytes(storage: UntypedStorage) -> Tensor:
    """Return a tensor that shares all the memory of `storage`."""
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def replacing(value: Any, kind: type, convert: Callable[[Any], Any]) -> Any:
    """Return an argument with each `kind` in it converted."""
    if isinstance(value, list | tuple):
        return [replacing(item, kind, convert) for item in value]
    return convert(value) if isinstance(value, kind) else value


def leaves(value: Any) -> list[Any]:
    """Return the items of nested lists and tuples."""
    if isinstance(value, list | tuple):
        return [leaf for item in value for leaf in leaves(item)]
    return [value]


@shared_context
def _without_validation() -> Iterator[None]:
    validating = validates_distributions()
    Distribution.set_default_validate_args(False)  # it would double the small operations
    try:
        yield
    finally:
        Distribution.set_default_validate_args(validating)


class Recorder(TorchDispatchMode):
    """Notes each operation of one run, and can undo what they did to lasting tensors.

    Attributes:
        busy: Whether the code that is running is the recorder's, rather than the function's.
    """

    def __init__(self, rewrites: Rewrites, device: torch.device) -> None:
        super().__init__()
        self.busy = False
        self._tape = Tape([], [], torch.zeros((), dtype=torch.bool, device=device))
        self._rewrites = rewrites
        self._constants: set[Buffer] = set()  # made from literals alone
        self._borrowed: set[Buffer] = set()  # copies of NumPy's memory
        self._originals: dict[UntypedStorage, UntypedStorage] = {}
        # Weak, so that values are freed as usual while their identities stay unique.
        self._buffers: dict[StorageWeakRef, Buffer] = {}

    def record(self, step: Step) -> Tape:
        """Run `step`, and return its operations."""
        tape = self._tape
        with _without_validation(), self:
            tape.values = [self._kept(output.detach()) for output in step()]
        tape.outputs = [self._view(output) for output in tape.values]
        return tape

    def undo(self) -> None:
        """Give each lasting storage its former content, and note the latest in the tape."""
        self._originals.pop(self._tape.failed.untyped_storage(), None)
        for storage, original in self._originals.items():
            self._tape.effects[storage] = as_bytes(storage).clone()
            storage.copy_(original)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_nested, self.busy, kwargs = self.busy, True, kwargs or {}
        try:
            result = NotImplemented
            if op in self._rewrites:
                with self:
                    result = self._rewrites[op](*args, **kwargs)
            if result is NotImplemented and (is_nested or op.is_view):
                with self:  # within a rewrite, composite operations arrive whole
                    result = op.decompose(*args, **kwargs)
            if result is NotImplemented:
                result = self._perform(op, args, kwargs)
            if op.overloadpacket in (aten.all, aten.any):
                self._tape.verdicts.add(self._view(result).buffer)
            return result
        finally:
            self.busy = is_nested

    def _perform(self, op: Any, args: Any, kwargs: Any) -> Any:
        if op is READS_A_NUMBER:
            return self._reveal(args[0])
        if is_literal := op is aten.lift_fresh.default:  # what follows may change it in place
            op = aten.clone.default
        elif op.overloadpacket in _TABLES and "out" not in kwargs:  # constants, worked out now
            return self._perform(aten.lift_fresh.default, [op(*args, **kwargs)], {})
        if op.is_view or op.overloadpacket.__name__ == "_unsafe_view":
            self._view(args[0])
            return op(*args, **kwargs)
        named = dict(zip((a.name for a in schema(op)), args, strict=False)) | kwargs
        arguments = {name: replacing(value, Tensor, self._view) for name, value in named.items()}
        name = op.overloadpacket.__name__
        if name.endswith("_like") or name.startswith("new_"):  # only its layout matters
            model = arguments["self"]
            arguments["self"] = replace(model, buffer=replace(model.buffer, storage=None))
            self._constants.add(arguments["self"].buffer)
        written = [a.name for a in schema(op) if a.alias_info and a.alias_info.is_write]
        writes = _buffers_in([arguments.get(key) for key in (*written, *_UNDECLARED_WRITES)])
        call = Call(op, arguments, [], _buffers_in(list(arguments.values())), writes)
        is_constant = is_literal or (call.reads <= self._constants and not call.is_random)
        self._prepare(call, is_constant)

        result = op(*args, **kwargs)
        call.results = [
            self._view(leaf, is_new=True)
            if isinstance(leaf, Tensor)
            and StorageWeakRef(leaf.untyped_storage()) not in self._buffers
            else None
            for leaf in leaves(result)
        ]
        call.writes |= _buffers_in(call.results)
        if any(buffer.nbytes > _LARGE for buffer in call.writes):
            trim_heap()
        if is_constant:
            self._constants |= call.writes
        else:
            self._constants -= call.writes
        if is_literal and not args[0].untyped_storage().resizable():
            self._borrowed |= call.writes
        if "empty" not in name.split("_") and torch.Tag.inplace_view not in op.tags:
            self._tape.calls.append(call)
        return result

    def _prepare(self, call: Call, is_constant: bool) -> None:
        """Refuse what a replay cannot repeat, and save what the call is about to overwrite."""
        if call.arguments.get("generator") is not None:
            raise UntraceableError("it draws from a torch.Generator of its own")
        if call.writes & self._borrowed:
            raise UntraceableError("it writes to the memory of a NumPy array")
        if not is_constant and _depends_on_data(call):
            raise UntraceableError(f"a shape or a branch depends on the data, in {call.op}")
        for storage in (buffer.storage for buffer in call.writes):
            if storage is not None and storage not in self._originals:
                self._originals[storage] = storage.clone()

    def _reveal(self, tensor: Tensor) -> Any:
        """Give Python a tensor's value, and have each replay check that it is the same."""
        value, view, tape = tensor.item(), self._view(tensor), self._tape
        if view.buffer not in self._constants:
            tape.seen.setdefault(len(tape.calls), []).append(view)
            with self:
                tape.failed.logical_or_((tensor != value).reshape(()).to(tape.failed.device))
        return value

    def _kept(self, output: Tensor) -> Tensor:
        if output.is_contiguous() and self._view(output).buffer.storage is None:
            return output
        return output.clone(memory_format=torch.contiguous_format)

    def _view(self, tensor: Tensor, is_new: bool = False) -> View:
        storage = tensor.untyped_storage()
        unknown = Buffer(0, tensor.device, None if is_new else storage)
        buffer = self._buffers.setdefault(StorageWeakRef(storage), unknown)
        buffer.nbytes = max(buffer.nbytes, storage.nbytes())
        offset = int(tensor.storage_offset())
        return View(buffer, tensor.dtype, offset, tuple(tensor.shape), tensor.stride())


def _buffers_in(value: Any) -> set[Buffer]:
    return {leaf.buffer for leaf in leaves(value) if isinstance(leaf, View)}


def _depends_on_data(call: Call) -> bool:
    """Whether Python could see a value, directly or as a shape."""
    if call.op is aten.index.Tensor:
        return any(index and index.dtype == torch.bool for index in call.arguments["indices"])
    return bool({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {*call.op.tags})
