"""Critics that also predict the next step, and the losses that train them to."""

import json

import numpy as np
import pytest
import torch

from tdrl import TdrlError, make_env
from tdrl.algorithms import ALGORITHMS
from tdrl.modules import (
    Critic,
    DeterministicActor,
    DynamicsCritic,
    as_torchrl,
)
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
    values, hidden = critic.values_and_hidden(observation, action)
    (error,) = critic.prediction_errors(hidden, hidden, change).values()
    # The targets are (1.4, -1.4, 0, 0, 0) and (0.2, 0.2, 0, 0, 0); an error e > 1 costs 2 e - 1.
    expected = np.array([[1.8 + 1.8, 0.04 + 0.04], [2.2 + 7.8 + 15, 4.6 + 4.6 + 15]]) / 5
    assert error.detach().numpy() == pytest.approx(expected, abs=1e-4)
    assert torch.equal(values, plain(observation, action))
    assert torch.equal(values, critic(observation, action))
    assert len(as_torchrl(critic, env.action_spec)) == 2


def test_self_prediction_against_numpy(env):
    torch.manual_seed(0)
    critic = DynamicsCritic(*env.spaces.specs(), (8,), dynamics_weight=0, self_prediction=7)
    actor, batch = DeterministicActor(*env.spaces.specs(), (8,)), env.rollout(20)
    loss = DDPGLoss(actor, critic, discount=0.9)
    loss.target_critic_params.data.apply_(lambda weights: weights + torch.randn_like(weights))

    def hidden_and_value(params, observation, action):
        first, last = (params["net", layer].detach().numpy() for layer in "02")
        hidden = np.maximum(np.hstack([observation, action]) @ first["weight"] + first["bias"], 0)
        return hidden, (hidden @ last["weight"] + last["bias"])[..., 0]

    after, head = batch["next", "observation"], loss.critic_params["successor"].detach().numpy()
    hidden, value = hidden_and_value(loss.critic_params, batch["observation"], batch["action"])
    target, ahead = hidden_and_value(loss.target_critic_params, after, actor(after).detach())
    squares = (value - batch["next", "reward"].numpy().T - 0.9 * ahead.mean(0)) ** 2
    target -= target.mean(1, keepdims=True)
    gap = np.abs(hidden @ head["weight"] + head["bias"] - target / target.std())
    error = np.where(gap < 1, gap**2, 2 * gap - 1).mean((1, 2))
    expected = squares.sum(0).mean() + 7 * np.sqrt(squares.mean(0)).mean() ** 2 * error.sum()

    terms = loss(batch)
    assert terms["prediction_error"].item() == pytest.approx(error.mean(), rel=1e-3)
    assert terms["loss_qvalue"].item() == pytest.approx(expected, rel=1e-3)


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
    assert "--dynamics-weight have no effect" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["sac", "td3", "tqc", "redq", "d4pg"])
def test_the_compiled_critics_learn_the_dynamics(algorithm, tmp_path, caplog):
    settings = {"steps": 1000, "warmup": 400, "updates_per_step": 1, "lr": 3e-3, "log_every": 100}
    small_run(algorithm, tmp_path, env=ENV, dynamics_weight=10, n_step=1, **settings)
    assert metrics(tmp_path)[-1]["train/dynamics_error"] < 0.3  # a guess of 0 has about 0.8
    assert "eagerly" not in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["sac", "td3", "redq"])
def test_the_compiled_critics_learn_to_predict_themselves_by_default(algorithm, tmp_path, caplog):
    small_run(algorithm, tmp_path, env=ENV, steps=1000, warmup=400, updates_per_step=1, lr=3e-3)
    assert metrics(tmp_path)[-1]["train/prediction_error"] < 0.3  # a guess of 0 has about 0.8
    assert "eagerly" not in caplog.text


@pytest.mark.slow
def test_a_run_that_is_older_than_the_part_resumes_without_it(tmp_path):
    settings = {
        "env": ENV,
        "self_prediction": 0,
        "dynamics_weight": 0,
        "warmup": 200,
        "learner": "eager",
    }
    whole = small_run("sac", tmp_path / "whole", steps=400, **settings)
    half = small_run("sac", tmp_path / "half", steps=320, **settings)
    stored = json.loads((half / "config.json").read_text())
    del stored["self_prediction"], stored["dynamics_weight"], stored["damp_spikes"]
    (half / "config.json").write_text(json.dumps(stored))
    assert all(key[0] == "evaluation" for key in differences(whole, resume("sac", half, steps=400)))


@pytest.mark.parametrize(
    ("algorithm", "name"), [("sac", "CartPole-v1"), ("iql", "Pendulum-v1"), ("bc", "Pendulum-v1")]
)
@pytest.mark.parametrize("setting", ["dynamics_weight", "self_prediction"])
def test_what_cannot_learn_it_refuses(algorithm, name, setting):
    with pytest.raises(TdrlError, match=setting.replace("_", "-")):
        ALGORITHMS[algorithm](env=name, **{setting: 1}).build(make_env(name).spaces)
