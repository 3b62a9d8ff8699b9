"""Critics that also predict the observation's change, and the losses that train them to."""

import json

import numpy as np
import pytest
import torch

from tdrl import TdrlError, make_env
from tdrl.algorithms import ALGORITHMS
from tdrl.modules import Critic, DeterministicActor, DynamicsCritic, as_torchrl
from tdrl.objectives import DDPGLoss
from tests.helpers import differences, metrics, resume, small_run

ENV = "cartpole-swingup"


@pytest.fixture(scope="module")
def env():
    return make_env(ENV)


def twins(env, **settings):
    """A `DynamicsCritic`, and a `Critic` with the same values."""
    torch.manual_seed(0)
    plain = Critic(*env.spaces.specs(), (8, 8), residual=True)
    torch.manual_seed(0)
    return DynamicsCritic(*env.spaces.specs(), (8, 8), residual=True, **settings), plain


def test_the_error_by_hand(env):
    critic, plain = twins(env)
    critic.change.weight.data.zero_()
    critic.change.bias.data = torch.tensor([0.0, 3.0]).reshape(2, 1, 1).repeat(1, 1, 5)
    observation, action = torch.randn(2, 5), torch.rand(2, 1)
    change = torch.tensor([[70.0, -7, 0, 0, 0], [10, 1, 0, 0, 0]])  # in units of 50 and of 5
    values, error = critic.values_and_error(observation, action, observation + change)
    # The targets are (1.4, -1.4, 0, 0, 0) and (0.2, 0.2, 0, 0, 0); an error e > 1 costs 2 e - 1.
    expected = np.array([[1.8 + 1.8, 0.04 + 0.04], [2.2 + 7.8 + 15, 4.6 + 4.6 + 15]]) / 5
    assert error.detach().numpy() == pytest.approx(expected, abs=1e-4)
    assert torch.equal(values, plain(observation, action))
    assert torch.equal(values, critic(observation, action))
    assert len(as_torchrl(critic, env.action_spec)) == 2


class Doubled(DDPGLoss):
    def predictions(self, *steps):
        prediction, ahead = super().predictions(*steps)
        return 2 * prediction, ahead


@pytest.mark.parametrize(("kind", "hook"), [(DDPGLoss, False), (DDPGLoss, True), (Doubled, False)])
def test_the_error_joins_the_critics_loss_and_leaves_the_priorities(kind, hook, env):
    actor, batch = DeterministicActor(*env.spaces.specs(), (8,)), env.rollout(20)
    critic, plain = twins(env, dynamics_weight=3)
    for each in (critic, plain) if hook else ():
        each.net.register_forward_hook(lambda module, inputs, values: values + 1)
    loss, with_error, without = kind(actor, critic), batch.clone(), batch.clone()
    terms, usual = loss(with_error), kind(actor, plain)(without)
    extra = (terms["loss_qvalue"] - usual["loss_qvalue"]).item()
    assert extra == pytest.approx(3 * critic.members * terms["dynamics_error"].item(), rel=1e-4)
    assert torch.equal(with_error["td_error"], without["td_error"])
    assert terms["loss_actor"] == usual["loss_actor"] and set(terms.keys()) == set(loss.out_keys)


def test_a_critic_whose_net_was_replaced_learns_only_values_and_says_so(env, caplog):
    critic, plain = twins(env)
    critic.net = plain.net = Critic(*env.spaces.specs(), (4,)).net
    actor, batch = DeterministicActor(*env.spaces.specs(), (8,)), env.rollout(20)
    assert (DDPGLoss(actor, critic)(batch) == DDPGLoss(actor, plain)(batch)).all()
    assert "--dynamics-weight has no effect" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["sac", "td3", "tqc", "redq", "d4pg"])
def test_the_compiled_critics_learn_the_dynamics(algorithm, tmp_path, caplog):
    settings = {"steps": 1000, "warmup": 400, "updates_per_step": 1, "lr": 3e-3, "log_every": 100}
    small_run(algorithm, tmp_path, env=ENV, dynamics_weight=10, n_step=1, **settings)
    assert metrics(tmp_path)[-1]["train/dynamics_error"] < 0.3  # a guess of 0 has about 0.8
    assert "eagerly" not in caplog.text


@pytest.mark.slow
def test_a_run_that_is_older_than_the_part_resumes_without_it(tmp_path):
    settings = {"env": ENV, "dynamics_weight": 0, "warmup": 200, "learner": "eager"}
    whole = small_run("sac", tmp_path / "whole", steps=400, **settings)
    half = small_run("sac", tmp_path / "half", steps=320, **settings)
    stored = json.loads((half / "config.json").read_text())
    del stored["dynamics_weight"], stored["damp_spikes"]
    (half / "config.json").write_text(json.dumps(stored))
    assert all(key[0] == "evaluation" for key in differences(whole, resume("sac", half, steps=400)))


@pytest.mark.parametrize(
    ("algorithm", "name"), [("sac", "CartPole-v1"), ("iql", "Pendulum-v1"), ("bc", "Pendulum-v1")]
)
def test_what_cannot_learn_it_refuses(algorithm, name):
    with pytest.raises(TdrlError, match="--dynamics-weight"):
        ALGORITHMS[algorithm](env=name, dynamics_weight=1).build(make_env(name).spaces)
