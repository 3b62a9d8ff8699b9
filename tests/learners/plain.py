"""A small loss that a test can bend, and a learner beside the loop that defines what it must do."""

import random
from types import SimpleNamespace

import numpy as np
import torch
from tensordict import TensorDict, TensorDictParams
from torch import nn
from torch.testing import assert_close
from torchrl.objectives import LossModule, SoftUpdate

from tdrl.learners import TracedLearner


class Bendable(LossModule):
    """`bend(loss, prediction, batch)` may change the prediction, and do anything else."""

    value: nn.Module
    value_params: TensorDictParams
    target_value_params: TensorDictParams

    def __init__(self, bend=None):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Dropout(0.2), nn.Linear(4, 2))
        self.convert_to_functional(nn.Linear(3, 2), "value", create_target_params=True)
        self.register_buffer("goal", torch.tensor(1.0))
        self.factor, self.offset, self.options = 1.0, None, {"scales": [1.0]}
        self.bend = bend or (lambda loss, y, batch: y)

    def forward(self, batch):
        values = []
        for params in self.value_params, self.target_value_params:
            with params.to_module(self.value, preserve_module_state=False):
                values.append(self.value(batch["x"]))
        y = self.bend(self, self.net(batch["x"]), batch) * self.factor * self.options["scales"][-1]
        error = y + values[0] - 0.5 * values[1] - self.goal + (self.offset or 0)
        return TensorDict(loss_fit=error.square().mean())


class PlainLoop(SimpleNamespace):
    def update_many(self, batches):
        for batch in batches.unbind(0):
            self.updates += 1
            total = self.loss(self.transform(batch) if self.transform else batch)["loss_fit"]
            self.optimizer.zero_grad()
            total.backward()
            if self.max_grad_norm is not None:
                groups = self.optimizer.param_groups
                nn.utils.clip_grad_norm_(
                    [p for g in groups for p in g["params"]], self.max_grad_norm
                )
            self.optimizer.step()
            if self.updates % self.target_every == 0:
                self.target_updater.step()

    def start(self, batches):
        return lambda: self.update_many(batches)


def seed(number):
    random.seed(number)
    np.random.seed(number)
    torch.manual_seed(number)


class Pair:
    """A learner and a plain loop, which are given the same changes and the same batches."""

    def __init__(self, make_loss=Bendable, mode="compiled"):
        def parts():
            seed(0)
            loss = make_loss()
            # A large eps keeps Adam from magnifying the rounding in gradients that are nearly 0.
            optimizer = torch.optim.Adam(loss.parameters(), 0.02, eps=1e-3)
            return {
                "loss": loss,
                "optimizer": optimizer,
                "target_updater": SoftUpdate(loss, tau=0.1),
            }

        self.learner = TracedLearner(**parts(), mode=mode)
        self.plain = PlainLoop(
            **parts(), transform=None, max_grad_norm=None, target_every=1, updates=0
        )
        self.turns = 0

    def change(self, change):
        self.turns += 1
        for side in self.learner, self.plain:
            seed(self.turns)
            change(side)

    def learn(self, blocks=1, updates=2, rows=8, meanwhile=None, edit=None):
        """Make the same updates on both sides, compare all, and return the learner's mode."""
        for _ in range(blocks):
            self.turns += 1
            states = []
            for side in self.learner, self.plain:
                seed(self.turns)
                x, action = torch.randn(updates, rows, 3), torch.randint(2, (updates, rows))
                batches = TensorDict(x=x, action=action, batch_size=[updates, rows])
                if edit:
                    edit(batches)
                if meanwhile:
                    finish = side.start(batches)
                    meanwhile(side)
                    finish()
                else:
                    side.update_many(batches)
                states.append(state_of(side) | {"x": x})
            assert_close(*states, rtol=2e-3, atol=2e-5)
        return self.learner.mode


def state_of(side):
    tensors = dict(nn.Module.named_parameters(side.loss)) | dict(side.loss.named_buffers())
    return {
        "tensors": tensors,
        "gradients": {name: tensor.grad for name, tensor in tensors.items()},
        "optimizer": side.optimizer.state_dict()["state"],
        "counts": [side.updates, getattr(side.target_updater, "counter", 0)],
        "draws": [torch.rand(1), random.random(), np.random.rand()],
    }
