"""The loop's accounting with a fake learner, and what a run leaves behind."""

import json
import shutil
import threading
import time

import numpy as np
import pytest
import torch

import tdrl
from tdrl.collectors import make_collector
from tdrl.errors import DivergedError, EnvError
from tdrl.modules import DeterministicActor, Explorer, GaussianNoise, Policy
from tdrl.tracing.series import Series
from tdrl.training import Run, RunConfig, evaluate, train_off_policy
from tests import toys
from tests.helpers import (
    differences,
    fingerprint,
    metrics,
    python,
    resume,
    same,
    small_config,
    small_run,
)


class FakeLearner:
    loss = None

    def __init__(self, run):
        self.run, self.calls = run, []

    def update_many(self, batches):
        self.calls.append((self.run.step, *batches.shape))
        return {"loss": 1.0}

    def start(self, batches):
        stored = len(self.run.buffer)
        return lambda: (
            self.calls.append((stored, len(self.run.buffer))) or self.update_many(batches)
        )

    def state_dict(self):
        return {}


def fake_run(run_dir, start_from=None, updates_per_step=1.0, overlap=False, **settings):
    settings = {"env": "tests.toys:counter7", "num_envs": 2, "action_repeat": 2, **settings}
    with Run(RunConfig(run_dir=run_dir, video=False, eval_episodes=1, **settings)) as run:
        policy = Policy(run.spaces, DeterministicActor(*run.spaces.specs(), (4,)))
        explorer, learner = Explorer(policy, GaussianNoise(0)), FakeLearner(run)
        source = make_collector(run.make_env(), explorer, steps_per_batch=5)
        options = {"warmup": 40, "batch_size": 3, "updates_per_step": updates_per_step}
        options["overlap"] = overlap
        train_off_policy(
            run, source, run.open_buffer(1000, start_from), learner, explorer, **options
        )
    return learner.calls


def test_steps_updates_logs_and_evaluations_are_counted(tmp_path):
    calls = fake_run(tmp_path, steps=120, updates_per_step=0.25, eval_every=50, log_every=40)
    assert calls == [(40, 2, 3), (60, 3, 3), (80, 2, 3), (100, 3, 3)]
    assert len(tdrl.EpisodicBuffer.open(tmp_path)) == 60
    rows = metrics(tmp_path)
    assert [row["step"] for row in rows] == [40, 60, 80, 100, 120]
    assert [row["step"] for row in rows if "eval/return" in row] == [60, 100, 120]
    assert {row["train/return"] for row in rows} == {rows[-1]["eval/return"]} == {28}


def test_with_overlap_the_same_updates_are_made_before_their_batch_is_stored(tmp_path):
    calls = fake_run(tmp_path, steps=120, updates_per_step=0.25, overlap=True)
    assert calls[1::2] == [(40, 2, 3), (60, 3, 3), (80, 2, 3), (100, 3, 3)]
    assert calls[::2] == [(20, 20), (30, 30), (40, 40), (50, 50)]


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("g++"), reason="no C++ compiler")
def test_a_run_is_the_same_whether_the_learner_or_the_collector_is_ahead(tmp_path, monkeypatch):
    settings = {"env": "tests.toys:CostlyReach", "cost_limit": 1, "learner": "compiled"}
    settings |= {"steps": 400, "warmup": 40, "multiplier_period": 20}
    collect, play, threads = Run.collect, Series._play, set()

    def late_collect(*arguments):
        time.sleep(0.02)
        return collect(*arguments)

    def late_play(*arguments):
        threads.add(threading.current_thread())
        time.sleep(0.02 * (threading.current_thread() is not threading.main_thread()))
        play(*arguments)

    monkeypatch.setattr("tdrl.tracing.series.cores", lambda: 2)
    monkeypatch.setattr(Run, "collect", late_collect)
    first = small_run("sac-lag", tmp_path / "first", **settings)
    monkeypatch.setattr(Run, "collect", collect)
    monkeypatch.setattr(Series, "_play", late_play)
    assert differences(first, small_run("sac-lag", tmp_path / "second", **settings)) == []
    assert len(threads) == 2
    monkeypatch.setattr("tdrl.tracing.series.cores", lambda: 1)
    assert differences(first, small_run("sac-lag", tmp_path / "third", **settings)) == []
    assert len(threads) == 2


@pytest.mark.parametrize(
    ("algorithm", "env"), [("sac", "Pendulum-v1"), ("ppo", "Pendulum-v1"), ("ppo", "CartPole-v1")]
)
def test_compiled_acting_equals_plain_acting_and_follows_the_weights(algorithm, env):
    env = tdrl.make_env(env, num_envs=3)
    config = small_config(algorithm).resolved(env.spaces)
    plain, start = config.build(env.spaces).explorer, env.reset()
    compiled = Explorer(plain.policy, plain.strategy)
    compiled.use_compiler()
    for seed in range(3):
        outputs = []
        for explorer in (plain, compiled):
            torch.manual_seed(seed)
            outputs.append(explorer(start.clone()).to_dict())
        torch.testing.assert_close(*outputs)
        plain.policy.observe(env.rollout(5))
        for weight in plain.parameters():
            weight.data += 0.1 * torch.randn_like(weight)


def test_reused_data_counts_towards_warm_up(tmp_path):
    assert fake_run(tmp_path / "a", steps=20, eval_every=0) == []
    assert [call[0] for call in fake_run(tmp_path / "b", tmp_path / "a", steps=60)] == [20, 40]
    assert "eval/return" in metrics(tmp_path / "a")[-1]


def constant_policy(batch):
    return batch.set("action", torch.zeros(*batch.shape, 1))


def test_evaluation_does_not_favour_short_episodes():
    env = tdrl.make_env(toys.counters(2, 50), num_envs=2)
    assert evaluate(env, constant_policy, episodes=10)["length"] == 26


@pytest.mark.parametrize(
    ("terminated", "expected"),
    # Rewards 1 to 4, discount 0.5. Past a time limit the critic's 16 stands in for the rest.
    [(True, np.mean([3.25, 4.5, 5, 4])), (False, np.mean([3.25 + 1, 4.5 + 2]))],
)
def test_the_value_diagnostic_by_hand(terminated, expected):
    env = tdrl.make_env(toys.counters(4, terminated=terminated), num_envs=1)
    results = evaluate(env, constant_policy, 1, lambda o, a: torch.full([len(o)], 16.0), 0.5)
    assert (results["value_estimate"], results["value_monte_carlo"]) == (16, expected)


@pytest.mark.parametrize(
    ("env", "low", "high"), [("Constant", 9.5, 10.5), ("constant_terminating", 3.0, 4.1)]
)
def test_the_critic_bootstraps_through_time_limits_only(tmp_path, env, low, high):
    # With the state never changing, terminating one step in five has the fixed point 3.57.
    settings = {"steps": 1000, "warmup": 100, "discount": 0.9, "polyak": 0.2, "lr": 0.01}
    settings |= {"temperature": 0, "tune_temperature": False, "lr_schedule": "linear"}
    small_run("sac", tmp_path, env=f"tests.toys:{env}", **settings)
    assert low < metrics(tmp_path)[-1]["eval/value_estimate"] < high


REACH = {"env": "tests.toys:Reach", "steps": 200, "warmup": 100}


@pytest.fixture(scope="module")
def reach_run(tmp_path_factory):
    return small_run("sac", tmp_path_factory.mktemp("reach"), **REACH)


def test_a_run_records_its_settings(reach_run):
    config = json.loads((reach_run / "config.json").read_text())
    assert (config["algorithm"], config["target_entropy"], config["action_repeat"]) == (
        "sac",
        -0.5,
        1,
    )
    assert config["packages"]["torch"].startswith(torch.__version__.split("+")[0])
    assert (reach_run / "curves.png").read_bytes().startswith(b"\x89PNG")


def test_evaluating_and_checkpointing_do_not_change_the_training(reach_run, tmp_path):
    small_run("sac", tmp_path / "busy", **REACH, eval_every=20, checkpoint_every=20)
    assert all(key[0] == "evaluation" for key in differences(reach_run, tmp_path / "busy"))
    assert differences(reach_run, small_run("sac", tmp_path / "other", **REACH, seed=1))


def test_evaluation_has_its_own_random_stream(tmp_path):
    starts = []
    for seed in (0, 1):
        with Run(RunConfig(env="Pendulum-v1", seed=seed, run_dir=tmp_path)) as run:
            for env in (run.make_env(), run.setup.envs.evaluation):
                starts += env.reset()["observation"].tolist()
    assert len(set(map(tuple, starts))) == 2 * (4 + 10)


@pytest.mark.slow
def test_a_moved_policy_acts_the_same_in_a_new_process(reach_run, tmp_path):
    policy, observation = tdrl.load_policy(reach_run), np.array([1000.5])
    assert policy.module.normalizer.mean.item() == pytest.approx(1000, abs=1)
    assert toys.Reach.action_space.contains(policy.act(observation))
    assert policy.act(np.stack([observation] * 3)).shape == (3, 2)
    shutil.copy(reach_run / "policy.safetensors", tmp_path)
    script = "import tdrl; print(tdrl.load_policy('.').act([1000.5]).tolist())"
    assert python("-c", script, cwd=tmp_path) == (f"{policy.act(observation).tolist()}\n", "")


def test_another_algorithm_reuses_exactly_the_rows(reach_run, tmp_path):
    before, earlier = fingerprint(reach_run), tdrl.EpisodicBuffer.open(reach_run)
    settings = {
        "env": REACH["env"],
        "priority_alpha": 0.6,
        "n_step": 3,
        "discount": 0.9,
        "capacity": 500,
    }
    small_run("td3", tmp_path / "b", buffer=reach_run, steps=40, warmup=200, **settings)
    later = tdrl.EpisodicBuffer.open(tmp_path / "b")
    assert len(later) == 240
    assert same(earlier[:].exclude(("next", "truncated"), ("next", "done")), later[:200])
    assert later.episodes().ids[len(earlier.episodes())] > earlier.episodes().ids.max()
    assert "train/loss_qvalue" in metrics(tmp_path / "b")[0]

    with pytest.raises(tdrl.TdrlError, match=r"data of tests\.toys:Reach, not of Pendulum-v1"):
        small_run("sac", tmp_path / "c", env="Pendulum-v1", buffer=reach_run)
    assert not (tmp_path / "c").exists()
    assert fingerprint(reach_run) == before


def test_data_of_another_shape_is_refused_even_without_a_name(reach_run, tmp_path):
    with tdrl.EpisodicBuffer(tmp_path / "unnamed") as buffer:
        buffer.add_episode(tdrl.EpisodicBuffer.open(reach_run).episodes()[0])
    with pytest.raises(tdrl.TdrlError, match="another env's data"):
        small_run("sac", tmp_path / "run", env="Pendulum-v1", buffer=buffer.path)


@pytest.fixture
def glitch(tmp_path, monkeypatch):
    monkeypatch.setenv("TOY_GLITCH", str(tmp_path / "glitch"))
    return tmp_path / "glitch"


GLITCH = {"env": "tests.toys:Glitch", "steps": 300, "warmup": 100, "checkpoint_every": 100}


@pytest.mark.slow
@pytest.mark.parametrize("field", ["observation", "reward"])
def test_nan_from_the_env_is_reported_never_stored_and_resumable(tmp_path, glitch, field):
    glitch.write_text(field)
    with pytest.raises(EnvError, match=rf"at step 180\..* step 2 of episode 6: its {field}.* nan"):
        small_run("sac", tmp_path / "run", **GLITCH)
    assert len(tdrl.EpisodicBuffer.open(tmp_path / "run")) == 180
    glitch.unlink()
    buffer = tdrl.EpisodicBuffer.open(resume("sac", tmp_path / "run"))
    assert len(buffer) == 300
    assert buffer[:].isfinite().all() and buffer.episodes().lengths.max() == 8


@pytest.mark.slow
def test_a_diverged_run_names_step_and_term_and_keeps_its_checkpoint(tmp_path, glitch):
    glitch.write_text("huge")
    settings = GLITCH | {"checkpoint_every": 120, "scale_rewards": False}
    with pytest.raises(DivergedError, match=r"(?s)at step 200\. loss_qvalue became inf.*step 120"):
        small_run("sac", tmp_path / "run", **settings)
    assert np.isfinite(tdrl.load_policy(tmp_path / "run").act([1000.0])).all()
    glitch.unlink()
    resume("sac", tmp_path / "run")
    assert differences(tmp_path / "run", small_run("sac", tmp_path / "clean", **settings)) == []
