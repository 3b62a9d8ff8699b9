"""A device that computes on the CPU, and follows CUDA's rules. Importing this adds it for good.

An operation refuses tensors from both sides, and `waits` counts what would make Python wait for a
real GPU. It has no streams and no graphs, and says nothing of speed.
"""

import sys
from collections import Counter
from contextlib import contextmanager, nullcontext
from functools import partial

import torch
from torch import Tensor, UntypedStorage
from torch.utils import backend_registration
from torch.utils._pytree import tree_leaves, tree_map_only

NAME = "cudasim"
aten = torch.ops.aten
waits = Counter()
"""By kind, which is "read" or "send", and by the package's innermost function."""
sizes_read = []
"""The number of elements of each tensor that was copied to the host."""

_CPU_KERNEL = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_SHOWS_DATA = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_generator = torch.Generator()


class _Module(backend_registration._DummyBackendModule):
    def manual_seed_all(self, seed):
        _generator.manual_seed(seed + 1)

    def get_rng_state(self, device=None):
        return _generator.get_state()

    def set_rng_state(self, state, device=None):
        _generator.set_state(state)

    def synchronize(self, device=None):
        _wait("read")

    def device(self, device):
        return nullcontext()


def _wait(kind):
    frame = sys._getframe()
    while frame and not frame.f_globals.get("__name__", "").startswith("tdrl."):
        frame = frame.f_back
    waits[kind, frame.f_code.co_qualname if frame else ""] += 1


def _storage(host):
    storage = torch._C._construct_storage_from_data_pointer(host.data_ptr(), DEVICE, host.nbytes())
    storage.host = host
    return storage


def _point(tensor, storage, like):
    place = like.storage_offset(), like.shape, like.stride()
    return aten.set_.source_Storage_storage_offset.redispatch(_CPU_KERNEL, tensor, storage, *place)


def _on_device(x):
    empty = torch._C._acc.create_empty_tensor((0,), x.dtype)
    return _point(empty, _storage(x.untyped_storage()), x)


def _on_host(x):
    if x.is_cpu:
        return x
    if not x.numel():
        return torch.empty(x.shape, dtype=x.dtype)
    return _point(torch.empty(0, dtype=x.dtype), x.untyped_storage().host, x)


@contextmanager
def _own_generator():
    hosts = torch.get_rng_state()
    torch.set_rng_state(_generator.get_state())
    yield
    _generator.set_state(torch.get_rng_state())
    torch.set_rng_state(hosts)


def _compute(op, *args, **kwargs):
    if op.is_view or op.overloadpacket is aten.set_:
        return op.redispatch(_CPU_KERNEL, *args, **kwargs)
    tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
    shows_data = _SHOWS_DATA & set(op.tags)
    indices = []
    if op.overloadpacket in (aten.index, aten._index_put_impl_):
        indices = [index for index in args[1] if index is not None]
        shows_data = any(index.dtype == torch.bool and not index.is_cpu for index in indices)
    if op is aten._copy_from.default:
        source, target, non_blocking = (*args, False)[:3]
        if target.is_cpu or (source.is_cpu and not non_blocking):
            _wait("read" if target.is_cpu else "send")
        if target.is_cpu:
            sizes_read.append(source.numel())
        _on_host(target).copy_(_on_host(source))
        return target
    for x in tensors:
        if x.is_cpu and any(x is index for index in indices):
            _wait("send")
        elif x.is_cpu and x.ndim:
            raise RuntimeError(f"Expected all tensors to be on the same device, in {op}")
    if indices and args[0].is_cpu:
        raise RuntimeError("indices should be either on cpu or on the device of the tensor")
    if shows_data:
        _wait("read")

    hosts = {id(x): _on_host(x) for x in tensors}
    args, kwargs = tree_map_only(Tensor, lambda x: hosts[id(x)], (args, kwargs))
    if "out" in kwargs:  # Python is given numbers in the place of tensors, and cannot pass them on
        pairs = zip(op._schema.arguments, args, strict=False)
        args = [torch.as_tensor(x) if str(named.type) == "Tensor" else x for named, x in pairs]
    if "device" in kwargs:
        kwargs["device"] = "cpu"
    with _own_generator() if torch.Tag.nondeterministic_seeded in op.tags else nullcontext():
        result = op(*args, **kwargs)
    given = {id(hosts[id(x)]): x for x in tensors}

    def returned(host):
        if (x := given.get(id(host))) is None:
            return _on_device(host)
        return x if x.shape == host.shape else _point(x, _storage(host.untyped_storage()), host)

    return tree_map_only(Tensor, returned, result)


def _copy(x, *, device=None, non_blocking=False, pin_memory=None, **options):
    """torch's own would want pinned memory, which only a backend in C++ can have."""
    copy = aten._to_copy(_on_host(x), **options)
    to_host = device is not None and device.type == "cpu"
    if to_host or (x.is_cpu and not non_blocking):
        _wait("read" if to_host else "send")
    if to_host:
        sizes_read.append(x.numel())
    return copy if to_host else _on_device(copy)


def _unwatched(kernel):
    """The tracer follows Python's calls, and would take a kernel for part of a loss."""

    def call(*args, **kwargs):
        watcher = sys.getprofile()
        sys.setprofile(None)
        try:
            return kernel(*args, **kwargs)
        finally:
            sys.setprofile(watcher)

    return call


def _new_storage(kind, *args, device=None, **kwargs):
    made = partial(torch._C.StorageBase.__new__, kind, *args, **kwargs)
    if device is not None and torch.device(device).type == NAME:
        return _storage(made())
    return made() if device is None else made(device=device)


backend_registration._setup_privateuseone_for_python_backend(NAME, _Module())
DEVICE = torch.device(NAME, 0)
UntypedStorage.__new__ = _new_storage
torch.autograd.set_multithreading_enabled(False)
_libraries = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
_libraries[0].fallback(_compute, "PrivateUse1")
_libraries[1].impl("_to_copy", _unwatched(_copy), "PrivateUse1")
for _op in aten.convolution, aten.convolution_backward, aten.native_layer_norm:
    _libraries[1].impl(_op.default, partial(_compute, _op.default), "PrivateUse1")
for _key in "PrivateUse1", "AutogradPrivateUse1":  # so that `to` moves parameters in place
    _libraries[1].impl("_has_compatible_shallow_copy_type", lambda *_: True, _key)
