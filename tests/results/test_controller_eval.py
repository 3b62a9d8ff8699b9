"""`tdrl eval --controller` and `--sweep`."""

import json

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete
from scipy import stats

from tdrl import Result, load_policy
from tdrl.cli import main
from tdrl.errors import TdrlError
from tdrl.results import Comparison, compare
from tdrl.results.robustness import plot_sweep
from tdrl.results.statistics import Estimate
from tests.controlled import Tank, own_loop
from tests.helpers import small_run

ENV, PI = "tests.controlled:Tank", "tests.controlled:PI"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    settings = {"env": ENV, "steps": 40, "warmup": 40, "action_repeat": 1, "learner": "eager"}
    return small_run("td3", tmp_path_factory.mktemp("run"), **settings)


def test_the_difference_is_paired_by_seed_though_episodes_end_at_other_times(run):
    seeds = []

    class Noting(Tank):
        def reset(self, *, seed=None, options=None):
            seeds.append(seed)
            return super().reset(seed=seed)

    result = compare(Result(run), PI, 13, env=Noting, env_kwargs={"brim": 0.2})
    assert len(set(seeds)) == 13 and sorted(seeds[:13]) == sorted(seeds[13:])
    policy = load_policy(run)
    ours = [own_loop(policy.act, seed, brim=0.2)[1] for seed in seeds[:13]]
    theirs = [own_loop(Tank.controller(), seed, brim=0.2)[1] for seed in seeds[:13]]
    wanted = np.mean(ours) - np.mean(theirs), *stats.ttest_rel(ours, theirs).confidence_interval()
    assert result.difference["return"] == pytest.approx(wanted, abs=1e-3)
    assert result.policy["length"].low < result.policy["length"].high
    assert "success" in result.difference


def test_the_table_and_the_verdict(run, capsys):
    main(["eval", str(run), "--controller", PI])
    title, header, returns, *_, verdict = capsys.readouterr().out.splitlines()
    assert header.split() == ["policy", "controller", "difference"] and returns.count("(") == 3
    assert "over 100 episodes" in title
    assert verdict == "The controller has the higher return."


def test_a_controller_plays_alone_with_discrete_actions():
    def balance(observation):
        return int(observation[2] + observation[3] > 0)

    result = compare(None, balance, 2, env="CartPole-v1", max_episode_steps=60)
    assert result.controller["return"].value == 60 and not (result.policy or result.difference)


def test_a_controllers_choices_are_checked_and_its_numbers_clipped():
    class Pump(Tank):
        action_space = Dict(valve=Box(-5, 5, (1,)), pump=Discrete(2, start=1))

        def step(self, action):
            assert self.action_space.contains(action)
            return super().step(action["valve"])

    def played(action, env=Pump):
        return compare(None, lambda _: action, 1, env=env).controller["return"]

    assert played({"valve": [50], "pump": 2}) == played({"valve": [5], "pump": 1})
    for wrong in ({"valve": [np.nan], "pump": 1}, {"valve": [0], "pump": 0}, {"valve": [0]}):
        with pytest.raises(TdrlError, match="The controller's action is"):
            played(wrong)
    for wrong in (2, np.nan, [0, 1]):
        with pytest.raises(TdrlError, match="The controller's action is"):
            played(wrong, "CartPole-v1")


def test_a_sweep_plays_each_value_and_plots_them(run, tmp_path, capsys):
    flags = ["--sweep", "leak=0,", "2", "--episodes=3", "-o", str(tmp_path / "a" / "leak.svg")]
    main(["eval", str(run), "--controller", PI, "--json", *flags])
    lines = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert [line["sweep"] for line in lines] == [{"leak": 0}, {"leak": 2}]
    alone = compare(None, PI, 3, env=ENV, env_kwargs={"leak": 2}).controller["return"]
    assert lines[1]["controller"]["return"] == alone._asdict() != lines[0]["controller"]["return"]
    assert "the policy less the controller" in (tmp_path / "a" / "leak.svg").read_text()


def test_a_sweep_s_plot_shows_no_folder_of_the_machine(tmp_path):
    result = Comparison({"return": Estimate(1.0)}, {}, {}, episodes=1)
    sweeps = {"/home/ann/runs/oven": [("/home/ann/loads/winter.csv", result)]}
    (axes,) = plot_sweep(sweeps, "load", tmp_path / "sweep.png").axes
    assert axes.get_title().endswith("/oven")
    assert "home" not in axes.get_title() + axes.get_xticklabels()[0].get_text()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "Give a RUN"),
        (["--controller", PI], "Give a RUN"),
        (["--controller", PI, "--env", ENV, "--best"], "of a run's policy"),
        (["--controller", "tests.controlled:with_global", "--env", ENV], "global variable"),
        (["RUN", "-o", "a.png"], "plot of --sweep"),
        (["RUN", "--sweep", "leak=1", "brim=2"], "one argument"),
        (["RUN", "--sweep", "leek=1,2"], "leek"),
        (["RUN", "--sweep", "leak=1,2", "--env-kwargs", "leak=3"], "both in --sweep"),
    ],
)
def test_refusals(flags, message, run, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit):
        main(["eval", *(str(run) if flag == "RUN" else flag for flag in flags)])
    assert message in capsys.readouterr().err
