"""--init: a run that starts from another's networks."""

import json
import shutil

import pytest
import torch
from torch import nn

import tdrl
from tdrl import EpisodicBuffer, TdrlError, load_policy
from tdrl.algorithms import ALGORITHMS, OnPolicyConfig
from tdrl.training.checkpoint import read_checkpoint
from tests.algorithms.test_wild_values import Bandit, learn
from tests.helpers import ROOT, metrics, resume
from tests.training.test_resume import Crash, assert_identical, crash_at

BRIEF = {"steps": 80, "learner": "eager", "batch_size": 16, "eval_episodes": 0, "video": False}
BRIEF |= {"capacity": 5000, "num_envs": 2, "steps_per_batch": 10}
ENVS = {
    "dqn": "CartPole-v1",
    "sac-lag": "tests.toys:CostlyReach",
    "ppo-lag": "tests.toys:CostlyReach",
}
SEEN = torch.randn(50, 3, generator=torch.Generator().manual_seed(0))


def train(algorithm, run_dir, **settings):
    kind = ALGORITHMS[algorithm]
    if issubclass(kind, OnPolicyConfig):
        settings = {"epochs": 1, "capacity": None} | settings
    elif not kind.offline:
        settings = {"warmup": 20, "updates_per_step": 0.2} | settings
    if algorithm.endswith("-lag"):
        settings = {"cost_limit": 0, "scale_rewards": True, "env": ENVS[algorithm]} | settings
    return tdrl.train(algorithm, run_dir=run_dir, **BRIEF | settings).path


@pytest.fixture(scope="module")
def earlier(tmp_path_factory):
    """Returns a trained run of an algorithm, with an env and a shape that are not the defaults."""
    folder = tmp_path_factory.mktemp("earlier")

    def run_of(algorithm):
        settings = {"hidden": (16, 8), "seed": 7, "lr": 0.02, "env": ENVS.get(algorithm)}
        if algorithm not in ENVS:
            settings |= {"env": "Pendulum-v1", "env_kwargs": {"g": 5.0}, "max_episode_steps": 30}
        if ALGORITHMS[algorithm].offline:
            settings |= {"buffer": run_of("sac"), "steps": 20}
        path = folder / algorithm
        return path if path.exists() else train(algorithm, path, **settings)

    return run_of


def state(run):
    return read_checkpoint(run / "checkpoints" / "latest.safetensors")


def weights(run, *names):
    learner = state(run)["learner"]
    tensors = learner.get("critic", learner)["loss"]
    return torch.cat([v.flatten() for k, v in sorted(tensors.items()) if k.startswith(names)])


def actor(run):
    return torch.cat([v.flatten() for v in load_policy(run).parameters()])


def stopped_at_once(algorithm, run_dir, monkeypatch, **settings):
    """The run as its first checkpoint has it."""
    crash_at(monkeypatch, 0)
    with pytest.raises(Crash):
        train(algorithm, run_dir, **settings)
    return run_dir


@pytest.mark.parametrize(
    ("source", "target"),
    [
        ("sac", "td3"),
        ("iql", "sac"),
        ("td3bc", "td3"),
        ("bc", "tqc"),
        ("ppo", "trpo"),
        ("sac", "ppo"),
        ("bc", "a2c"),
    ],
)
def test_it_acts_as_its_source_on_that_env(source, target, earlier, tmp_path, monkeypatch):
    run = stopped_at_once(target, tmp_path, monkeypatch, init=earlier(source))
    actions = [load_policy(path).act(SEEN) for path in (earlier(source), run)]
    assert actions[1] == pytest.approx(actions[0], abs=1e-6) and actions[0].std() > 1e-3
    config = json.loads((run / "config.json").read_text())
    task = [config[name] for name in ("env", "env_kwargs", "max_episode_steps", "hidden")]
    assert task == ["Pendulum-v1", {"g": 5.0}, 30, [16, 8]]
    assert state(run)["run"]["step"] == 0
    if target == "td3":
        assert torch.equal(weights(run, "target_actor_params"), weights(run, "actor_params"))


@pytest.mark.parametrize("algorithm", ["sac-lag", "ppo-lag", "trpo", "iql", "dqn"])
def test_the_same_algorithm_keeps_critics_and_statistics(algorithm, earlier, tmp_path, monkeypatch):
    source = earlier(algorithm)
    data = {"buffer": earlier("sac")} if algorithm == "iql" else {}
    run = stopped_at_once(algorithm, tmp_path, monkeypatch, init=source, **data)
    networks = ("critic", "cost_", "log_alpha", "qvalue_", "value_network", "actor_")
    assert torch.equal(weights(run, *networks), weights(source, *networks))
    before, after = state(source), state(run)
    if algorithm.endswith("-lag"):
        assert after["constraint"]["multipliers"] == before["constraint"]["multipliers"] != [0]
    if "rollouts" in before:
        assert after["rollouts"]["scale"]["inherited"] == before["rollouts"]["scale"]["moments"]
    if algorithm == "sac-lag":
        assert torch.equal(weights(run, "target_critic_params"), weights(run, "critic_params"))
        earlier_scale, scale = (each["reward scale"]["_extra_state"] for each in (before, after))
        assert scale["inherited"] == earlier_scale["largest"] > 0
    if algorithm == "dqn":
        assert json.loads((run / "config.json").read_text())["epsilon_start"] == 0.05


def test_the_warmup_follows_the_policy_on_the_changed_env(earlier, tmp_path):
    settings = {"env_kwargs": {"g": 7.0}, "warmup": 1000, "noise_std": 0, "steps": 20}
    run = train("td3", tmp_path, init=earlier("td3bc"), **settings)
    buffer = EpisodicBuffer.open(run)
    expected = load_policy(earlier("td3bc")).act(buffer[:]["observation"])
    assert buffer[:]["action"].numpy() == pytest.approx(expected, abs=1e-5)
    assert buffer.origin.env_kwargs == {"g": 7.0}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "learner"), [("sac", "traced"), ("ppo", "traced"), ("trpo", "eager")]
)
def test_critics_catch_up_before_the_actor_moves(algorithm, learner, earlier, tmp_path, caplog):
    source = earlier(algorithm)
    run = train(algorithm, tmp_path, init=source, catch_up=60, steps=60, learner=learner)
    assert "the policy stays as it starts" in caplog.text
    critics = ("critic",)
    assert (load_policy(run).act(SEEN) == load_policy(source).act(SEEN)).all()
    assert not torch.equal(weights(run, *critics), weights(source, *critics))
    if algorithm == "sac":  # its catching up starts after the warm-up
        resume(algorithm, run, steps=80)
        assert weights(run, "log_alpha") == weights(source, "log_alpha")
    assert not torch.equal(actor(resume(algorithm, run, steps=100)), actor(source))
    means = [load_policy(path).module.normalizer.mean for path in (run, source)]
    assert not torch.equal(*means)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "learner"), [("sac", "traced"), ("td3", "eager"), ("ppo", "eager")]
)
def test_batch_norm_stays_while_the_critics_catch_up(algorithm, learner, tmp_path):
    def actor():
        outputs = 2 if algorithm == "sac" else 1
        return nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Linear(8, outputs))

    source = train(algorithm, tmp_path / "source", env="Pendulum-v1", actor=actor())
    settings = {"init": source, "catch_up": 80, "learner": learner}
    run = train(algorithm, tmp_path / "run", actor=actor(), **settings)
    assert (load_policy(run).act(SEEN) == load_policy(source).act(SEEN)).all()
    train(algorithm, tmp_path / "longer", actor=(later := actor()), steps=160, **settings)
    before = load_policy(source, actor=(first := actor()))
    assert before and not torch.equal(later[1].running_mean, first[1].running_mean)


@pytest.mark.slow
def test_the_start_is_evaluated_and_may_stay_the_best(tmp_path):
    task = {"env": Bandit, "eval_episodes": 10}
    learn("sac", source := tmp_path / "source")
    run = train("sac", tmp_path / "run", init=source, catch_up=0, lr=1.0, **task)
    first, *_, last = metrics(run)
    assert first["step"] == 0 and first["eval/return"] > -0.02 > last["eval/return"]
    assert torch.equal(actor(run / "best.safetensors"), actor(source))


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["sac", "dqn", "ppo"])
def test_a_source_in_other_units_of_reward_is_as_good(algorithm, tmp_path):
    returns, untrained = [], {"steps": 160, "lr": 1e-5}
    for unit in (1, 1000, 0.001):
        learn(algorithm, source := tmp_path / f"source{unit}", {"unit": unit}, **untrained)
        returns.append(learn(algorithm, tmp_path / f"run{unit}", init=source, catch_up=200))
    assert min(returns) > -0.025, returns


def test_a_warmup_does_not_change_the_policy(earlier, tmp_path):
    run = train("dqn", tmp_path, init=earlier("dqn"), warmup=80)
    before, after = (load_policy(path).state_dict() for path in (earlier("dqn"), run))
    torch.testing.assert_close(after, before, rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "target", "catch_up"), [("iql", "sac", 120), ("sac", "sac", 40), ("bc", "ppo", 140)]
)
def test_resuming_is_exact_without_the_source(
    source, target, catch_up, earlier, tmp_path, monkeypatch
):
    copy = shutil.copytree(earlier(source), tmp_path / "source")
    settings = {"init": copy, "catch_up": catch_up, "steps": 200, "checkpoint_every": 100}
    settings |= {"learner": "traced" if source == "iql" else "eager"} | (
        {"record": True} if target == "ppo" else {}
    )
    whole = train(target, tmp_path / "whole", **settings)
    crash_at(monkeypatch, 170)
    with pytest.raises(Crash):
        train(target, tmp_path / "resumed", **settings)
    shutil.rmtree(copy)
    assert_identical(resume(target, tmp_path / "resumed"), whole)


def test_a_network_of_your_own_is_filled(tmp_path, monkeypatch):
    first, second = (nn.Sequential(nn.Linear(3, 5), nn.GELU(), nn.Linear(5, n)) for n in (1, 2))
    source = train("td3", tmp_path / "source", env="Pendulum-v1", actor=first)
    with pytest.raises(TdrlError, match="only it has a network of your own"):
        train("td3", tmp_path / "plain", init=source)
    stopped_at_once("sac", tmp_path / "run", monkeypatch, init=source, actor=second)
    assert torch.allclose(second(SEEN)[:, :1], first(SEEN), atol=1e-6)


@pytest.mark.parametrize(
    ("target", "settings", "message"),
    [
        ("sac", {"hidden": (8, 8)}, r"its --hidden is \[16, 8\], and here it is \[8, 8\]"),
        ("sac", {"normalize": False}, "--normalize"),
        ("sac", {"recurrent": "gru"}, "--recurrent"),
        ("sac", {"env": "MountainCarContinuous-v0"}, "observation size is 3, and here it is 2"),
        ("sac", {"init": "nowhere"}, "is not a run"),
        ("sac", {"init": None, "catch_up": 5}, "--catch-up"),
        ("sac", {"init": "ppo"}, "its actor is a clipped Gaussian"),
        ("sac", {"init": "sac-lag"}, "To import it, pass --env tests.toys:CostlyReach"),
    ],
)
def test_what_does_not_fit_is_refused_by_name(target, settings, message, earlier, tmp_path):
    init = settings.get("init", "sac")
    with pytest.raises(TdrlError, match=message):
        train(
            target,
            tmp_path / "run",
            **settings | {"init": earlier(init) if init in ALGORITHMS else init},
        )
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("algorithm", ["sac", "ppo", "dqn"])
def test_a_run_of_version_1_is_a_source(algorithm, tmp_path, monkeypatch, caplog):
    source = ROOT / "tests" / "stored" / "v1" / "trained" / algorithm
    with caplog.at_level("INFO", "tdrl"):
        run = stopped_at_once(algorithm, tmp_path, monkeypatch, init=source)
    assert torch.equal(actor(run), actor(source))
    assert "Starting from" in caplog.text and "New, since" not in caplog.text
