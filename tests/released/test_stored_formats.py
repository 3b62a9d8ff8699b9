"""Stored files must keep opening. Add a folder for each format version, and never rewrite one."""

import shutil

import pytest

from tdrl import EpisodicBuffer, load_policy
from tdrl.algorithms import D4PGConfig, TRPOLagConfig
from tdrl.config.settings import values_if_absent
from tdrl.results.experiments import experiments
from tdrl.results.summaries import read_runs
from tests.helpers import ROOT, metrics, resume

V1 = ROOT / "tests" / "stored" / "v1"
V2 = ROOT / "tests" / "stored" / "v2"


def test_a_version_1_policy_acts_as_it_did():
    assert load_policy(V1).act([1000.5]).tolist() == pytest.approx([2.96237, -1.42071], abs=1e-4)


def test_a_version_1_buffer_opens_whole():
    episodes = EpisodicBuffer.open(V1).episodes()
    assert [len(steps) for steps in episodes] == [8] * 4 + [7] * 4
    assert episodes.returns.sum() == pytest.approx(-69.45877)


def test_a_version_1_checkpoint_resumes(tmp_path):
    run_dir = resume(
        "d4pg", shutil.copytree(V1, tmp_path / "run"), steps=80, env="tests.toys:Reach"
    )
    assert [row["step"] for row in metrics(run_dir)] == [60, 80]
    assert EpisodicBuffer.open(run_dir).episodes().lengths.tolist() == [8] * 8 + [4] * 4


def test_a_version_1_summary_opens():
    (run,) = read_runs([V1 / "summary.jsonl"])
    assert (run.config["env"], run.step) == ("acrobot-swingup", 100_000)
    assert run.eval_return == pytest.approx(37.7, abs=0.05)
    assert [each.label for each in experiments([run])] == ["sac"]


def test_a_version_2_buffer_opens_whole():
    buffer = EpisodicBuffer.open(V2 / "trained" / "buffer")
    assert [len(steps) for steps in buffer.episodes()] == [20, 20, 10, 10] * 2
    assert buffer[:]["next", "reward"].sum() == pytest.approx(-887.27104)
    assert (buffer.origin.env, buffer.origin.max_episode_steps) == ("Pendulum-v1", 20)


def test_a_summary_of_version_2_runs_opens():
    runs = read_runs([V2 / "summary.jsonl"])
    assert [run.eval_return for run in runs] == pytest.approx([-177.1, -142.8, -178.1], abs=0.05)
    assert {each.label: len(each.runs) for each in experiments(runs)} == {"td3": 2, "myopic": 1}


def test_a_setting_that_a_stored_run_lacks_has_the_value_that_it_was_trained_with():
    assert TRPOLagConfig().anneal_kl and not values_if_absent(TRPOLagConfig)["anneal_kl"]
    assert D4PGConfig().overlap and not D4PGConfig.from_run(V1, env="tests.toys:Reach").overlap
