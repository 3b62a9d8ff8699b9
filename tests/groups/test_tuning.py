"""A search finds a setting that matters, and claims nothing where none does."""

import json
import os
import signal
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box

import tdrl
from tdrl.algorithms import ALGORITHMS, SACConfig
from tdrl.cli import main
from tdrl.cli.flags import OF_A_SEARCH
from tdrl.cli.settings import read_settings
from tdrl.config.settings import Search, marks
from tdrl.groups.search.advisor import Advisor, Trial
from tdrl.groups.search.verdict import Tuned, judge, write_best
from tests.distributed import wait_until
from tests.groups.tiny import FLAGS, TINY, refusal, stored
from tests.helpers import small_flags
from tests.leftovers import forked


class Weather(gymnasium.Env):
    """Its reward is luck, and with `pull` also the action."""

    observation_space, action_space, num_costs = Box(-1, 1, (1,)), Box(-1, 1, (1,)), 0

    def __init__(self, pull=0.0):
        self.pull = pull

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.t += 1
        reward = self.np_random.normal() + self.pull * float(action[0])
        return np.zeros(1, np.float32), reward, False, self.t >= 8, {}


WEATHER = TINY | {"env": f"{__name__}:Weather", "run_dir": "search", "jobs": 2}


@pytest.mark.slow
def test_where_settings_do_not_matter_there_is_no_gain_even_after_a_kill(capsys):
    words = ["tune", "sac", *small_flags(**WEATHER), "--trials", "4", "--seeds", "3"]
    with forked(lambda: main(words), Path.cwd()) as command:
        wait_until(Path("search/trial3").exists, 120)
        os.kill(command.pid, signal.SIGKILL)
    before = stored("search")["runs"]
    main(words)
    assert "No gain. On 3 fresh seeds" in capsys.readouterr().out
    after = stored("search")
    assert list(after["runs"].items())[:4] == list(before.items())
    assert after["search"]["ended"].keys() == after["runs"].keys()
    assert {"action_repeat", "discount", "lr", "final_entropy"} <= after["sweep"].keys()
    assert "hidden" not in after["sweep"]  # it was given
    best = read_settings(SACConfig, ["--config", "search/best.toml"])
    assert best["steps"] == 40 and not best.keys() & after["sweep"].keys()
    assert not [*Path("search").glob("*/buffer"), *Path("search").rglob("*.pkl")]

    main(["tune", "--resume", "search"])
    assert stored("search")["runs"] == after["runs"]
    assert "tdrl tune --resume" in refusal(capsys, "train", "--resume", "search")


@pytest.mark.slow
def test_a_setting_that_matters_is_found_and_measured_on_seeds_of_its_own():
    settings = WEATHER | {"warmup": 8, "env_kwargs": {"pull": 9}, "preset": "paper", "steps": 60}
    tuned = tdrl.tune("td3", **settings, space={"lr": [0.05]}, trials=5, seeds=6)
    assert tuned.settings == {"lr": 0.05} and tuned.gain.low > 0
    finals = [
        [tdrl.Result(f"search/{n}") for n in pair] for pair in stored("search")["search"]["final"]
    ]
    assert [run.config["seed"] for run, _ in finals] == [1, 2, 3, 4, 5, 6]
    gain = np.mean([ours.eval_return - theirs.eval_return for ours, theirs in finals])
    assert tuned.gain.value == pytest.approx(gain)
    main(["train", "--config", str(tuned.path), "--seed", "1", "--run-dir", "again", "--no-video"])
    assert tdrl.Result("again").eval_return == finals[0][0].eval_return


@pytest.mark.slow
def test_the_playoff_halves_the_finalists_and_the_last_one_plays_the_final(monkeypatch):
    monkeypatch.setattr("tdrl.groups.search.stages._FEWEST_FINALISTS", 3)
    monkeypatch.setattr(Advisor, "should_prune", lambda *_: False)
    settings = WEATHER | {"warmup": 8, "env_kwargs": {"pull": 9}, "preset": "paper", "steps": 30}
    tdrl.tune("td3", **settings, space={"lr": [0.002, 0.01, 0.05]}, trials=4, seeds=2)
    search = stored("search")["search"]
    returns = {
        trial: [tdrl.Result(f"search/{name}").eval_return for name in (trial, *runs)]
        for trial, runs in search["playoff"].items()
    }
    out, *left = sorted(returns, key=lambda trial: np.mean(returns[trial][:3]))
    assert [len(returns[trial]) for trial in (out, *left)] == [3, 5, 5]
    winner = max(left, key=lambda trial: np.mean(returns[trial]))
    assert search["final"][0] == [f"final_{winner}_seed5", "final_trial0_seed5"]


@pytest.mark.slow
def test_a_failed_run_of_the_final_is_tried_again(monkeypatch):
    def fail_in_the_final(self, run):
        if run.path.name == "final_trial1_seed1" and run.step > 20:
            raise OSError("The node has gone.")

    settings = WEATHER | {"space": {"lr": [0.05]}, "trials": 2, "seeds": 2, "checkpoint_every": 10}
    with monkeypatch.context() as patch:
        patch.setattr("tdrl.training.kept.CheckpointKeeper.on_step", fail_in_the_final)
        assert "has failed on a fresh seed" in tdrl.tune("sac", **settings).summary
    assert "On 2 fresh seeds" in tdrl.tune("sac", **settings).summary
    assert not [*Path("search").glob("*/buffer")]


class Own(SACConfig):
    pass


def test_best_toml_names_an_outside_algorithm_and_keeps_what_was_given(capsys, monkeypatch):
    found = Tuned(Path("best.toml"), {"lr": 0.5}, None, "")
    monkeypatch.setattr("tdrl.groups.search.stages.Stages.run", lambda self: self._save() or found)
    tdrl.tune(Own, **WEATHER, threads=2, seed=7, space={"lr": [0.5]})
    assert f"train {__name__}:Own --config" in refusal(capsys, "train", "--config", "best.toml")
    assert f"tune {__name__}:Own --resume" in refusal(capsys, "tune", "--resume", "search")
    given = {name: value for name, value in TINY.items() if name != "video"}
    assert read_settings(Own, ["--config", "best.toml"]) == given | {
        **{"env": (WEATHER["env"],), "threads": 2, "lr": 0.5}
    }


def test_a_budget_that_is_too_small_for_a_result_is_not_overrun(capsys):
    words = ["tune", "sac", *small_flags(**WEATHER | {"jobs": 1}), "--space", "lr=1", "--minutes"]
    assert "Go on with --minutes" in refusal(capsys, *words, "0.00001")
    assert list(stored("search")["runs"]) == ["trial0"]


def test_the_interval_is_students_on_the_differences():
    pairs = [(12.0, 10.0), (23.0, 20.0), (34.0, 30.0)]
    tuned = judge(Path(), {"lr": 1}, pairs)
    assert tuned.gain == pytest.approx((3, 3 - 4.3027 / 3**0.5, 3 + 4.3027 / 3**0.5), abs=1e-3)
    assert tuned.settings == {"lr": 1}
    likely = judge(Path(), {"lr": 1}, [(11.0, 10.0), *pairs[1:]])  # t is 3.02, against 1.89
    assert likely.settings == {"lr": 1} and likely.summary.startswith("No clear gain.")
    assert judge(Path(), {"lr": 1}, [(9.0, 10.0), *pairs[1:]]).settings == {}  # t is 1.31
    assert judge(Path(), {"lr": 1}, [(100 + 1e-5, 100.0)] * 3).settings == {}


def test_the_advisor_tries_each_combination_once_and_closes_in_on_the_best():
    advisor = Advisor({"a": list(range(8)), "b": list(range(8))}, {"a": 0, "b": 0}, seed=0)
    trials = [Trial({}, {}, -8.0, True)]
    while changes := advisor.suggest(trials) if len(trials) < 20 else None:
        score = -abs(changes.get("a", 0) - 6.0) - abs(changes.get("b", 0) - 2)
        trials.append(Trial(changes, {}, score, True))
    assert len({json.dumps(trial.changes) for trial in trials}) == 20
    assert np.mean([trial.score for trial in trials[10:]]) > -3  # by chance: -5.1
    small = Advisor({"a": ["x", "y"]}, {"a": "x"}, seed=0)
    assert small.suggest([Trial({}, {}), Trial({"a": "y"}, {})]) is None


def test_when_tpe_only_repeats_itself_the_best_trials_neighbours_come_next(monkeypatch):
    monkeypatch.setattr("tdrl.groups.search.advisor._ATTEMPTS", 0)
    monkeypatch.setattr(Advisor, "_opening", lambda _: ())
    advisor = Advisor({"a": [0, 1, 2, 3, 4], "b": ["x", "y", "z"]}, {"a": 0, "b": "x"}, seed=0)
    trials = [Trial({}, {}, 1.0, True), Trial({"a": 3, "b": "z"}, {}, 2.0, True)]
    while changes := advisor.suggest(trials):
        trials.append(Trial(changes, {}))
    points = [(trial.changes.get("a", 0), trial.changes.get("b", "x")) for trial in trials]
    assert points[2:7] == [(2, "z"), (4, "z"), (3, "x"), (3, "y"), (1, "x")]
    assert len(set(points)) == len(points) == 15


def test_a_trial_is_pruned_behind_the_median_but_not_at_its_first_evaluation():
    advisor = Advisor({"a": [0, 1, 2, 3]}, {"a": 0}, seed=0)
    done = [Trial({"a": a}, {1: a, 2: 10.0 * a}, 10.0 * a, True) for a in range(3)]
    seen = [{1: -5}, {1: -5, 2: 9}, {1: -5, 2: 11}]
    assert [advisor.should_prune(Trial({"a": 3}, r), done) for r in seen] == [False, True, False]
    assert advisor.should_prune(Trial({"a": 3}, seen[-1]), done, is_slow=True)


def test_best_toml_reads_back_as_it_was_meant():
    shared = {"env_kwargs": {"a": None, "b": 'x"\n', "token": "<secret>"}, "init": "é \\ 😀"}
    found = {"hidden": [8, 8], "final_entropy": None, "lr": 1e-5, "her": True}
    write_best(Tuned(Path("best.toml"), found, None, "A gain."), shared)
    given = read_settings(SACConfig, ["--config", "best.toml"])
    assert "give env_kwargs.token." in Path("best.toml").read_text()
    del shared["env_kwargs"]["token"]
    assert given == shared | found | {"hidden": (8, 8)}


def test_a_range_becomes_nine_values():
    words = ["--space", "lr=1e-4..1", "n_step=1..3", "discount=0.9..0.98"]
    space = read_settings(SACConfig, words, of_command=OF_A_SEARCH)["space"]
    assert space["lr"][::2] == [1e-4, 1e-3, 1e-2, 0.1, 1] and {*space["n_step"]} == {1, 2, 3}
    assert space["discount"][:3] == [0.9, 0.91, 0.92]


def test_every_algorithm_declares_a_space():
    assert all(len(marks(kind, Search)) >= 4 for kind in ALGORITHMS.values())


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("--space seed=1,2", "change what is scored"),
        ("--space lr=1,-1", "--lr must be above 0"),
        ("--space lr=1..0", "lower number first"),
        ("--sweep lr=1,2", "--space"),
        ("--minutes 0", "above 0"),
        ("--minutes 10m", "not 10m"),
        ("--eval-episodes 0", "by evaluation"),
        ("--stop-at-return 3", "Leave --stop-at-return out"),
        ("--space stop_at_return=1,2", "change what is scored"),
        ("--env Pendulum-v1", "one env"),
    ],
)
def test_a_search_that_cannot_work_is_refused(capsys, words, cause):
    assert cause in refusal(capsys, "tune", "sac", *FLAGS, "--run-dir", "search", *words.split())
    assert not Path("search").exists()
