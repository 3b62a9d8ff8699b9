"""The private names that the tracer and the learners rely on."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from tensordict import TensorDict, TensorDictParams
from torch import Tensor
from torch._decomp import get_decompositions as get_decompositions
from torch._prims_common import suggest_memory_format as suggest_memory_format
from torch.distributions import Distribution
from torch.nn.modules import module as modules
from torch.optim import lr_scheduler
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes
from torchrl.objectives.common import _updater_check_forward_prehook

KEYS_CLASS = "_AcceptedKeys"
"""The name of the dataclass in which a loss keeps the keys that `set_keys` changes."""
MODULE_CONTENTS = ("_modules", "_parameters", "_buffers")
"""The dicts in which a module keeps what `module.name` gives."""
MODULE_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
MODULE_BOOKKEEPING = {name for name in vars(torch.nn.Module()) if name.startswith("_")}
"""The attributes that every module has for torch's own use."""
TENSOR_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")
GLOBAL_MODULE_HOOKS = tuple(getattr(modules, f"_global{name}") for name in MODULE_HOOKS)
HARMLESS_HOOK = _updater_check_forward_prehook
"""Every `LossModule` has this hook, which only warns of a missing target updater."""
READS_A_NUMBER = torch.ops.aten._local_scalar_dense.default
"""The operation behind `item`, `bool`, `int` and `float` of a tensor."""
COPIES = torch.ops.aten.clone.default, torch.ops.aten._to_copy.default
"""The operations behind `clone`, `contiguous` and `to`."""
NORMALS_AT_A_TIME = 16
"""On a CPU, `randn` of multiples of this many floats gives the same whole as in parts."""

outside_the_recording = _disable_current_modes
copy_each = torch._foreach_copy_
fp32_precision = torch._C._get_fp32_precision_getter
"""Takes a backend and an operation, and is far quicker than the attributes of `torch.backends`."""


@cache
def schema(op: Any) -> list[Any]:
    """Return the declared arguments of an operation."""
    arguments: list[Any] = op._schema.arguments
    return arguments


def layout_guard(tensors: list[Tensor]) -> Callable[[], bool]:
    """Return a quick test that these keep their shapes, strides, types and `requires_grad`.

    It also fails in another mode of the thread, such as autocast.
    """
    guards: Any = torch._C._dynamo.guards
    guard = guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
    return partial(guard.check, *tensors)


def validates_distributions() -> bool:
    """Return whether distributions check their arguments by default."""
    return bool(Distribution._validate_args)


def entries_attribute(value: Any) -> str | None:
    """Return the attribute in which a tensordict holds its entries, or None for other values."""
    if isinstance(value, TensorDictParams):
        return "_param_td"
    return "_tensordict" if type(value) is TensorDict else None


def has_step_hooks(optimizer: Any) -> bool:
    """Return whether anything is hooked to `optimizer.step`."""
    own = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
    return bool(own or _global_optimizer_pre_hooks or _global_optimizer_post_hooks)


def is_schedulers_wrapper(step: Callable[..., Any], optimizer: Any) -> bool:
    """Return whether `step` is the optimiser's own, as a learning-rate scheduler wraps it."""
    wraps_own = getattr(step, "__wrapped__", None) is type(optimizer).step
    return wraps_own and getattr(step, "__globals__", None) is vars(lr_scheduler)


def mark_as_stepped(optimizer: Any) -> None:
    """Tell a learning-rate scheduler that the optimiser has stepped; it warns otherwise."""
    optimizer._opt_called = True


def updater_tensors(updater: Any) -> tuple[Any, Any]:
    """Return the tensordicts of a target updater's targets and of its sources."""
    return updater._targets, updater._sources


def target_pairs(updater: Any) -> list[tuple[Tensor, Tensor]]:
    """Return each tensor that a target updater moves, with the one that it follows."""
    targets, sources = updater_tensors(updater)
    leaves = sources.items(True, True)
    return [(targets[(f"target_{name}", *key)], source) for (name, *key), source in leaves]
