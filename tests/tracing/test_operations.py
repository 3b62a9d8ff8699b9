"""Rewritten operations and routines against torch, and what formulas mean at the extremes."""

import math
import random
import shutil

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

from tdrl.tracing.series import FailedCheckError, Series
from tests.tracing.programs import program_of
from tests.tracing.test_tracing import assert_like_torch

pytestmark = pytest.mark.skipif(not shutil.which("g++"), reason="no C++ compiler")
INF, NAN = math.inf, math.nan


def assert_compiled_with_gradients(functions, x, *more):
    weights = torch.randn(4096)

    def step():
        leaf = x.detach().requires_grad_()
        results = [function(leaf) for function in functions]
        sums = [(y.flatten() * weights[: y.numel()]).sum() for y in results]
        return [*results, *(torch.autograd.grad(total, leaf)[0] for total in sums)]

    assert assert_like_torch(step, [x, *more]).through_torch == []


def test_activations_and_reductions_compile_with_their_gradients():
    layers = [nn.GELU(), nn.GELU("tanh"), nn.ELU(0.7), nn.SELU(), nn.SiLU(), nn.LeakyReLU(0.2)]
    layers += [nn.Mish(), nn.ReLU6(), nn.Dropout(0.3), nn.Softmax(1), nn.LogSoftmax(-1)]
    functions = [
        lambda x: F.elu(x * 1, inplace=True),
        lambda x: x.logsumexp(1) + x.logsumexp((0, 2), keepdim=True).sum(),
        lambda x: x.var(0) + x.std(0, correction=0) + x.std(),
        lambda x: x.max() * x.min(1).values + x.norm(dim=1),
        lambda x: x.repeat(1, 7, 1)[..., :16].mT.contiguous(),
        lambda x: x.repeat(2, 1, 1, 2),
        lambda x: x @ x[0, :1].T + x[:, :1, :1] @ x[:, :1, :1],
        lambda x: x[:, :1] @ x.mT,
        lambda x: torch.normal(x.detach(), x.detach().abs()) * x,
    ]
    assert_compiled_with_gradients(layers + functions, torch.randn(3, 5, 20))


@pytest.mark.parametrize("shape", [(12, 6), (4, 6, 6)])
def test_normalisation_layers_compile_with_all_their_gradients(shape):
    layers = nn.ModuleList([nn.LayerNorm(6), nn.LayerNorm(shape[1:], bias=False), nn.RMSNorm(6)])
    layers += [nn.BatchNorm1d(6), nn.BatchNorm1d(6).eval(), nn.BatchNorm1d(6, affine=False)]
    layers += [nn.BatchNorm1d(6, track_running_stats=False)]
    for tensor in [*layers.parameters(), layers[4].running_mean, layers[4].running_var]:
        tensor.data.uniform_(0.5, 2)
    x, weights = torch.randn(2, *shape)

    def step():
        leaves = [x.detach().requires_grad_() for _ in layers]
        results = [layer(leaf) for layer, leaf in zip(layers, leaves, strict=True)]
        total = (torch.stack(results) * weights).sum()
        return [*results, *torch.autograd.grad(total, [*leaves, *layers.parameters()])]

    assert assert_like_torch(step, [x, *layers.buffers()]).through_torch == []


def test_indexing_compiles_with_its_gradients():
    index, mask = torch.randint(5, (4, 5)), torch.rand(4, 5) < 0.5

    def put(x, *where):
        x = x.clone()
        x[where] = 2.0
        return x

    functions = [
        lambda x: x.gather(1, index[..., None].expand(4, 5, 3)),
        lambda x: x[range(4), index[:, 0] - 3],
        lambda x: x[:, index],
        lambda x: x[torch.arange(4)[:, None], index, index.T[0].clamp(max=1)[:, None]],
        lambda x: x.index_select(-1, index[0]),
        lambda x: x.scatter_add(2, index[..., None], x[..., :1] * 2),
        lambda x: x.sort(-1, descending=True).values + x.sort(0).values,
        lambda x: F.cross_entropy(x[..., 0], index[:, 1]),
        lambda x: put(x, mask) + put(x, index[0, :2] % 4),
    ]
    assert_compiled_with_gradients(functions, torch.randn(4, 5, 7), index, mask)


def test_sorting_and_extremes_treat_ties_and_nan_as_torch_does():
    values = torch.tensor([0.0, -0.0, 1, 1, -2, INF, -INF, NAN, 1e-40, 3, 3])
    x, whole = values[torch.randint(11, (30, 19))], torch.randint(-3, 3, (4, 9))

    def step():
        results = [*x.max(1), *x[:, :2].min(1), x.argmax(0), x[0].argmin(), whole.argmax(1)]
        results += [x.amax(), x[:, :9].amin(1), whole.cumsum(1), (whole > 0).cumsum(0)]
        results += [torch.multinomial(whole.abs() + 0.5, 1), (whole > -3).all(1), (x > 2).any()]
        for descending in (False, True):
            results += [*x.sort(stable=True, descending=descending), *whole.sort(stable=True)]
        return results

    assert assert_like_torch(step, [x, whole], rtol=0, atol=0).through_torch == []


@pytest.mark.parametrize("wrong", [-4, 3, 10**12])
def test_an_index_out_of_range_fails_the_series_and_changes_nothing(wrong):
    table, total, index = torch.ones(2, 3), torch.zeros(1), torch.zeros(1, dtype=torch.long)
    program = program_of(lambda: [total.add_(table[index * 0, index])])
    series, before = Series([program], [index]), total.item()
    for background in (False, True):
        with pytest.raises(FailedCheckError):
            series.start([program] * 2, [torch.tensor([[1], [wrong]])], background)()
    assert total.item() == before
    assert series.start([program], [torch.tensor([[-3]])])() == [before + 1]


@pytest.mark.parametrize("oldest_processor", [False, True])
def test_formulas_keep_their_meaning(oldest_processor, monkeypatch):
    if oldest_processor:
        monkeypatch.setenv("TDRL_CXXFLAGS", "-O2")  # in place of this processor's own instructions
    x, tenth, big = torch.full((40,), 20.0), torch.full((3, 49), 0.1), torch.full((40,), 1e30)
    sparse, weights = torch.zeros(8, 70), torch.ones(70, 131)
    weights[3, 5], weights[69, 130] = INF, NAN
    many = torch.rand(5000)

    def step():
        return [
            -(1 - x.sigmoid() + 1e-8).log(),
            (x + big) - big,
            big * big - big * 1e20,
            (x * 0 + 1e-40).log(),
            1 / (-x * 0),
            F.layer_norm(tenth * 1e6, [49]),
            torch.stack([big, -big]).std(0),
            sparse[:, :64] @ weights[:64].T.contiguous().T,
            many.view(-1, 20).sort().values.amax(1),
            many[:1280].view(2, 20, 32).mT.contiguous(),
            sparse @ weights,
            sparse @ weights.T.contiguous().T,
            many.sum(),
        ]

    results = program_of(step).run()
    assert_close(results, step(), equal_nan=True)
    assert results[0][0].item() == pytest.approx(18.42, abs=0.01)
    assert results[-2][0].isnan().nonzero().flatten().tolist() == [5, 130]


# Torch rounds these exactly, so that any chain of them must give the very same numbers.
EXACT = [
    *(torch.add, torch.sub, torch.mul, torch.div, torch.minimum, torch.maximum),
    lambda a, b: a + 1e-8,
    lambda a, b: 1 - a,
    lambda a, b: a.relu() * b.sign(),
    lambda a, b: a.clamp(-1, 1e20),
    lambda a, b: a.abs() - b.floor(),
    lambda a, b: torch.where(a > b, a * a, b),
    lambda a, b: a - b.amax(-1, keepdim=True),
    lambda a, b: a.sort(stable=True).values,
    lambda a, b: a.gather(0, b.argmin(0, keepdim=True)) + b,
    lambda a, b: a * (a.isfinite() & (b != 0)),
]
ROUNDED = [torch.exp, torch.log, torch.log1p, torch.expm1, torch.tanh, torch.sigmoid, torch.rsqrt]
ROUNDED += [torch.erf, F.softplus, F.elu, F.leaky_relu, torch.sqrt, lambda a: a.softmax(0)]
ROUNDED += [lambda a: a.logsumexp(0).abs() + 1, lambda a: a.abs().clamp(max=1e30).mean(-1)]
EXTREMES = [0, 1, 1e-45, 1e-38, 1e-20, 1e-8, 20, 88.7, 104, 1e8, 1e19, 1e30, 3e38, INF, NAN]


@pytest.mark.parametrize("seed", range(3))
def test_random_graphs_agree_with_torch_on_extreme_inputs(seed):
    torch.manual_seed(seed)
    choose, shape = random.Random(seed).choice, (3, 4, 19)
    extremes = torch.tensor(EXTREMES)[torch.randint(len(EXTREMES), shape)]
    inputs = extremes.where(torch.rand(shape) < 0.4, torch.rand(shape)) * torch.randn(shape).sign()
    chains = [[(choose(EXACT), choose(range(3))) for _ in range(4)] for _ in ROUNDED]

    def step():
        results = []
        for chain, last in zip(chains, ROUNDED, strict=True):
            values = list(inputs)
            for operation, other in chain:
                values.append(operation(values[-1], values[-2 - other % 2]))
            results += [values[-1], last(values[-1])]
        return results

    assert assert_like_torch(step, [inputs], rtol=1e-5, atol=1e-43).through_torch == []
