"""The recipes and the guides of commit 2b27602 run unchanged."""

import runpy
import shutil
import sys
from pathlib import Path

import pytest

from tdrl import EpisodicBuffer, Result, load_policy
from tdrl.cli import main
from tests.helpers import metrics, small_flags, small_run
from tests.released.store_runs import STORED

V2 = STORED / "v2"
BRIEF = {"steps": 50, "max_episode_steps": 20, "learner": "eager", "run_dir": "run"}
BRIEF |= {"workers": 0, "num_envs": 4, "steps_per_batch": 5, "eval_episodes": 1}
REPLAY = {"warmup": 40, "updates_per_step": 0.5}


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    yield
    sys.modules.pop("myopic", None)


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(path.stem for path in V2.glob("recipes/*.py")))
def test_a_recipe_trains(monkeypatch, name):
    flags, run = small_flags(**BRIEF, **REPLAY), "run"
    if name == "ppo_mujoco_robot":
        flags = small_flags(**BRIEF | {"num_envs": 2, "steps_per_batch": 16, "capacity": "1M"})
    elif name == "custom_buffer_reuse":
        flags += ["--buffer", str(small_run("sac", "earlier", steps=40, max_episode_steps=20))]
    elif name == "custom_algorithm":
        flags += ["--critic-hidden", "8"]
    elif name == "custom_loop":
        flags = ["--steps", "100", "--warmup", "90", "--run-dir", "run"]
    elif name == "custom_optuna_search":
        flags, run = ["--steps", "40", "--trials", "1", "--run-dir", "run"], "run/trial0"
    monkeypatch.setattr(sys, "argv", [str(V2 / "recipes" / f"{name}.py"), *flags])
    runpy.run_path(sys.argv[0], run_name="__main__")
    assert name == "custom_loop" or any("loss" in key for row in metrics(run) for key in row)
    assert all(weights.isfinite().all() for weights in load_policy(run).parameters())


def test_the_guide_to_composing():
    names = runpy.run_path(str(V2 / "guide" / "composing.py"), run_name="__main__")
    runs = {Result(path).config["algorithm"]: Result(path) for path in Path().glob("runs/*")}
    assert len(list(Path().glob("runs/*/policy.safetensors"))) == 5
    assert runs["gentle-td3"].last("train/action_size") > 0
    assert 20 <= names["result"].step < 400 and list(Path().glob("logs/trial/scalars/train/*"))
    assert names["learner"].mode == "compiled" and names["greedy"].eps < 0.2
    assert EpisodicBuffer.open("data").episodes().lengths.tolist() == [200, 200]


def test_the_guides_own_algorithm():
    shutil.copy(V2 / "guide" / "myopic.py", ".")
    command = "train myopic:MyopicConfig --env Pendulum-v1 --preset hasty --horizon 10"
    main([*command.split(), *small_flags(**BRIEF, **REPLAY)])
    config = Result("run").config
    assert (config["algorithm"], config["lr"], config["horizon"]) == ("myopic", 3e-3, 10)
    assert Result("run").last("train/loss_qvalue") > 0
