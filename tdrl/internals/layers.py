"""Looking inside a layer more quickly than `nn.Module` lets one."""

from collections.abc import Iterable
from typing import Any

from torch import nn
from torch.nn.modules import module as registry


def is_plain_call(layer: nn.Module) -> bool:
    """Tell whether calling `layer` would run its class's `forward` and nothing else."""
    return not (
        layer._forward_hooks
        or layer._forward_pre_hooks
        or layer._backward_hooks
        or layer._backward_pre_hooks
        or registry._global_forward_hooks
        or registry._global_forward_pre_hooks
        or "forward" in layer.__dict__
    )


def weight_and_bias(layer: nn.Module) -> tuple[Any, Any]:
    """Return `layer.weight` and `layer.bias`, without the failed look-up that each would cost."""
    own = layer._parameters
    if "weight" in own and "bias" in own and "weight" not in layer.__dict__:
        return own["weight"], own["bias"]
    return layer.weight, layer.bias


def buffer_versions(layer: nn.Module, names: Iterable[str]) -> list[int]:
    """Return how often each of these buffers has been changed in place."""
    buffers: Any = layer._buffers
    return [buffers[name]._version for name in names]


def all_layers(network: nn.Module) -> list[Any]:
    """Return `network.modules()` as a list, in another order, in which a shared layer may recur."""
    layers: list[Any] = [network]
    for layer in layers:
        layers += layer._modules.values() if layer is not None else ()
    return layers


def layer_versions(state: Any) -> Any:
    """Return the versions of its layers that a module's `state_dict` carries, or None."""
    return getattr(state, "_metadata", None)


def set_layer_versions(state: Any, versions: Any) -> None:
    """Give a module's `state_dict` what `layer_versions` returned."""
    state._metadata = versions
