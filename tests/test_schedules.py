"""Ramps, alone and under a compiled update."""

import pytest
import torch
from tensordict import TensorDict
from torchrl.objectives import LossModule

from tdrl import TdrlError, TracedLearner
from tdrl.schedules import Ramp


@pytest.mark.parametrize(
    ("progress", "expected"), [(0, 10), (0.2, 10), (0.3, 8), (0.6, 2), (1, 2), (1.1, 2)]
)
def test_a_ramp_holds_moves_and_holds(progress, expected):
    tensor = torch.zeros(2, requires_grad=True)
    optimizer = torch.optim.Adam([{"params": [tensor]}, {"params": []}])
    for target in (tensor, optimizer):
        Ramp(target, 10, 2, between=(0.2, 0.6))(progress)
    found = [*tensor.tolist(), *(group["lr"] for group in optimizer.param_groups)]
    assert found == pytest.approx([expected] * 4)


class Weighted(LossModule):
    def __init__(self):
        super().__init__()
        self.x = torch.nn.Parameter(torch.ones(()))
        self.register_buffer("weight", torch.ones(()))

    def forward(self, batch):
        return TensorDict(loss=self.weight * self.x * batch["y"].mean())


def test_a_traced_update_follows_a_ramp():
    loss, batch = Weighted(), TensorDict(y=torch.ones(3), batch_size=[3])
    learner = TracedLearner(loss, torch.optim.Adam([loss.x], lr=0), mode="traced")
    for progress in (0, 0.5, 1):
        Ramp(loss.weight, 4, 2)(progress)
        assert learner.update(batch)["loss"] == 4 - 2 * progress
    assert learner.mode == "traced"


def test_what_a_ramp_cannot_do_is_refused():
    with pytest.raises(TdrlError, match="not a float"):
        Ramp(0.1, 1, 0)
    with pytest.raises(TdrlError, match="begin before"):
        Ramp(torch.zeros(()), 1, 0, between=(0.5, 0.5))
