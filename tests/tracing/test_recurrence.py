"""The work that products with one weight share."""

import pytest
import torch

from tdrl.tracing.recurrence import share_products
from tdrl.tracing.rewrites import REWRITES
from tdrl.tracing.tape import Recorder, aten, undone
from tests.tracing.programs import CPU
from tests.tracing.test_tracing import assert_like_torch


def products_in(step, tensors, op=aten.mm.default):
    with undone(tensors):
        tape = Recorder(REWRITES, CPU).record(step)
    calls = share_products(tape.calls, {view.buffer for view in tape.outputs})
    return sum(call.op is op for call in calls)


def test_products_are_joined_unless_a_term_is_needed_or_scaled():
    a, b = torch.randn(3, 9, 2), torch.randn(3, 2, 20)

    def step():
        plain = a[0] @ b[0] + (a[1] @ b[1] + a[:2, :, 0].T @ b[2])
        needed, twice, changed = a[0] @ b[1], a[1] @ b[0], a[2] @ b[2]
        scaled = torch.add(a[0] @ b[2], a[2] @ b[0], alpha=2)
        transposed = (b[0].T @ a[0].T).T + a[1] @ b[2]
        others = needed + a[2] @ b[1], twice + twice, changed.relu_() + a[0] @ b[0]
        return [plain, needed, scaled, transposed, *others]

    assert products_in(step, [a, b]) == 1 + 9
    assert_like_torch(step, [a, b])


def test_a_factor_may_change_between_the_terms():
    a, b = torch.randn(9, 2), torch.randn(2, 20)

    def step():
        first = a @ b
        return [a.mul_(2) @ b + first]

    assert products_in(step, [a, b]) == 1
    assert_like_torch(step, [a, b])


def test_a_weight_is_transposed_once_for_as_long_as_it_stays():
    x, weight = torch.randn(2, 16), torch.randn(16, 16) / 4

    def step():
        before = x @ weight.T @ weight.T @ weight.T
        weight.neg_()
        return [before @ weight.T @ weight.T @ weight.T @ weight]

    assert products_in(step, [x, weight], aten.clone.default) == 2
    assert_like_torch(step, [x, weight])


@pytest.mark.parametrize("kind", [torch.nn.GRUCell, torch.nn.LSTMCell])
def test_each_weight_of_torchs_cells_gets_its_gradient_from_one_product(kind):
    cell, x = kind(6, 8), torch.randn(3, 2, 6)

    def step():
        state = None
        for inputs in x:
            state = cell(inputs, state)
        return torch.autograd.grad(state[0].sum(), list(cell.parameters()))

    assert products_in(step, [x]) == 2 * 3 + 2 + 2  # forwards, to the states, to the weights
    assert not assert_like_torch(step, [x]).through_torch
