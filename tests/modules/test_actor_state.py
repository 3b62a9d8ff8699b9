"""An actor with a state of its own acts alike in training, workers, evaluation and exports."""

import json

import numpy as np
import onnxruntime
import pytest
import torch
from tensordict import TensorDict
from torch.testing import assert_close

import tdrl
from tdrl.envs.evaluation import evaluate
from tdrl.modules import (
    Blueprint,
    CorrelatedNoise,
    DistributionSampling,
    Explorer,
    GaussianActor,
    Policy,
)
from tdrl.modules.remote_explorer import describe_explorer, rebuild_explorer
from tdrl.results import export_policy
from tdrl.spaces import Feature, Spaces
from tests.modules.test_stock_policies import BOX
from tests.outside.examples import example

ENV = "tests.toys:Drift"


def chunk_actor(spaces=BOX):
    torch.manual_seed(0)
    actor = example("chunks").ChunkActor(*spaces.specs(), length=3, hidden=(8,))
    actor.net[-1].weight.data.mul_(50)
    return actor


class Smoothed(GaussianActor):
    state_size = 2

    def step(self, observation, proposal, state):
        action = (state + proposal) / 2
        return action, action


@pytest.mark.slow
def test_each_env_plays_its_chunk_and_plans_anew_with_its_episode(tmp_path):
    policy, x = Policy(BOX, actor := chunk_actor()), torch.randn(5, 2, 3)
    is_init = torch.tensor([[1, 1], [0, 0], [0, 1], [0, 0], [0, 0]]).bool()[..., None]
    plans = actor.best_action(x).detach().reshape(5, 2, 3, 2)
    first, second = [*plans[0, 0], *plans[3, 0, :2]], [*plans[0, 1, :2], *plans[2, 1]]
    wanted = torch.stack([torch.stack(first), torch.stack(second)], 1)
    steps = TensorDict(observation=x, is_init=is_init, batch_size=[5, 2])
    policy.save(tmp_path)
    for one in (policy, tdrl.load_policy(tmp_path), tdrl.load_policy(tmp_path, chunk_actor())):
        assert_close(torch.stack([one(step.clone())["action"] for step in steps]), wanted)
        one.reset()
        np.testing.assert_allclose([one.act(row) for row in x[:, 0]], wanted[:, 0], atol=1e-6)

    export_policy(tdrl.load_policy(tmp_path), tmp_path / "policy.onnx")
    session, state = onnxruntime.InferenceSession(tmp_path / "policy.onnx"), np.ones((2, 7), "f")
    for step, action in zip(steps, wanted, strict=True):
        inputs = {"observation": step["observation"].numpy(), "state": state}
        found, state = session.run(None, inputs | {"is_init": step["is_init"][:, 0].numpy()})
        np.testing.assert_allclose(found, action, atol=1e-5)


@pytest.mark.parametrize("name", ["chunks", "filter with memory"])
def test_a_worker_carries_the_state(name):
    if name == "chunks":
        explorer = Explorer(Policy(BOX, chunk_actor()), DistributionSampling())
    else:
        plan = Blueprint(BOX, recurrent="gru", memory_size=4)
        explorer = Explorer(
            Policy(BOX, plan.actor(Smoothed), False, plan.encoder), CorrelatedNoise()
        )
    remote = rebuild_explorer(json.loads(json.dumps(describe_explorer(explorer))), BOX)
    remote.policy.load_state_dict(explorer.policy.state_dict())
    for number, x in enumerate(torch.randn(5, 2, 3)):
        step = TensorDict(observation=x, is_init=torch.tensor([[False], [number == 2]]))
        results = []
        for one in (explorer, remote):
            torch.manual_seed(number)
            results.append(one(step.clone().auto_batch_size_(1)).to_dict())
        assert_close(*results)


def test_each_agent_has_a_state():
    spaces = Spaces((Feature(("a",), (3,)), Feature(("b",), (3,))), BOX.action, agents=("a", "b"))
    plan, raw = Blueprint(spaces), {"a": np.ones(3), "b": -np.ones(3)}
    policy = Policy(spaces, plan.actor(Smoothed), False, plan.encoder)
    first, second = policy.act(raw), policy.act(raw)
    assert not np.allclose(first["a"], first["b"])
    np.testing.assert_allclose([second["a"], second["b"]], 1.5 * np.array([*first.values()]), 1e-5)


def test_chunks_are_evaluated_as_they_act(tmp_path):
    Policy(spaces := tdrl.make_env(ENV).spaces, chunk_actor(spaces)).save(tmp_path)
    policy = tdrl.load_policy(tmp_path)
    assert policy.act([0.5]) != pytest.approx(policy.act([0.5]))
    steps = tdrl.make_env(ENV, 5).rollout(20, policy)
    score = evaluate(tdrl.make_env(ENV, 5, num_envs=1), policy, 1)["return"]
    assert score == pytest.approx(steps["next", "reward"].sum().item(), rel=1e-5)
