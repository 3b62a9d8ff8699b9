"""The user chooses the range of unbounded actions."""

import json

import numpy as np
import pytest
from gymnasium.spaces import Box

from tdrl import EpisodicBuffer, Result, TdrlError, load_policy
from tdrl.cli import main
from tdrl.results import evaluate_run
from tests.helpers import differences, resume, small_flags, small_run
from tests.toys import Drift

BRIEF = {"env": f"{__name__}:Open", "steps": 64, "warmup": 32, "num_envs": 2, "learner": "eager"}


class Open(Drift):
    action_space = Box(np.float32([-np.inf, 5]), np.float32([np.inf, np.inf]))


def range_of(run):
    bounds = load_policy(run).module.actor.bounds
    return [bounds.low.tolist(), bounds.high.tolist()]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "--action-low -1 --action-high 1"),
        ({"action_high": 9}, "unbounded"),
        ({"action_low": 0, "action_high": 9}, "within the env's bounds"),
        ({"action_low": (0, 5, 5), "action_high": 9}, "each of the env's 2 actions"),
        ({"env": "CartPole-v1", "action_low": 0}, "for continuous actions"),
    ],
)
def test_a_range_that_is_missing_or_does_not_fit_is_refused(settings, message, tmp_path):
    with pytest.raises(TdrlError, match=message):
        small_run("sac", tmp_path, **BRIEF | settings)


def test_the_range_holds_in_training_evaluation_and_later_runs(tmp_path):
    run, wanted = tmp_path / "run", [[-30, 5], [40, 40]]
    flags = ["--action-low", "-30", "5", "--action-high", "40", "--run-dir", str(run)]
    main(["train", "sac", *small_flags(**BRIEF), *flags])
    actions = EpisodicBuffer.open(run)[:]["action"]
    assert actions[:, 0].min() < -15 and actions[:, 1].min() >= 5 and 30 < actions.max() <= 40
    assert range_of(run) == wanted and evaluate_run(Result(run), 1)["length"].value > 0
    assert range_of(small_run("sac", tmp_path / "next", init=run, **BRIEF)) == wanted
    with pytest.raises(TdrlError, match=r"its --action-high is \[40"):
        small_run("sac", tmp_path / "other", init=run, action_high=50, **BRIEF)


def test_a_run_from_before_the_setting_goes_on_in_its_range_of_two(tmp_path):
    settings = BRIEF | {"action_low": (-1, 5), "action_high": (1, 7)}
    whole = small_run("td3", tmp_path / "whole", **settings | {"steps": 128})
    old = small_run("td3", tmp_path / "old", **settings)
    stored = json.loads((old / "config.json").read_text())
    del stored["action_low"], stored["action_high"]
    (old / "config.json").write_text(json.dumps(stored))
    found = differences(whole, resume("td3", old, steps=128))
    assert [key for key in found if key[0] in ("learner", "explorer")] == []
    assert range_of(small_run("td3", tmp_path / "next", init=old, **BRIEF)) == [[-1, 5], [1, 7]]
