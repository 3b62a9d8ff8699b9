import math

import pytest
import torch
from tensordict import TensorDict
from torchrl.data import Bounded, Categorical, Composite, Unbounded

from tdrl import TdrlError, load_policy, make_env
from tdrl.algorithms import BCConfig
from tdrl.buffers import EpisodicBuffer
from tdrl.modules import CategoricalActor, DeterministicActor
from tdrl.objectives import BCLoss
from tests.helpers import small_run

OBSERVATION = Composite(observation=Unbounded((1,)))


def constant(actor, outputs):
    actor.net[-1].weight.data.zero_()
    actor.net[-1].bias.data = torch.tensor(outputs)
    return actor


def test_continuous_actions_count_in_half_ranges():
    actor = constant(DeterministicActor(OBSERVATION, Bounded(0, 4, (1,)), ()), [math.atanh(0.5)])
    batch = TensorDict(observation=torch.zeros(2, 1), action=[[0.0], [4.0]], batch_size=[2])
    assert BCLoss(actor)(batch)["loss_actor"].item() == pytest.approx((1.5**2 + 0.5**2) / 2)
    assert batch["td_error"].tolist() == pytest.approx([2.25, 0.25])
    batch["priority_weight"] = torch.tensor([0.0, 1.0])
    assert BCLoss(actor)(batch)["loss_actor"].item() == pytest.approx(0.125)


def test_discrete_actions_count_by_their_likelihood():
    actor = constant(CategoricalActor(OBSERVATION, Categorical(2), ()), [0.0, math.log(3)])
    batch = TensorDict(observation=torch.zeros(2, 1), action=[0, 1], batch_size=[2])
    assert BCLoss(actor)(batch)["loss_actor"].item() == pytest.approx(-math.log(3 / 16) / 2)


@pytest.mark.parametrize("env", ["Pendulum-v1", "CartPole-v1"])
def test_it_learns_the_rule_behind_the_data(env, tmp_path):
    discrete = env == "CartPole-v1"
    seen = torch.randn(501, 3 + discrete, generator=torch.Generator().manual_seed(0))
    actions = (seen[:-1, 1] > 0).long() if discrete else 1.5 * seen[:-1, 1:2].tanh()
    never = torch.zeros(500, 1, dtype=torch.bool)
    after = {"observation": seen[1:], "reward": never.float(), "done": never, "terminated": never}
    with EpisodicBuffer(tmp_path / "data", 1000, env=env) as data:
        data.add_episode(
            TensorDict(observation=seen[:-1], action=actions, next=after, batch_size=500)
        )
    settings = {"steps": 400, "lr": 0.01, "eval_episodes": 0}
    run = small_run("bc", tmp_path / "run", buffer=tmp_path / "data", **settings)
    chosen = torch.as_tensor(load_policy(run).act(seen[:-1]))
    assert (chosen - actions).abs().float().mean() < 0.04


def test_the_settings_of_critics_are_refused():
    spaces = make_env("Pendulum-v1").spaces
    with pytest.raises(TdrlError, match="--n-step does not apply"):
        BCConfig(n_step=3).resolved(spaces)
    BCConfig(preset="paper").resolved(spaces)
