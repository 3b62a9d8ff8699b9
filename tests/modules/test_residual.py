"""Residual ensembles against NumPy."""

import numpy as np
import pytest
import torch

from tdrl import make_env
from tdrl.modules import Critic, residual_mlp


def test_each_member_is_its_own_residual_network():
    network, x = residual_mlp(3, 4, (4, 4, 6, 6), 2), torch.randn(5, 4)
    for parameter in network.parameters():
        parameter.data.normal_()
    for member, found in enumerate(network(x)):
        weights = (parameter[member].detach().numpy() for parameter in network.parameters())
        h = x.double().numpy()
        for adds in (False, True, False, True):  # never to the input, nor across a change of width
            z = h @ next(weights) + next(weights)
            z = (z - z.mean(1, keepdims=True)) / np.sqrt(z.var(1, keepdims=True) + 1e-5)
            z = np.maximum(z * next(weights) + next(weights), 0)
            h = h + z if adds else z
        expected = h @ next(weights) + next(weights)
        assert found.detach().numpy() == pytest.approx(expected, abs=1e-3)


def test_a_critic_differs_from_a_plain_one_only_by_its_skips():
    specs, outputs = make_env("tests.toys:Reach").spaces.specs(), {}
    for hidden in ((8, 6), (8, 8)):
        for residual in (False, True):
            torch.manual_seed(0)
            critic = Critic(*specs, hidden, layer_norm=True, residual=residual)
            outputs[hidden, residual] = critic(torch.ones(3, 1), torch.ones(3, 2))
    assert torch.equal(outputs[(8, 6), False], outputs[(8, 6), True])
    assert not torch.allclose(outputs[(8, 8), False], outputs[(8, 8), True])
