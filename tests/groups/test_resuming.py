"""The runs that a stored group has yet to start are like those that it has started."""

import json
import shutil
from pathlib import Path

import pytest

from tdrl import Result
from tdrl.cli import main
from tdrl.results.experiments import experiments
from tdrl.results.runs import find_runs
from tests.helpers import ROOT

STORED = ROOT / "tests" / "stored"
FIRST, SECOND = "group/Pendulum-v1_seed0", "group/Pendulum-v1_seed1"


def edit(path, settings=None, without=(), **entries):
    document = json.loads(Path(path).read_text()) | entries
    if settings:
        document["settings"] |= settings
    Path(path).write_text(json.dumps({k: v for k, v in document.items() if k not in without}))


def half_started(version="v2"):
    shutil.copytree(STORED / version / "trained" / "group", "group")
    shutil.rmtree(SECOND)


def resume_alike(*flags):
    main(["train", "--resume", "group", *flags])
    (experiment,) = experiments(find_runs(["group"]))
    assert len(experiment.scored) == 2
    return Result(SECOND).config


@pytest.mark.parametrize("has_started", [True, False])
def test_a_setting_that_a_new_run_would_refuse_as_idle(has_started):
    half_started()
    edit("group/group.json", {"memory_size": 7})
    edit(f"{FIRST}/config.json", memory_size=7)
    if not has_started:
        shutil.rmtree(FIRST)
    assert resume_alike()["memory_size"] == 7


def test_an_on_policy_group_with_a_warmup():
    half_started()
    shutil.rmtree(FIRST)
    shutil.copytree(STORED / "v2" / "trained" / "ppo", FIRST)
    edit(f"{FIRST}/config.json", warmup=30, capacity=200)
    edit("group/group.json", {"steps_per_batch": 15, "epochs": 2}, algorithm="ppo")
    assert resume_alike()["warmup"] == 30


def test_what_rules_decided_for_the_first_seed_holds_for_the_others():
    half_started()
    edit(f"{FIRST}/config.json", discount=0.5, lr=0.125)
    config = resume_alike("--steps", "80")
    assert [config[name] for name in ("discount", "lr", "steps", "seed")] == [0.5, 0.125, 80, 1]


def test_a_setting_that_is_newer_than_the_group():
    half_started("v1")
    edit(f"{FIRST}/config.json", without={"overlap"})
    assert resume_alike()["overlap"] is False


def test_a_started_run_cannot_choose_code_for_the_others(capsys):
    half_started()
    edit(f"{FIRST}/config.json", eval_env="tests.toys:Unheard")
    with pytest.raises(SystemExit):
        main(["train", "--resume", "group"])
    assert "--eval-env tests.toys:Unheard" in capsys.readouterr().err
    assert not Path(SECOND).exists()


def test_a_group_may_be_given_a_first_time_limit_and_no_other(capsys, no_runs):
    main(["train", "sac", "--env", "Pendulum-v1", "--seeds", "2", "--run-dir", "group"])
    main(["train", "--resume", "group", "--max-episode-steps", "10"])
    with pytest.raises(SystemExit):
        main(["train", "--resume", "group", "--max-episode-steps", "5"])
    assert "cannot change --max-episode-steps" in capsys.readouterr().err


def test_a_group_without_steps_takes_the_default(no_runs):
    main(["train", "ppo", "--env", "CartPole-v1", "--seeds", "2", "--run-dir", "group"])
    assert json.loads(Path("group/group.json").read_text())["settings"]["steps"] == 1_000_000


def test_auto_steps_are_those_that_the_group_has(no_runs):
    flags = ["train", "sac", "--env", "Pendulum-v1", "--seeds", "2", "--steps", "auto"]
    main([*flags, "--run-dir", "group"])
    main([*flags, "--resume", "group"])
    assert json.loads(Path("group/group.json").read_text())["settings"]["steps"] == 100_000
