"""Compiled convolutions against torch's own, and learning from pictures in the background."""

import copy
import math
import shutil
import threading

import pytest
import torch
from tensordict import TensorDict
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close
from torchrl.objectives import LossModule

import tdrl
from tdrl.modules.networks.images import Brightness, random_shift
from tdrl.tracing import convolutions
from tdrl.tracing.precision import compiling_in
from tdrl.tracing.program import Program
from tdrl.tracing.tape import Call, aten
from tests.tracing.programs import program_of
from tests.tracing.test_tracing import assert_like_torch

pytestmark = pytest.mark.skipif(not shutil.which("g++"), reason="no C++ compiler")


def with_gradients(forward, x, parameters):
    def step():
        leaf = x.detach().requires_grad_()
        y = forward(leaf)
        return [y, *torch.autograd.grad((y * y).mean(), [leaf, *parameters])]

    return step


def test_what_is_done_between_convolutions_gives_the_same_in_any_layout(monkeypatch):
    monkeypatch.setattr(convolutions, "_RESULT_BYTES", 4000)  # so that they are made in parts
    first, grouped = nn.Conv2d(1, 6, 3, padding=1), nn.Conv2d(6, 6, 3, padding=1, groups=2)
    last, up = nn.Conv2d(12, 6, (1, 2), dilation=2, bias=False), nn.ConvTranspose2d(6, 2, 2, 2)
    norms = nn.BatchNorm2d(6, track_running_stats=False), nn.GroupNorm(2, 6)

    def forward(x):
        x = F.max_pool2d(first(x).relu_(), 2)
        x = x + norms[0](grouped(F.dropout(x, 0.3))).tanh()
        both = torch.cat([norms[1](grouped(x)), F.avg_pool2d(x, 3, 1, 1)], 1)
        return up(last(both[:, :, 1:])).view(len(x), -1)  # a view needs torch's usual layout

    x, layers = torch.randn(5, 1, 12, 10), nn.ModuleList([first, grouped, last, up, *norms])
    assert_like_torch(with_gradients(forward, x, list(layers.parameters())), [x])


def test_a_copy_stays_if_its_source_changes_before_it_is_used():
    x, weight = torch.randn(2, 3, 5, 5), torch.randn(3, 3, 1, 1)

    def step():
        y = F.conv2d(x, weight)
        before = y.clone()
        weight.mul_(0.5)
        return [F.conv2d(y.relu_(), weight), F.conv2d(before, weight)]

    assert_like_torch(step, [x, weight])


def test_a_plain_network_is_channels_last_throughout_and_copies_nothing(monkeypatch):
    seen = []
    monkeypatch.setattr(
        "tdrl.tracing.program.arrange",
        lambda *arguments: seen.extend(convolutions.arrange(*arguments)) or seen,
    )
    network = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Conv2d(4, 5, 3), nn.Flatten())
    x = torch.randn(2, 3, 9, 9)
    assert_like_torch(with_gradients(network, x, list(network.parameters())), [x])
    between = [
        (call.op.__name__, view.strides[1])
        for call in seen
        for view in call.results
        if view and view.shape == (2, 4, 7, 7)
    ]
    assert {stride for _, stride in between} == {1}
    assert [name for name, _ in between if "copy" in name or "clone" in name] == []


def test_in_bfloat16_a_convolution_rounds_its_factors_and_its_sums(monkeypatch):
    monkeypatch.setattr("tdrl.tracing.precision.has_bfloat16", lambda: True)
    x, weight, bias = torch.randn(2, 4, 6, 6), torch.randn(8, 4, 3, 3), torch.randn(8)
    ties = [1 + 2**-8, 1 + 3 * 2**-8, -0.0, 3.4e38, math.inf, math.nan]
    numbers = torch.tensor([*ties, *torch.randn(26)])
    with compiling_in("bfloat16"):
        program = program_of(lambda: [F.conv2d(x, weight, bias), numbers.bfloat16().float()])
    result, rounded = program.run()
    sums = F.conv2d(x.bfloat16().double(), weight.bfloat16().double())
    assert_close(result - bias[:, None, None], sums.float(), rtol=2**-8, atol=1e-5)
    assert not torch.allclose(result, F.conv2d(x, weight, bias), atol=1e-3)
    assert_close(rounded, numbers.bfloat16().float(), rtol=0, atol=0, equal_nan=True)
    assert program.through_torch == [aten.convolution.default]


@pytest.mark.parametrize("channels", [1, 3, 4, 9])
def test_bytes_are_shifted_scaled_and_rearranged_without_torch(channels):
    images, brightness = (
        torch.randint(256, (3, channels, 7, 70)).byte(),
        Brightness((channels, 7, 70)),
    )
    brightness.center.uniform_(0, 255)
    program = program_of(lambda: [brightness(random_shift(images, 2))])
    torch.manual_seed(0)
    (result,) = program.run()
    torch.manual_seed(0)
    corners = zip(*(torch.randint(5, (3,)) for _ in range(2)), strict=True)
    padded = F.pad(images.float(), [2] * 4, "replicate")
    shifted = [
        x[:, y : y + 7, left : left + 70] for x, (y, left) in zip(padded, corners, strict=True)
    ]
    assert_close(result, (torch.stack(shifted) - brightness.center) / 255)
    assert program.through_torch == []


def test_gradients_in_bfloat16_are_near_those_in_float32(monkeypatch):
    monkeypatch.setattr("tdrl.tracing.precision.has_bfloat16", lambda: True)
    network = nn.Sequential(nn.Conv2d(3, 16, 3), nn.ReLU(), nn.Conv2d(16, 4, 3))
    x = torch.randn(4, 3, 9, 9).contiguous(memory_format=torch.channels_last)
    step = with_gradients(network, x, list(network.parameters()))
    with compiling_in("bfloat16"):
        program = program_of(step)
    for result, exact in zip(program.run(), step(), strict=True):
        assert 0 < (result - exact).norm() < 0.1 * exact.norm()
    assert {op.overloadpacket for op in program.through_torch} == {
        aten.convolution,
        aten.convolution_backward,
    }


class PictureLoss(LossModule):
    def __init__(self):
        super().__init__()
        self.network = nn.Sequential(nn.Conv2d(2, 4, 3), nn.ReLU(), nn.Conv2d(4, 1, 3))

    def forward(self, batch):
        noisy = batch["pixels"] + torch.rand(len(batch), 1, 1, 1)
        return TensorDict(loss=self.network(noisy).square().mean())


@pytest.mark.parametrize("fails", [False, True])
def test_convolutions_learn_in_the_background_as_they_do_at_once(fails, monkeypatch):
    threads, bound = set(), Program._bound

    def watched(program, call: Call):
        function = bound(program, call)

        def op(**arguments):
            threads.add(thread := threading.current_thread())
            if fails and thread is not threading.main_thread():
                raise RuntimeError("out of memory")
            return call.op(**arguments)

        return type(function)(op, **function.keywords)

    monkeypatch.setattr(Program, "_bound", watched)
    loss, batches = PictureLoss(), TensorDict(pixels=torch.randn(6, 3, 2, 7, 7), batch_size=[6, 3])
    losses = [loss, copy.deepcopy(loss)]
    now, meanwhile = (tdrl.TracedLearner(x, torch.optim.Adam(x.parameters())) for x in losses)
    for seed in range(2):
        before = copy.deepcopy(loss.state_dict())
        torch.manual_seed(seed)
        expected = now.update_many(batches)
        torch.manual_seed(seed)
        finish = meanwhile.start(batches)
        assert_close(losses[1].state_dict(), before, rtol=0, atol=0)
        assert finish() == expected
    assert_close(losses[1].state_dict(), loss.state_dict(), rtol=0, atol=0)
    assert "Learns in the background: yes." in meanwhile.explain()
    assert len(threads) == 2
