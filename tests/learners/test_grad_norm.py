"""The gradient's norm, and the count of updates."""

import pytest
import torch
from tensordict import TensorDict
from torchrl.objectives import LossModule

import tdrl
from tests.helpers import metrics, resume, small_run


class Linear(LossModule):
    """Its gradient is the batch's mean."""

    def __init__(self):
        super().__init__()
        self.first, self.second = (torch.nn.Parameter(torch.zeros(())) for _ in range(2))

    def forward(self, batch):
        x, y = batch["x"].mean(0)
        return TensorDict(loss=self.first * x + self.second * y)


@pytest.mark.parametrize("clip", [None, 0.5])
@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.SGD])
@pytest.mark.parametrize("mode", ["eager", "traced", "compiled"])
def test_it_is_that_of_the_last_update_before_clipping(mode, kind, clip):
    def build():
        loss = Linear()
        return tdrl.TracedLearner(loss, kind(loss.parameters()), mode=mode, max_grad_norm=clip)

    learner, rows = build(), torch.tensor([[[1.0, 0.0]], [[3.0, 4.0]], [[5.0, 12.0]]])
    learner.update_many(TensorDict(x=rows[:2], batch_size=[2, 1]))
    assert learner.grad_norm == pytest.approx(5)
    (restored := build()).load_state_dict(learner.state_dict())
    assert restored.grad_norm == pytest.approx(5)
    restored.update_many(TensorDict(x=rows[2:], batch_size=[1, 1]))
    assert restored.grad_norm == pytest.approx(13)
    assert restored.loss.second.grad == pytest.approx(12 if clip is None else 12 / 13 * clip)


def test_rows_count_the_updates_across_a_resume(tmp_path):
    settings = {"warmup": 40, "log_every": 40, "updates_per_step": 0.25, "learner": "eager"}
    small_run("dqn", tmp_path, env="CartPole-v1", steps=120, **settings)
    rows = metrics(resume("dqn", tmp_path, steps=200))
    rows = [row for row in rows if row["step"] > 40]
    assert [row["train/updates"] for row in rows] == [10, 20, 30, 40]
    assert all(row["train/grad_norm"] > 0 for row in rows)


def test_trpo_has_a_norm_for_its_actor_and_its_critic(tmp_path):
    settings = {"num_envs": 2, "steps_per_batch": 32, "epochs": 3, "learner": "eager"}
    row = metrics(small_run("trpo", tmp_path, env="tests.toys:Reach", steps=64, **settings))[-1]
    assert row["train/updates"] == 6
    assert row["train/grad_norm"] > 0 and row["train/actor_grad_norm"] > 0
