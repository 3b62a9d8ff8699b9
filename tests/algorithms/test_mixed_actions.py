"""Whole runs on actions that are dicts, tuples or integers, or have numbers and choices."""

import csv

import minari
import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces
from gymnasium.wrappers import TimeLimit
from torchrl.envs import GymWrapper

from tdrl import TdrlError, load_policy, make_env, train
from tdrl.buffers import EpisodicBuffer
from tdrl.datasets import export_log, import_log
from tdrl.datasets.minari import export_minari, import_minari
from tdrl.envs import evaluate
from tdrl.results.exporting import PurePolicy, export_policy
from tests.distributed import url_of
from tests.helpers import differences, metrics, resume, small_config, small_run
from tests.mixed_envs import ACTIONS, Gearbox, Lamps, Panel
from tests.training.test_resume import Crash, crash_at

PANEL = "tests.mixed_envs:Panel"
SHORT = {"steps": 48, "num_envs": 2, "steps_per_batch": 8, "batch_size": 8, "warmup": 16}
SHORT |= {"eval_episodes": 1, "learner": "eager", "action_repeat": 1}
OWN = {"sac": {"updates_per_step": 0.25}, "ppo": {"epochs": 1, "record": True}}


def short_run(algorithm, folder, **settings):
    return small_run(algorithm, folder, **{"env": PANEL, **SHORT, **OWN[algorithm], **settings})


def stored_actions(folder):
    return torch.cat([episode["action"] for episode in EpisodicBuffer.open(folder).episodes()])


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return short_run("sac", tmp_path_factory.mktemp("mixed") / "run")


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", OWN)
@pytest.mark.parametrize(
    ("action", "flags"), [*((name, 0) for name in ACTIONS), ("mixed", 10), ("switches", 7)]
)
def test_the_buffer_holds_what_the_env_got(algorithm, action, flags, tmp_path):
    envs = []

    def build():
        envs.append(Panel(action, flags))
        return envs[-1]

    folder = short_run(algorithm, tmp_path / "run", env=build, num_envs=1)
    policy, env = load_policy(folder), Panel(action, flags)
    got = np.array([policy.spaces.action.from_env(own) for each in envs for own in each.taken])
    stored = stored_actions(folder / "buffer").numpy()
    assert len(stored) == 48
    assert all((got == row).reshape(len(got), -1).all(1).any() for row in stored)
    observation, info = env.reset(seed=0)
    env.step(policy.act(observation, info.get("action_mask")))  # it checks the action


@pytest.mark.parametrize("suffix", [".csv", ".npz"])
def test_a_log_has_the_envs_own_values(run, suffix, tmp_path):
    file = export_log(run, tmp_path / f"log{suffix}")
    import_log(file, tmp_path / "again")
    assert stored_actions(tmp_path / "again").equal(stored_actions(run / "buffer"))
    if suffix == ".npz":
        assert np.unique(np.load(file)["actions"][:, 0]).tolist() == [-1, 0, 1]


def test_a_logs_columns_are_found_by_the_envs_keys(tmp_path):
    def imported(name, gear):
        with (tmp_path / "log.csv").open("w", newline="") as file:
            titles = ["load", "heat", "Throttle [%]", "gear", "fan_on", "reward", "episode"]
            csv.writer(file).writerows([titles, *[[0, 0, 0.5, gear, 1, 0, 0]] * 3])
        columns = {"observations": titles[:2], "actions": titles[2:5]}
        env = "tests.mixed_envs:Gearbox"
        import_log(tmp_path / "log.csv", tmp_path / name, columns=columns, env=env)
        return stored_actions(tmp_path / name)

    assert imported("good", 3).tolist() == [[0.5, 1, 2]] * 2
    with pytest.raises(TdrlError, match=r"'gear' is 0.*none of the choices"):
        imported("bad", 0)


@pytest.mark.slow
def test_a_torchrl_env_with_several_action_keys_is_trained_on_and_evaluated(tmp_path):
    def build():
        return GymWrapper(TimeLimit(Lamps(), 5))

    policy = load_policy(short_run("ppo", tmp_path / "run", env=build))
    own, flat = (evaluate(env, policy, episodes=1) for env in (build(), make_env(build)))
    assert own["return"] == flat["return"]


@pytest.mark.slow
def test_a_minari_dataset_has_the_envs_own_actions(run, tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    export_minari(run, "panel/sac-v0")
    dataset = minari.load_dataset("panel/sac-v0")
    assert dataset.action_space["line"][1] == ACTIONS["mixed"]["line"][1]
    assert dataset.action_space["gear"] == ACTIONS["mixed"]["gear"]
    assert dataset[0].actions["valve"].shape == (7, 2)
    import_minari("panel/sac-v0", tmp_path / "again")
    assert stored_actions(tmp_path / "again").equal(stored_actions(run / "buffer"))
    settings = {"buffer": tmp_path / "again", "steps": 8, "learner": "eager"}
    cloned = load_policy(small_run("bc", tmp_path / "bc", env=PANEL, **settings))
    assert ACTIONS["mixed"].contains(cloned.act(np.zeros(3)))


@pytest.mark.slow
def test_an_export_has_an_output_for_each_array(run, tmp_path):
    policy, x = load_policy(run), np.random.default_rng(0).normal(size=(50, 3)).astype("f4")
    names = export_policy(policy, tmp_path / "policy.onnx")["outputs"]
    assert names == ["action_gear", "action_line_0", "action_line_1", "action_valve"]
    outputs = onnxruntime.InferenceSession(tmp_path / "policy.onnx").run(None, {"observation": x})
    own = policy.act(x)
    for found, wanted in zip(outputs, [own["gear"], *own["line"], own["valve"]], strict=True):
        np.testing.assert_allclose(found, wanted, atol=1e-5, strict=True)


@pytest.mark.slow
def test_a_history_holds_the_actions_in_an_export_too(tmp_path):
    policy = load_policy(short_run("ppo", tmp_path / "run", history=3, smoothness=0.1))
    for weight in policy.module.actor.net.parameters():
        torch.nn.init.normal_(weight, std=0.2)
    pure, rows = PurePolicy(policy), torch.randn(5, 2, 3)
    carried = [pure.examples[name] for name in pure.carried]
    for step, x in enumerate(rows):
        gear, _, orders, valve, *carried = pure(x, *carried, torch.full([2], step == 0))
        own = policy.act(x)
        assert (gear.tolist(), orders.tolist()) == (own["gear"].tolist(), own["line"][1].tolist())
        np.testing.assert_allclose(valve, own["valve"], atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", OWN)
def test_a_compiled_run_resumes_exactly(algorithm, tmp_path, monkeypatch, caplog):
    settings = {"steps": 160, "checkpoint_every": 48, "learner": "compiled"}
    whole = short_run(algorithm, tmp_path / "whole", **settings)
    crash_at(monkeypatch, 120)
    with pytest.raises(Crash):
        short_run(algorithm, tmp_path / "resumed", **settings)
    assert not differences(resume(algorithm, tmp_path / "resumed"), whole)
    assert "The update " not in caplog.text  # it never had to settle for a slower mode


@pytest.mark.slow
def test_a_worker_acts_with_a_network_of_the_users(tmp_path, broker):
    outputs = 10 + 11 * 3 + 3  # logits, means and deviations
    # A process, since the learner records the network while the worker acts.
    folder, settings = tmp_path / "mixed-run", {"broker": url_of(broker), "workers": 1}
    config = small_config("sac", run_dir=folder, env=PANEL, **SHORT, **OWN["sac"], **settings)
    train(config, actor=torch.nn.Linear(3, outputs))
    orders = stored_actions(folder / "buffer")[:, 0]
    assert orders.equal(orders.round())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "settings"),
    [
        ("sac", {"steps": 3000, "warmup": 300, "updates_per_step": 1.0, "task_rules": False}),
        ("ppo", {"steps": 20_000, "steps_per_batch": 32, "batch_size": 128, "lr": 3e-3}),
    ],
)
def test_it_learns_the_throttle_that_goes_with_each_gear(algorithm, settings, tmp_path):
    settings |= {"learner": "compiled", "discount": 0.5, "eval_episodes": 20}
    folder = small_run(algorithm, tmp_path / "run", env=Gearbox, **settings)
    returns = [row["eval/return"] for row in metrics(folder) if "eval/return" in row]
    assert returns[-1] > 8.5  # the best policy with one gear has 6.7


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "name"), [("sac", "InvManagementBacklog"), ("ppo", "InvManagementLostSales")]
)
def test_an_inventory_env_needs_no_wrapper(algorithm, name, tmp_path):
    env = f"or_gym_inventory:or_gym_inventory/{name}-v0"
    policy = load_policy(short_run(algorithm, tmp_path / "run", env=env))
    orders = spaces.Box(0, np.array([100, 200, 230]), dtype=np.int64)
    assert orders.contains(policy.act(np.zeros(policy.spaces.observation_size)))
