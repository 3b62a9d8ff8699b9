import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from tdrl import functional
from tdrl.modules.networks.normalizer import ObservationNormalizer

T = torch.tensor


@pytest.mark.parametrize("mean", [0.0, 5.0, -5.0, 20.0, -20.0])
def test_tanh_gaussian_is_exact_far_from_zero(mean):
    noise, std = 0.7, 0.1
    u = mean + std * noise
    # The density of tanh(u) is the Gaussian's times cosh(u)^2, whose log has slope 2 tanh(u).
    expected = -0.5 * noise**2 - math.log(std * math.sqrt(2 * math.pi)) + 2 * math.log(math.cosh(u))
    loc, log_std = T([mean], requires_grad=True), T([math.log(std)], requires_grad=True)
    action, log_prob = functional.tanh_gaussian_sample(loc, log_std, T([noise]))
    log_prob.backward()
    assert action.item() == pytest.approx(math.tanh(u), abs=1e-6)
    assert log_prob.item() == pytest.approx(expected, rel=1e-5)
    assert loc.grad.item() == pytest.approx(2 * math.tanh(u), abs=1e-5)
    assert log_std.grad.item() == pytest.approx(-1 + 2 * math.tanh(u) * std * noise, abs=1e-5)


def test_truncation_pools_the_critics_first():
    quantiles = T([[[1.0, 2, 3]], [[9.0, 0, 7]]])
    assert functional.truncate_quantiles(quantiles, 1).tolist() == [[0, 1, 2, 3]]
    assert functional.truncate_quantiles(quantiles, 0).tolist() == [[0, 1, 2, 3, 7, 9]]


def test_quantile_huber_loss_by_hand():
    quantiles = T([[[0.0, 1.0]]], requires_grad=True)  # at levels 1/4 and 3/4
    loss = functional.quantile_huber_loss(quantiles, T([[0.5, 3.0]]))
    # The errors are 0.5 and 3 for the first quantile, -0.5 and 2 for the second.
    assert loss.item() == pytest.approx((0.25 * 0.125 + 0.25 * 2.5 + 0.25 * 0.125 + 0.75 * 1.5) / 4)
    loss.backward()
    assert_close(quantiles.grad[0, 0], T([-0.25 * 0.5 - 0.25, 0.25 * 0.5 - 0.75]) / 4)


def test_categorical_projection_by_hand():
    projected = functional.categorical_projection(
        T([[0.1, 0.2, 0.3, 0.4]]), T([[-7.0, 0.5, 2.0, 9.0]]), support=T([-2.0, 0.0, 2.0, 4.0])
    )
    assert_close(projected, T([[0.1, 0.15, 0.05 + 0.3, 0.4]]))


@given(st.lists(st.tuples(st.floats(0.01, 1), st.floats(-5, 5)), min_size=1, max_size=9))
def test_projection_keeps_the_mass_and_the_clipped_mean(atoms):
    masses, positions = T(atoms, dtype=torch.float64).T
    masses = masses / masses.sum()
    support = torch.linspace(-3, 4, 11, dtype=torch.float64)
    projected = functional.categorical_projection(masses[None], positions[None], support)[0]
    assert projected.sum().item() == pytest.approx(1)
    assert_close(projected @ support, masses @ positions.clamp(-3, 4))


def test_gaussian_nll_is_the_normal_density():
    mean, log_variance, target = torch.randn(3, 5)
    log_density = torch.distributions.Normal(mean, (log_variance / 2).exp()).log_prob(target)
    expected = -2 * log_density - math.log(2 * math.pi)
    assert_close(functional.gaussian_nll(mean, log_variance, target), expected)


def test_log_variance_is_softly_bounded():
    bounded = functional.bound_log_variance(T([-100.0, -5.0, 100.0]), T(-10.0), T(0.5))
    assert_close(bounded, T([-10.0, -5.0, 0.5]), atol=0.01, rtol=0)


@given(st.lists(st.integers(1, 9), min_size=2, max_size=6), st.sampled_from([0.0, 1e3, 1e5]))
def test_normalizer_equals_the_statistics_of_all_batches(sizes, offset):
    batches = [torch.randn(size, 2) + offset for size in sizes]
    normalizer = ObservationNormalizer(2)
    for batch in batches:
        normalizer.update(batch)
    rows = torch.cat(batches).double().numpy()
    np.testing.assert_allclose(normalizer.mean, rows.mean(0), rtol=1e-6)
    np.testing.assert_allclose(normalizer.scale, (rows.var(0) + 1e-8) ** -0.5, rtol=1e-5)
