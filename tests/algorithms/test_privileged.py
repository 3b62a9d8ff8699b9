"""Entries that only critics see."""

import numpy as np
import onnxruntime
import pytest
import torch
from tensordict import TensorDict

from tdrl import TdrlError, load_policy, make_env
from tdrl.results.exporting import export_policy
from tests.helpers import metrics, small_config, small_run
from tests.masked_envs import Secret

SETTINGS = {"env": "tests.masked_envs:Secret", "privileged": "secret", "num_envs": 2}


@pytest.mark.parametrize(
    ("algorithm", "settings", "loss"),
    [
        ("ppo", {"steps_per_batch": 32, "lr": 0.01, "scale_rewards": False}, "loss_critic"),
        (
            "sac",
            {"warmup": 64, "lr": 0.01, "updates_per_step": 0.5, "preset": "plain"},
            "loss_qvalue",
        ),
    ],
)
def test_the_critic_sees_the_secret_and_the_policy_does_not(algorithm, settings, loss, tmp_path):
    more = {"steps": 512, "log_every": 128, "learner": "compiled"}
    run = small_run(algorithm, tmp_path / "run", **SETTINGS, **settings, **more)
    assert metrics(run)[-1][f"train/{loss}"] < 0.1  # without the secret, it is at least 0.5
    policy, x = load_policy(run), np.float32([0.3, -0.2])
    assert policy.act({"x": x}) == policy.act({"x": x, "secret": np.ones(1)})
    if algorithm == "sac":
        interface = export_policy(policy, tmp_path / "policy.onnx")
        assert list(interface["inputs"]) == ["observation_x"]
        session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
        action = session.run(None, {"observation_x": x[None]})[0][0]
        assert action == pytest.approx(policy.act({"x": x}), abs=1e-6)


@pytest.mark.parametrize("recurrent", [None, "gru"])
def test_no_gradient_joins_the_actor_to_the_secret(recurrent):
    spaces = make_env(Secret, privileged=["secret"]).spaces
    policy = small_config("sac", recurrent=recurrent, **SETTINGS).build(spaces).explorer.policy
    secret = torch.randn(2, 3, 1, requires_grad=True)
    seen = {"observation": torch.randn(2, 3, 2), "privileged": secret}
    flags = {"is_init": torch.zeros(2, 3, 1).bool(), "mask": torch.ones(2, 3).bool()}
    features = policy.prepare(TensorDict(seen | flags | {"next": seen}, [2, 3]))["observation"]
    (gradient,) = torch.autograd.grad(policy.module.actor(features)[0].sum(), secret)
    assert torch.equal(features[..., -1].flatten(), secret.flatten())
    assert not gradient.any()


@pytest.mark.parametrize(
    ("algorithm", "keys", "message"),
    [
        ("ppo", ["secrets"], "has secret, x. Did you mean secret"),
        ("ppo", ["secret", "x"], "the policy would see none"),
        ("mbpo", ["secret"], "mbpo does not take --privileged"),
    ],
)
def test_what_cannot_work_is_refused(algorithm, keys, message, tmp_path):
    with pytest.raises(TdrlError, match=message):
        small_run(algorithm, tmp_path, **SETTINGS | {"privileged": keys})
