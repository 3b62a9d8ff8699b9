"""Action masks, from the env to the export. The envs raise on any forbidden action."""

import json

import numpy as np
import onnxruntime
import pytest
import torch
from tensordict import TensorDict
from torch import nn
from torchrl.envs import check_env_specs

import tdrl
from tdrl import TdrlError, load_policy, make_env
from tdrl.envs.checking import try_out
from tdrl.errors import EnvError
from tdrl.modules import Blueprint, CategoricalActor, Networks, QNetwork, as_torchrl
from tdrl.objectives import DQNLoss
from tdrl.results.evaluating import evaluate_run
from tdrl.results.exporting import export_policy
from tdrl.results.runs import Result
from tdrl.spaces import Spaces
from tests.distributed import url_of
from tests.helpers import differences, metrics, resume, small_config, small_run
from tests.masked_envs import LENGTH, BatchOfDoors, Doors, DoorTeam

SHORT = {"steps": 96, "num_envs": 2, "steps_per_batch": 16, "batch_size": 16, "learner": "eager"}


def settings_of(algorithm, env="Doors", **kwargs):
    own = {"warmup": 32, "updates_per_step": 0.1} if algorithm in ("dqn", "sac") else {"epochs": 1}
    return SHORT | own | {"env": f"tests.masked_envs:{env}", "env_kwargs": kwargs}


def play(act, env, episodes=4):
    for seed in range(episodes):
        observation, _ = env.reset(seed=seed)
        for _ in range(LENGTH):
            observation = env.step(act(observation))[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "kwargs", "more"),
    [
        ("ppo", {"source": "info"}, {"learner": "compiled"}),
        ("ppo", {"source": "method", "parts": [3, 4]}, {"action_repeat": 2}),
        ("ppo", {"secret": True}, {"recurrent": "gru", "privileged": "secret"}),
        ("a2c", {"parts": [2, 5]}, {"subprocess_envs": True, "batch_size": None}),
        ("trpo", {"source": "method"}, {}),
        ("trpo", {"parts": [3, 4]}, {}),
        ("dqn", {}, {"learner": "compiled", "epsilon_start": 0.5}),
        ("dqn", {"source": "info"}, {"recurrent": "gru", "double": False}),
        ("sac", {"source": "info"}, {"learner": "compiled", "priority_alpha": 0.5}),
        ("sac", {"secret": True}, {"recurrent": "gru", "privileged": "secret"}),
    ],
)
def test_no_forbidden_action_is_taken(algorithm, kwargs, more, tmp_path, caplog):
    run = small_run(algorithm, tmp_path, **settings_of(algorithm, **kwargs) | more, capacity=None)
    losses = [value for key, value in metrics(run)[-1].items() if "loss" in key]
    assert losses and np.abs(losses).max() < 1e3
    assert not [record for record in caplog.records if record.levelname == "WARNING"]
    policy, env = load_policy(run), Doors(**kwargs)
    apart = "source" in kwargs
    play(lambda observation: policy.act(observation, env.mask if apart else None), env)
    evaluate_run(Result(run), episodes=3)


@pytest.mark.parametrize(("algorithm", "source"), [("ppo", "observation"), ("sac", "info")])
def test_each_agent_has_its_mask(algorithm, source, tmp_path):
    settings = settings_of(algorithm, "DoorTeam", source=source, secret=True)
    more = {"privileged": "secret", "share_parameters": False} if algorithm == "ppo" else {}
    policy = load_policy(small_run(algorithm, tmp_path, **settings, **more))
    env = DoorTeam(source=source, secret=True)
    observations, infos = env.reset(seed=1)
    while env.agents:
        masks = {a: infos[a]["action_mask"] for a in env.agents} if source == "info" else None
        actions = policy.act({a: observations[a] for a in env.agents}, masks)
        observations, *_, infos = env.step(actions)


def test_a_native_batch_has_masks_and_privileged_entries(tmp_path):
    settings = settings_of("ppo", "BatchOfDoors") | {"privileged": "secret", "num_envs": 3}
    assert load_policy(small_run("ppo", tmp_path, **settings)).spaces.privileged_size == 2


@pytest.mark.slow
@pytest.mark.parametrize("own", [False, True])
def test_workers_obey_masks(own, tmp_path, broker):
    algorithm = "sac" if own else "dqn"
    settings = settings_of(algorithm, source="info") | {
        "broker": url_of(broker),
        "workers": 1,
    }
    run = tmp_path / f"masked-{own}"
    config = small_config(algorithm, run_dir=run, **settings)
    tdrl.train(config, **{"actor": nn.Linear(2, 4), "critic": nn.Linear(2, 4)} if own else {})
    assert metrics(run)[-1]["step"] >= SHORT["steps"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kwargs", "name"), [({"source": "info"}, "action_mask"), ({"parts": [3, 4]}, None)]
)
def test_the_export_obeys_masks(kwargs, name, tmp_path):
    actor = {"actor": nn.Linear(2, 4)} if name else {}
    config = small_config("ppo", run_dir=tmp_path / "run", **settings_of("ppo", **kwargs))
    policy, env = load_policy(tdrl.train(config, **actor).path), Doors(**kwargs)
    export_policy(policy, tmp_path / "policy.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")

    def act(observation):
        inputs = {"observation_x": observation["x"], name or "observation_action_mask": env.mask}
        action = session.run(None, {k: np.float32(v)[None] for k, v in inputs.items()})[0][0]
        assert np.array_equal(action, policy.act(observation, env.mask))
        return action

    play(act, env)


@pytest.mark.parametrize(("double", "target"), [(False, 1 + 0.5 * 3), (True, 1 + 0.5 * 2)])
def test_a_target_takes_the_best_allowed_action(double, target):
    network = QNetwork(*make_env(Doors).spaces.specs(), hidden=())
    nn.init.zeros_(network.net[0].weight)
    network.net[0].bias.data = torch.tensor([2.0, 9.0, 3.0, 8.0])
    loss = DQNLoss(network, discount=0.5, double=double, error="l2")
    network.net[0].bias.data.copy_(torch.tensor([5.0, 7.0, 4.0, 6.0]))  # the target keeps the first
    seen = {"observation": torch.zeros(1, 2), "action_mask": torch.tensor([[1, 0, 1, 0]]).bool()}
    never = torch.zeros(1, 1, dtype=torch.bool)
    after = seen | {"reward": torch.ones(1, 1), "done": never, "terminated": never}
    batch = TensorDict(seen | {"action": torch.tensor([2]), "next": after}, [1])
    assert loss(batch)["loss_qvalue"].item() == pytest.approx((4 - target) ** 2)


def test_a_distribution_is_over_the_allowed_actions():
    actor = CategoricalActor(*make_env(Doors).spaces.specs(), hidden=())
    actor.net[0].bias.data = torch.tensor([1.0, 50.0, 3.0, 50.0]).log()
    distribution = actor.distribution(torch.tensor([0.0, 0, 1, 0, 1, 0]))
    assert distribution.probs.tolist() == pytest.approx([0.25, 0, 0.75, 0])
    assert distribution.entropy().item() == pytest.approx(0.562335)
    with pytest.raises(TdrlError, match="lacks the action mask"):
        actor.distribution(torch.zeros(2))


def test_stock_pipelines_obey_masks():
    check_env_specs(make_env(lambda: Doors(parts=[3, 4]), num_envs=2))  # it acts at random
    env = make_env(Doors, num_envs=2)
    for kind in (QNetwork, CategoricalActor):
        actor = as_torchrl(kind(*env.spaces.specs(), ()), env.spaces.action_spec())
        assert env.rollout(12, actor, break_when_any_done=False).shape == (2, 12)


def test_an_actor_that_ignores_the_mask_is_refused():
    class Careless(CategoricalActor):
        def best_action(self, observation):
            return self.net(self.seen(observation)).argmax(-1)

    spaces = make_env(Doors).spaces
    with pytest.raises(TdrlError, match="Careless does not heed"):
        Blueprint(spaces, Networks(actor=Careless(*spaces.specs()))).actor(CategoricalActor)


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (lambda: Doors(empty_at=3), "step 3 of episode 0: its action mask forbids every action"),
        (lambda: Doors("info", [2, 3], 2), "step 2 of episode 0: .* every choice in part 1"),
        (lambda: DoorTeam(empty_at=1), r"step 1 of episode 0: .* \(of left\)"),
        (lambda: BatchOfDoors(empty_at=2), "Env 1 of the batch failed at step 2 .* forbids every"),
    ],
)
def test_a_mask_that_forbids_everything_names_the_step(env, message, tmp_path):
    with pytest.raises(EnvError, match=message):
        small_run("ppo", tmp_path, **settings_of("ppo") | {"env": env, "num_envs": 3})


def test_checking_an_env_obeys_its_masks():
    assert not try_out(lambda: Doors("method"), steps=30).problems


def test_acting_without_the_mask_is_refused(tmp_path):
    policy = load_policy(small_run("ppo", tmp_path, **settings_of("ppo") | {"env": "Taxi-v4"}))
    assert [policy.act(7, np.eye(6)[i]) for i in range(6)] == list(range(6))
    assert policy.act(np.array([7, 8]), np.eye(6)[[4, 2]]).tolist() == [4, 2]
    with pytest.raises(TdrlError, match=r"act\(observation, action_mask\)"):
        policy.act(7)
    with pytest.raises(TdrlError, match="give it 'action_mask'"):
        policy(TensorDict(observation=torch.zeros(500)))
    with pytest.raises(TdrlError, match="forbids every action"):
        policy.act(7, np.zeros(6))


def test_a_masked_run_resumes_exactly(tmp_path):
    settings = settings_of("dqn", source="info") | {"lr_schedule": "constant"}
    whole = small_run("dqn", tmp_path / "whole", **settings | {"steps": 160})
    part = resume("dqn", small_run("dqn", tmp_path / "part", **settings), steps=160)
    assert not [key for key in differences(whole, part) if key[0] in ("learner", "explorer")]


class Lenient(Doors):
    def step(self, action):
        self.open[0][:] = True
        return super().step(action)


def test_a_run_from_before_masks_keeps_the_entry_as_a_feature(tmp_path):
    settings = settings_of("ppo") | {"env": f"{__name__}:Lenient", "action_masks": False}
    run = small_run("ppo", tmp_path, **settings)
    stored = json.loads((run / "config.json").read_text())
    del stored["action_masks"], stored["privileged"]
    (run / "config.json").write_text(json.dumps(stored))
    spaces = load_policy(resume("ppo", run, steps=128)).spaces
    assert spaces.observation_size == 6
    assert spaces.to_json().keys() == {"features", "action", "costs", "agents", "frame_stack"}
    evaluate_run(Result(run), episodes=2)


def test_a_run_takes_the_roles_of_its_data(tmp_path):
    settings = settings_of("sac", secret=True) | {"env": f"{__name__}:Lenient", "steps": 32}
    data = small_run("sac", tmp_path / "data", action_masks=False, privileged="secret", **settings)
    with pytest.raises(TdrlError, match="--no-action-masks"):
        small_run("sac", tmp_path / "run", buffer=data, **settings)
    run = small_run("sac", tmp_path / "run", buffer=data, action_masks=False, **settings)
    spaces = load_policy(run).spaces
    assert spaces.privileged_size == 3 and not spaces.masks


def test_spaces_with_roles_are_stored_whole():
    spaces = make_env(lambda: Doors("info", secret=True), privileged=["secret"]).spaces
    assert Spaces.from_json(json.loads(json.dumps(spaces.to_json()))) == spaces
