"""A compiled function follows changes as the learner does."""

import shutil

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from tdrl.tracing import snapshot
from tdrl.tracing.function import CompiledFunction

pytestmark = pytest.mark.skipif(not shutil.which("g++"), reason="no C++ compiler")


@torch.no_grad()
def test_a_compiled_function_follows_weights_layers_and_hooks():
    net, x = nn.Sequential(nn.Linear(3, 4), nn.ReLU()), torch.randn(2, 3)
    function = CompiledFunction(lambda x: [net(x)], x)

    def reason():
        assert_close(function(x), [net(x)])
        return function.reason

    assert reason() is None
    net[0].weight.data = 2 * net[0].weight.data
    assert reason() is None
    net[1] = nn.Tanh()
    assert reason() is None
    with net.register_forward_hook(lambda _, x, y: -y):
        assert reason() == "net has a hook"
    assert reason() is None


@torch.no_grad()
def test_it_stays_float32_under_torchs_switch(monkeypatch):
    net, x = nn.Sequential(nn.Linear(3, 32), nn.Linear(32, 32)), torch.randn(32, 3)
    exact = net(x)
    monkeypatch.setattr("tdrl.tracing.precision.has_bfloat16", lambda: True)
    monkeypatch.setattr("tdrl.tracing.precision.torch_allows_bfloat16", lambda: True)
    assert_close(CompiledFunction(lambda x: [net(x)], x)(x), [exact])


def test_a_function_that_reads_too_many_values_is_called_as_it_is(monkeypatch):
    monkeypatch.setattr(snapshot, "MOST_VALUES", 100)
    table = list(range(200))
    function = CompiledFunction(lambda x: [x * table[3]], torch.ones(1))
    assert function(torch.ones(1)) == [3]
    assert "more than 100" in function.reason


def test_an_object_with_a_restless_counter_is_still_watched():
    class Gain:
        def __init__(self):
            self.factor, self.tally = 2.0, 0

    gain, other, x = Gain(), Gain(), torch.ones(1)
    function = CompiledFunction(lambda x: [x * gain.factor + other.factor], x)
    for gain.tally in range(3):
        assert function(x) == [4]
    gain.factor = 3.0
    assert function(x) == [5]
    gain.tally, other.factor = 9, 4.0
    assert function(x) == [7]
    assert function.reason is None


@pytest.mark.parametrize("size", [1, 15, 16, 37])
def test_noise_is_that_of_the_plain_call(size):
    def noisy(x):
        normal = x + torch.randn_like(x) * torch.randn(size).exp()
        whole = torch.randint(7, (size,)) + torch.randint(-9, 3, (size,))
        return [normal + whole, torch.rand(size) + torch.empty_like(x).exponential_(2)]

    x = torch.ones(size)
    function, results = CompiledFunction(noisy, x), []
    for each in function, noisy:
        torch.manual_seed(0)
        results.append([each(x), each(x), torch.rand(1)])
    assert_close(*results)
    assert function.reason is None
