"""What of a policy travels to those who act with a copy of it: workers, or a plant's thread."""

import copy
from collections.abc import Mapping
from typing import Any, TypeAlias

from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn

from tdrl.errors import BrokerError
from tdrl.modules import Explorer

Weights: TypeAlias = TensorDictBase | nn.Module | Mapping[str, Any]
"""A module, its `TensorDict.from_module`, or its `state_dict`."""


def shared_weights(policy: nn.Module) -> TensorDictBase:
    """Return the tensors that workers take over, by their dotted names, sharing their memory.

    These are the parameters and buffers. The buffers of an `Explorer`'s strategy, such as its
    noise, stay each worker's own.
    """
    return TensorDict(_tensors(policy))


def snapshot(policy: nn.Module, given: Weights | None = None) -> TensorDictBase:
    """Copy the `shared_weights` to the host, with any `given` ones in place of the policy's own.

    Args:
        given: Weights for all of `policy`; or, in an `Explorer`, for its `Policy` or its actor.

    Raises:
        BrokerError: If `given` lacks a parameter, or has other names or shapes.
    """
    tensors = _tensors(policy)
    if given is not None:
        new = _match(policy, _by_name(given))
        tensors = {
            name: new.get(own.data_ptr(), own).to(own.dtype) for name, own in tensors.items()
        }
    return TensorDict({name: own.detach().to("cpu", copy=True) for name, own in tensors.items()})


def strategy_settings(policy: nn.Module) -> dict[str, float]:
    """Return the plain numbers of an `Explorer`'s strategy, such as the scale of its noise."""
    attributes = vars(policy.strategy) if isinstance(policy, Explorer) else {}
    return {
        name: value
        for name, value in attributes.items()
        if isinstance(value, int | float) and name != "training" and not name.startswith("_")
    }


def on_host(policy: nn.Module) -> nn.Module:
    """Return the policy if it is on the CPU, and otherwise a copy of it there."""
    is_there = all(tensor.is_cpu for tensor in (*policy.parameters(), *policy.buffers()))
    return policy if is_there else copy.deepcopy(policy).cpu()


def _tensors(policy: nn.Module) -> dict[str, Tensor]:
    if not isinstance(policy, Explorer):
        return _by_name(policy)
    learned = policy.strategy.named_parameters(prefix="strategy")
    return _by_name(policy.policy) | {name: weight.detach() for name, weight in learned}


def _by_name(weights: Weights, prefix: str = "") -> dict[str, Tensor]:
    entries = weights.state_dict() if isinstance(weights, nn.Module) else weights
    found = {}
    for name, value in entries.items():
        if isinstance(value, Tensor):
            found[f"{prefix}{name}"] = value
        elif isinstance(value, Mapping | TensorDictBase):
            found |= _by_name(value, f"{prefix}{name}.")
    return found


def _match(policy: nn.Module, given: dict[str, Tensor]) -> dict[int, Tensor]:
    """Find the part of the policy that `given` is for, and key its tensors by their addresses."""
    parts = [policy]
    if isinstance(policy, Explorer):
        parts += [policy.policy, policy.policy.module.actor]
    faults = []
    for part in parts:
        own = _by_name(part) | dict(part.named_buffers(remove_duplicate=False))
        unfit = [k for k, value in given.items() if k not in own or own[k].shape != value.shape]
        missing = [name for name, _ in part.named_parameters() if name not in given]
        if given and not unfit and not missing:
            return {own[name].data_ptr(): value for name, value in given.items() if value.numel()}
        faults.append((unfit, missing))
    unfit, missing = min(faults, key=lambda fault: len(fault[0]) + len(fault[1]))
    raise BrokerError(
        f"These weights do not fit the collector's policy. Unknown or of another shape: "
        f"{unfit[:3]}. Missing: {missing[:3]}. Give the policy, its state_dict(), or "
        "TensorDict.from_module(policy)."
    )
