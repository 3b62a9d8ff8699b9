"""Runs that commit 271892d stored (see store_runs.py) resume, evaluate and export as they did."""

import json
import runpy
import shutil
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

from tdrl import Result, load_policy
from tdrl.cli import main
from tests.helpers import ROOT, metrics, small_flags, small_run
from tests.released.store_runs import RESUMED_TO, action

V1 = ROOT / "tests" / "stored" / "v1"
EXPECTED = json.loads((V1 / "trained" / "expected.json").read_text())


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    shutil.copytree(V1 / "trained", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(ROOT)


def run_recipe(monkeypatch, name, *flags):
    path = str(V1 / "recipes" / f"{name}.py")
    monkeypatch.setattr(sys, "argv", [path, *flags])
    runpy.run_path(path, run_name="__main__")


def assert_ends_as_it_did(name):
    """The tolerance is for another processor's rounding."""
    last, expected = metrics(name)[-1], EXPECTED[name]
    assert {key: last[key] for key in expected["resumed"]} == pytest.approx(
        expected["resumed"], rel=2e-3, abs=2e-4
    )
    acts = expected["resumed_action"]
    if name == "sac-lag":  # its observation never varied, and so no longer has an effect
        acts = [expected["resumed"][f"eval/cost_{i}"] / 10 for i in range(2)]
    assert action(name) == pytest.approx(acts, abs=2e-4)


@pytest.mark.parametrize("name", ["sac", "ppo", "mbpo", "sac-lag", "dqn"])
def test_a_run_resumes(name):
    main(
        ["train", "--resume", name, "--steps", str(RESUMED_TO), "--env", Result(name).config["env"]]
    )
    assert_ends_as_it_did(name)


def test_a_recipes_run_resumes_with_that_recipe(monkeypatch):
    run_recipe(monkeypatch, "sac_dmc", "--resume", "recipe", "--steps", str(RESUMED_TO))
    assert_ends_as_it_did("recipe")


def test_a_group_resumes():
    main(["train", "--resume", "group", "--steps", str(RESUMED_TO)])
    for seed in (0, 1):
        assert_ends_as_it_did(f"group/Pendulum-v1_seed{seed}")


@pytest.mark.parametrize("name", EXPECTED)
def test_a_run_acts_and_evaluates(name, capsys):
    assert action(name) == pytest.approx(EXPECTED[name]["action"], abs=1e-5)
    main(["eval", name, "--episodes", "2", "--env", Result(name).config["env"]])
    assert "return" in capsys.readouterr().out


@pytest.mark.parametrize("name", ["sac", "ppo", "dqn"])
def test_a_run_exports(name):
    main(["export", name])
    session = onnxruntime.InferenceSession(f"{name}/policy.onnx")
    size = load_policy(name).spaces.observation_size
    inputs = {"observation": np.full((1, size), 0.25, np.float32)}
    if name == "dqn":
        inputs |= {"state": np.ones((1, 4), np.float32), "is_init": np.ones(1, bool)}
    assert session.run(None, inputs)[0][0].tolist() == pytest.approx(
        EXPECTED[name]["action"], abs=1e-5
    )


def test_all_are_reported_under_their_algorithms_names():
    main(["report", ".", "-o", "report.md"])
    lines = Path("report.md").read_text().splitlines()
    rows = [line.split(" | ")[1:3] for line in lines if line.startswith("| ")][1:]
    assert ["td3", "2"] in rows and ["sac-lag", "1"] in rows


@pytest.mark.parametrize("name", sorted(path.stem for path in V1.glob("recipes/*.py")))
def test_a_released_recipe_runs_unchanged(monkeypatch, name):
    settings = {"steps": 50, "max_episode_steps": 20, "learner": "eager", "run_dir": "run"}
    settings |= {"workers": 0, "num_envs": 4, "steps_per_batch": 5, "eval_episodes": 1}
    if "safety" in name:
        settings["env"] = "tests.toys:Spend"
    if "offline" in name or "reuse" in name:
        settings["buffer"] = small_run("sac", "earlier", steps=40, max_episode_steps=20)
    if name.startswith(("ppo", "a2c", "trpo")):
        settings |= {"num_envs": 2, "steps_per_batch": 16}
    elif "offline" not in name:
        settings |= {"warmup": 40, "updates_per_step": 0.5}
    if name == "mbpo_gym":
        settings |= {"model_hidden": 8, "model_max_updates": 10, "rollouts": 50}
    flags, run = small_flags(**settings), "run"
    if name == "custom_loop":
        flags = ["--steps", "100", "--warmup", "90", "--run-dir", "run"]
    elif name == "custom_optuna_search":
        flags, run = ["--steps", "40", "--trials", "1", "--run-dir", "run"], "run/trial0"
    run_recipe(monkeypatch, name, *flags)
    assert name == "custom_loop" or any("loss" in key for row in metrics(run) for key in row)
    assert all(weights.isfinite().all() for weights in load_policy(run).parameters())
