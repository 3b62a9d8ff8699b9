"""The statistics of a report, against figures worked out by hand, by enumeration and by rliable."""

from itertools import product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from tdrl.results import interquartile_mean, performance_profile, probability_of_improvement
from tdrl.results.statistics import mean_curve

# The scores of two methods on four tasks. The figures below are rliable 1.2.0's for them.
OURS = [
    [0.62, 0.55, 0.71, 0.49, 0.66, 0.58],
    [0.15, 0.31, 0.08, 0.27, 0.22, 0.35],
    [0.91, 0.88, 1.02, 0.95, 0.79, 0.99],
    [0.40, 0.47, 0.12, 0.52, 0.44, 0.38],
]
THEIRS = [
    [0.51, 0.60, 0.42, 0.55, 0.38],
    [0.22, 0.05, 0.18, 0.29, 0.11],
    [0.85, 0.70, 0.95, 0.64, 0.81],
    [0.20, 0.41, 0.33, 0.09, 0.47],
]
TASK = st.lists(st.integers(-3, 3), min_size=1, max_size=9)


def test_the_interquartile_mean_is_rliables():
    value, *interval = interquartile_mean(OURS)
    assert value == pytest.approx(0.51416667)
    assert interval == pytest.approx([0.4683, 0.5508], abs=0.004)


def test_the_profile_is_rliables():
    found = performance_profile(OURS, [0, 0.25, 0.44, 0.6, 0.9, 1.1])
    in_24ths = [[24, 20, 14, 9, 4, 0], [24, 17, 12, 7, 2, 0], [24, 23, 16, 11, 6, 0]]
    np.testing.assert_allclose(found.values * 24, in_24ths[0])
    np.testing.assert_allclose(np.array(found) * 24, in_24ths, atol=1.01)  # one run


def test_the_probability_of_improvement_is_rliables():
    value, *interval = probability_of_improvement(OURS, THEIRS)
    assert value == pytest.approx(0.75)
    assert interval == pytest.approx([0.5999, 0.8833], abs=0.015)


def test_each_task_weighs_the_same_however_many_runs_it_has():
    assert performance_profile([[1], [0, 0, 2, 2]], [0, 1]).values.tolist() == [0.75, 0.25]
    # On the first task, 3 wins and a tie of 4 pairs. On the second, a loss.
    assert probability_of_improvement([[2, 3], [0]], [[1, 2], [5]]) == (0.4375, None, None)


def test_intervals_are_those_of_all_possible_resamples():
    ours, theirs = np.array([1.0, 4, 6, 9]), np.array([2.0, 5, 7])
    each = [np.array(list(product(runs, repeat=len(runs)))) for runs in (ours, theirs)]
    chances = (each[0][:, None, :, None] > each[1][None, :, None, :]).mean((2, 3))
    assert probability_of_improvement([ours], [theirs])[1:] == pytest.approx(
        np.percentile(chances, [2.5, 97.5]), abs=1 / 12
    )
    means = np.percentile(each[0].mean(1), [2.5, 97.5])
    np.testing.assert_allclose(np.ravel(mean_curve(ours[:, None])), [5, *means], atol=0.5)


@given(st.lists(st.tuples(TASK, TASK), min_size=1, max_size=3))
def test_estimates_agree_with_scipy_whatever_the_order(pairs):
    ours, theirs = zip(*pairs, strict=True)
    shares = [stats.mannwhitneyu(x, y, method="asymptotic")[0] / len(x) / len(y) for x, y in pairs]
    found = probability_of_improvement(ours, theirs)
    assert found.value == pytest.approx(np.mean(shares))
    assert found == probability_of_improvement([x[::-1] for x in ours[::-1]], theirs[::-1])
    middle = stats.trim_mean(np.concatenate(ours), 0.25)
    assert interquartile_mean(ours).value == pytest.approx(middle)
