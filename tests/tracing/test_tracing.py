"""Recorded and compiled functions against torch itself."""

import math
import shutil

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close

from tdrl.tracing import formulas, toolchain
from tdrl.tracing.series import Series
from tdrl.tracing.tape import undone
from tests.tracing.programs import program_of

pytestmark = pytest.mark.skipif(not shutil.which("g++"), reason="no C++ compiler")
aten = torch.ops.aten


class PreciseErf(TorchFunctionMode):
    """On ARM, torch's own erf of float32 is off by 2e-7, which is all of a small result."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.erf or function is aten.erf:
            return args[0].double().erf().float()
        return function(*args, **kwargs or {})


def assert_like_torch(step, tensors, compiled=True, **tolerance):
    """On other data than it was recorded with, and twice, since memory is reused."""
    with undone(tensors):
        program = program_of(step, compiled)
    for _ in range(2):
        for tensor in tensors:
            tensor.copy_(tensor.flatten().roll(1).view_as(tensor))
        with undone(tensors), PreciseErf():
            expected = [t.detach().clone() for t in (*step(), *tensors)]
        actual = [*program.run(), *tensors]
        assert_close(actual, expected, equal_nan=True, **{"rtol": 1e-4, "atol": 1e-4} | tolerance)
    return program


def test_every_formula_agrees_with_torch_on_awkward_numbers():
    awkward = [0, 1, -1, 0.5, 1e-20, -1e-9, 0.29, -0.31, 25, -30, 80, 200, -200, 1e30]
    awkward += [-0.0, 1e-40, 88.6, -95]
    x = torch.tensor([*awkward, math.inf, -math.inf, math.nan, *torch.randn(43)])
    y, count = torch.linspace(-3, 3, 64), torch.arange(64) % 5 - 2
    unary = "neg abs relu floor ceil sqrt rsqrt reciprocal exp log log1p tanh sigmoid silu isnan"
    unary += " softplus logical_not zeros_like ones_like clone isinf round expm1 erf atanh"
    unary += " leaky_relu elu hardtanh"
    binary = "add sub rsub mul div minimum maximum clamp_min clamp_max eq ne lt le gt ge"
    binary += " logical_and logical_or logical_xor tanh_backward sigmoid_backward"
    calls = {name: lambda f: [f(x)] for name in unary.split()}
    calls |= {name: lambda f: [f(x, y), f(count, y)] for name in binary.split()[:-2]}
    calls |= {name: lambda f: [f(x, y)] for name in binary.split()[-2:]}
    calls |= {name: lambda f: [f(count > 0, y > 0)] for name in ("bitwise_and", "bitwise_or")}
    angles = x.where(x != 1e30, 1e6)  # beyond 1e8, neighbouring floats are whole turns apart
    calls |= {name: lambda f: [f(angles), f(5 * y)] for name in ("sin", "cos")}
    calls |= {name: lambda f: [f(x), f(count)] for name in ("sign", "sgn")}
    calls |= {name: lambda f: [f([3])] for name in ("zeros", "ones")}
    calls |= {name: lambda f: [f(x, [3])] for name in ("new_zeros", "new_ones")}
    calls |= {
        "bitwise_not": lambda f: [f(y > 0)],
        "pow": lambda f: [f(x, p) for p in (1, 2, 3, -1, -2, 0.5, -0.5)] + [f(y.abs(), count)],
        "clamp": lambda f: [f(x, -1, 2), f(x, None, 2), f(x, y)],
        "lerp": lambda f: [f(y, 2 * y, weight) for weight in (0.0, 0.3, 1.0)],
        "addcmul": lambda f: [f(y, x, y, value=0.5)],
        "addcdiv": lambda f: [f(y, x, y, value=0.5)],
        "mish": lambda f: [f(x.clamp(min=-80))],
        "mish_backward": lambda f: [f(y, 3 * y.abs())],
        "elu_backward": lambda f: [f(y, 2, 3, 0.5, is_result, -y) for is_result in (False, True)],
        "leaky_relu_backward": lambda f: [f(y, x, 0.1, False)],
        "hardtanh_backward": lambda f: [f(y, x, -1, 1)],
        "floor_divide": lambda f: [f(3 * count, 2)],
        "remainder": lambda f: [f(3 * count, 4)],
        "where": lambda f: [f(y > 0, x, count)],
        "masked_fill": lambda f: [f(x, y > 0, -math.inf)],
        "softplus_backward": lambda f: [f(y, x, 2, 20)],
        "threshold_backward": lambda f: [f(y, x, 0)],
        "_to_copy": lambda f: [f(y, dtype=kind) for kind in (torch.int64, torch.bool)],
        "scalar_tensor": lambda f: [f(2.5)],
        "full": lambda f: [f([3], 7)],
        "full_like": lambda f: [f(x, 0.1)],
        "new_full": lambda f: [f(count, [3], 2)],
        "zero_": lambda f: [f(x.clone())],
        "fill_": lambda f: [f(x.clone(), 3)],
        "copy_": lambda f: [f(x.clone(), count)],
    }
    known = formulas.TESTS | formulas.ANY_TYPE | formulas.BOOL | formulas.FLOAT | formulas.INTEGER
    assert {name.removesuffix("_") for name in calls} == set(known)

    def step():
        return [result for name, call in calls.items() for result in call(getattr(aten, name))]

    program = assert_like_torch(step, [x, y, count], rtol=3e-6, atol=1e-44)
    assert program.through_torch == []


def test_functions_are_accurate_over_their_ranges():
    x = torch.cat([torch.linspace(-110, 90, 20_001), torch.logspace(-44, 0, 5_000)])
    functions = torch.exp, torch.tanh, lambda x: x.abs().log(), lambda x: x.abs().log1p()
    functions += torch.erf, torch.expm1
    program = program_of(lambda: [f(x) for f in functions])
    expected = [f(x.double()).float() for f in functions]
    assert_close(program.run(), expected, rtol=1e-6, atol=1e-44)


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("density", [0.1, 0.45, 1])
def test_products_of_any_shape_layout_and_density(threads, density):
    sizes = [(1, 1, 1), (5, 3, 7), (64, 64, 64), (300, 130, 70), (17, 65, 129), (2, 200, 128)]
    sizes += [(9, 5, 96), (131, 34, 290), (40, 33, 3)]
    pairs = [
        (torch.randn(2, m, k) * (torch.rand(2, m, k) < density), torch.randn(2, k, n))
        for m, k, n in sizes
    ]

    def step():
        products = []
        for a, b in pairs:
            a_by_column, b_by_column = a.mT.contiguous().mT, b.mT.contiguous().mT
            products += [a @ b, a_by_column @ b, a @ b_by_column, a[0] @ b[1, :, ::2]]
            products += [torch.bmm(a[:1].expand_as(a), b), a[0, :, ::2] @ b[0, ::2], b.mT @ a.mT]
        return products

    alone = program_of(step)
    torch.set_num_threads(threads)
    try:
        shared = assert_like_torch(step, [tensor for pair in pairs for tensor in pair])
    finally:
        torch.set_num_threads(1)
    assert shared.address
    assert_close(shared.outputs, alone.run(), rtol=0, atol=0)


def overwrite_part(a, b):
    a = a.clone()
    a[1:, ..., ::2] = b[:-1, ..., ::2] * 2
    return a


MOVES = [
    lambda a, b: a * b + 1,
    lambda a, b: (a - b).tanh(),
    lambda a, b: torch.where(a > b, a, b.relu()),
    lambda a, b: a.mT + b,
    lambda a, b: a.mT.reshape(-1).view(a.shape) - b,
    lambda a, b: a - b.mean(-1, keepdim=True),
    lambda a, b: a * b.mean(1)[:, None],
    lambda a, b: a + b.mean(1)[..., None] - b.mean(),
    lambda a, b: a - b.amax(0) + b.amin((0, 2))[:, None],
    lambda a, b: a[:1].expand_as(b) * b[:, 2:3],
    lambda a, b: torch.cat([a[..., 3:], b[..., :3]], -1),
    lambda a, b: torch.stack([a[1], b[0]]),
    lambda a, b: (a @ b.mT).tanh(),
    lambda a, b: a.softmax(-1) + b.log_softmax(1),
    lambda a, b: a.cumsum(1) / 9 + b.flip(0),  # flip stays with torch
    lambda a, b: a.sort(1).values + b.max(-1, keepdim=True).values,
    lambda a, b: a * torch.rand_like(b),
    lambda a, b: a.where((b > 1).any(1, keepdim=True), b),
    overwrite_part,
]
IN_PLACE = [
    lambda a, b: a.copy_(b.mT * 0.5),
    lambda a, b: a.add_(b.mean(1, keepdim=True)),
    lambda a, b: (a[0].sub_(b[1] * 1), a)[1],
    lambda a, b: a.lerp_(b * 1, 0.25),
]


def scripts(moves):
    step = st.tuples(st.integers(0, len(moves) - 1), st.integers(1, 3), st.integers(1, 4))
    return st.lists(step, min_size=8, max_size=16)


def perform(moves, script, values):
    for move, first, second in script:
        values = [*values, moves[move](values[-first], values[-second])]
    return values


@settings(max_examples=25)
@given(scripts(MOVES + IN_PLACE), st.sampled_from([4, 18]), st.booleans())
def test_random_functions_with_views_and_in_place_changes(script, side, compiled):
    torch.manual_seed(0)
    tensors = [torch.randn(2, side, side) / 2 for _ in range(4)]
    assert_like_torch(lambda: perform(MOVES + IN_PLACE, script, tensors)[-2:], tensors, compiled)


@settings(max_examples=12)
@given(scripts(MOVES), st.sampled_from([4, 18]))
def test_gradients_of_random_functions(script, side):
    torch.manual_seed(0)
    tensors = [torch.randn(2, side, side) / 2 for _ in range(4)]

    def step():
        leaves = [tensor.detach().requires_grad_() for tensor in tensors]
        last = perform(MOVES, script, leaves)[-2:]
        total = F.smooth_l1_loss(*last, reduction="sum") + F.mse_loss(last[1], leaves[0])
        return [total, *torch.autograd.grad(total, leaves, materialize_grads=True)]

    assert_like_torch(step, tensors, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_literal_starts_afresh_and_draws_follow_torchs_stream(compiled):
    x = torch.arange(4.0)

    def step():
        total = torch.tensor(1.0)
        torch.rand(3)  # unused, but it moves the generator
        total += torch.normal(x, 1.0).sum() + F.dropout(x, 0.5).sum()
        return [total]

    assert_like_torch(step, [x], compiled)


def test_copies_within_rewrites_and_batch_statistics_follow_the_data():
    x, norm = torch.randn(5, 6), torch.nn.BatchNorm1d(6).requires_grad_(False)

    def step():
        norm(x)  # only its statistics are of use
        return [(x > 1).any(0), x.T.softmax(-1), x[:, :3].log_softmax(-1)]

    assert_like_torch(step, [x, norm.running_mean, norm.running_var])


def test_the_steps_of_a_sequence_share_their_code(monkeypatch):
    x, sources = torch.randn(9, 3, 5), []
    monkeypatch.setattr(
        "tdrl.tracing.program.build", lambda code: sources.append(code) or toolchain.build(code)
    )

    def unrolled(steps):
        state, weight = x[0], x[:2].flatten(0, 1)[:5]
        for inputs in x[1:steps]:
            state = (state @ weight + inputs).tanh()
        return [state]

    for steps in (4, 9):
        assert_like_torch(lambda steps=steps: unrolled(steps), [x])
    assert sources[0].count("KERNEL") == sources[1].count("KERNEL")


def test_a_series_cannot_start_before_the_last_is_completed():
    total, row = torch.zeros(()), torch.zeros(())
    add = program_of(lambda: [total.add_(row)])
    series = Series([add], [row])
    finish = series.start([add], [torch.ones(1)], background=True)
    with pytest.raises(RuntimeError, match="not been completed"):
        series.start([add], [torch.ones(1)])
    assert finish() == [1]


@pytest.mark.parametrize("background", [False, True])
def test_a_series_takes_effect_only_when_it_is_completed(background):
    total, factor, row = torch.zeros(3), torch.ones(()), torch.zeros(3)
    add = program_of(lambda: [total.add_(factor * row).sum()])
    double = program_of(lambda: [total.mul_(2).sum()])
    rows = torch.arange(9.0).view(3, 3)
    finish = Series([add, double], [row]).start([add, double, add], [rows], background)
    assert not total.any()
    assert finish()[0].tolist() == [3, 6, 27]
    assert total.tolist() == [6, 9, 12]


@pytest.mark.parametrize("changes", [False, True])
@pytest.mark.parametrize("cores", [1, 2])
def test_a_series_draws_at_its_start_on_any_number_of_cores(cores, changes, monkeypatch):
    monkeypatch.setattr("tdrl.tracing.series.cores", lambda: cores)
    total, row = torch.zeros(16), torch.zeros(())
    add = program_of(lambda: [total.add_(row * torch.randn(16)).sum()])
    total.zero_()
    torch.manual_seed(0)
    finish = Series([add], [row]).start([add] * 6, [torch.arange(6.0)], background=True)
    meanwhile = torch.rand(1)
    total.add_(changes)
    (sums,) = finish()
    torch.manual_seed(0)
    expected = (torch.arange(6.0)[:, None] * torch.randn(6, 16)).cumsum(0) + changes
    assert_close((total, sums, meanwhile), (expected[-1], expected.sum(1), torch.rand(1)))


def test_a_damaged_library_is_built_again(tmp_path, monkeypatch):
    code = 'extern "C" int answer() { return 42; }'
    monkeypatch.setenv("TDRL_CACHE", str(tmp_path / "first"))
    toolchain.build(code)
    shutil.copytree(tmp_path / "first", tmp_path / "second")
    for path in (tmp_path / "second").glob("*.so"):
        path.write_bytes(path.read_bytes()[:5000])
    monkeypatch.setenv("TDRL_CACHE", str(tmp_path / "second"))
    assert toolchain.build(code)[0].answer() == 42
    with pytest.raises(toolchain.CompileError, match=r"compiler failed .*nonsense"):
        toolchain.build("nonsense")
