import numpy as np
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tdrl.functional.returns import discounted_sums


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.integers(1, 70), st.integers(0, 1000), st.sampled_from([np.array, torch.tensor]))
def test_sums_are_those_of_a_loop(steps, seed, kind):
    generator = np.random.default_rng(seed)
    terms, decays = generator.normal(size=(steps, 2)), 0.9 * (generator.random((steps, 2)) < 0.9)
    expected = np.zeros((steps + 1, 2))
    for t in reversed(range(steps)):
        expected[t] = terms[t] + decays[t] * expected[t + 1]
    found = discounted_sums(kind(terms), kind(decays))
    np.testing.assert_allclose(found.tolist(), expected[:-1], atol=1e-12)
