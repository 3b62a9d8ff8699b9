"""torch still keeps a layer's hooks and parameters where `tdrl.internals.layers` looks."""

import pytest
from torch import nn

from tdrl.internals.layers import all_layers, is_plain_call, weight_and_bias


@pytest.mark.parametrize(
    "register",
    [
        nn.Module.register_forward_hook,
        nn.Module.register_forward_pre_hook,
        nn.Module.register_full_backward_hook,
        nn.Module.register_full_backward_pre_hook,
        lambda _, hook: nn.modules.module.register_module_forward_hook(hook),
        lambda _, hook: nn.modules.module.register_module_forward_pre_hook(hook),
    ],
)
def test_every_kind_of_hook_is_seen(register):
    layer = nn.Linear(1, 1)
    with register(layer, lambda *_: None):
        assert not is_plain_call(layer), "torch moved these hooks, so our MLPs would skip them"
    assert is_plain_call(layer)


def test_parameters_are_found():
    weight, bias = weight_and_bias(layer := nn.Linear(1, 1))
    assert weight is layer.weight and bias is layer.bias, "torch moved a module's parameters"


def test_inner_layers_are_found():
    network = nn.Sequential(nn.Sequential(nn.ReLU()), nn.Tanh())
    assert set(all_layers(network)) == set(network.modules()), "torch moved a module's children"
