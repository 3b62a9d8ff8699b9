"""A sweep makes every combination once, and each is the run that its settings give alone."""

import json
import os
import random
import signal
import time
from dataclasses import dataclass
from enum import Enum
from pathlib import Path

import numpy as np
import pytest

import tdrl
from tdrl import Result, TdrlError
from tdrl.algorithms import SACConfig
from tdrl.cli import main
from tdrl.cli.settings import read_settings
from tdrl.groups import starting
from tdrl.groups.axes import folder_name
from tdrl.groups.program import Program
from tests import toys
from tests.groups.tiny import FLAGS, TINY, refusal, stored, without
from tests.helpers import differences, fingerprint, metrics, small_flags
from tests.leftovers import forked

GROUP = ["train", "sac", *FLAGS, "--run-dir", "group"]


def swept(*words):
    return read_settings(SACConfig, list(words))["sweep"]


@pytest.mark.parametrize(
    ("words", "axes"),
    [
        ("lr=1e-3,3e-4 batch-size=1k", {"lr": [1e-3, 3e-4], "batch_size": [1000]}),
        ("lr=1e-3, 3e-4 --sweep lr=1", {"lr": [1e-3, 3e-4, 1.0]}),
        ("hidden=8x8,[4,4],16", {"hidden": [(8, 8), (4, 4), (16,)]}),
        ("recurrent=none,GRU her=yes,false", {"recurrent": [None, "gru"], "her": [True, False]}),
        ("lr=[1e-3,1] hidden=[[4,4],[8]]", {"lr": [1e-3, 1.0], "hidden": [(4, 4), (8,)]}),
        ("hidden=[4,4] g=[1,2]", {"hidden": [(4, 4)], "env_kwargs.g": [[1, 2]]}),
        ("g=9.8,low", {"env_kwargs.g": [9.8, "low"]}),
        ("env_kwargs.lr='a,b',[1,2]", {"env_kwargs.lr": ["a,b", [1, 2]]}),
    ],
)
def test_values_as_people_type_them(words, axes):
    assert swept("--sweep", *words.split()) == axes


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (
            "a.toml",
            "lr = 0.5\n[sweep]\nhidden = [[4], [8, 8]]\nn_step = [1, 2]\nenv_kwargs.g = [1]",
        ),
        ("a.yaml", "lr: 0.5\nsweep:\n  hidden: [4, 8x8]\n  n-step: 1,2\n  g: 1"),
    ],
)
def test_a_config_file_sweeps_and_flags_win(name, text):
    Path(name).write_text(text)
    given = read_settings(SACConfig, ["--config", name, "--n-step", "3", "--sweep", "lr=1,2"])
    axes = {"hidden": [(4,), (8, 8)], "env_kwargs.g": [1], "lr": [1.0, 2.0]}
    assert given == {"n_step": 3, "sweep": axes}


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("--lr 1e-3 3e-4", "--sweep lr=1e-3,3e-4"),
        ("--lr 1e-3,3e-4", "--sweep lr=1e-3,3e-4"),
        ("--n-step 1, 3", "--sweep n_step=1,3"),
        ("--seeds 0 1 2", "--sweep seed=0,1,2"),
        ("--discount 0,99", "not '0,99'.\n"),
        ("--warmup 10,000", "not '10,000'.\n"),
        ("--sweep discont=0.9,0.99", "Did you mean discount?"),
        ("--sweep lr=1,,2", "commas between"),
        ("--sweep n_step=10,000", "without commas"),
        ("--sweep lr=1e-3,-1", "With lr=-1.0: --lr must be above 0"),
        ("--sweep lr=1,2 --lr 3", "--lr varies"),
        ("--sweep seed=1,-1", "from 0 up"),
        ("--sweep run_dir=a,b", "cannot vary"),
        ("--sweep api_token=abc123def,ghi456jkl", "is a secret"),
        ("--sweep gravity=1,2", "gravity"),
        ("--sweep memory_size=64,8", "With memory_size=8: --memory-size 8 has no effect"),
        ("--sweep her=false,true", "With her=True: --her needs an env"),
        ("--sweep steps_per_batch=1,500", "too large for a capacity"),
        ("--sweep lr=1,2 --seeds 6000", "12,000 runs"),
        ("--slurm time=5", "without --launcher slurm"),
    ],
)
def test_what_cannot_work_is_refused_before_anything_is_written(capsys, words, cause):
    assert cause in refusal(capsys, *GROUP, *words.split())
    assert not any(Path().iterdir())


def test_a_toml_sweep_takes_counts_and_capitals_as_the_rest_of_the_file_does():
    text = 'name = "a, 1k, b"\nwarmup = 1k\r\n[sweep]\nSteps = [10k, 1.5M]  # or 2k, 3k\nG = [1]'
    Path("a.toml").write_bytes(text.encode())
    axes = {"steps": [10_000, 1_500_000], "env_kwargs.G": [1]}
    given = read_settings(SACConfig, ["--config", "a.toml"])
    assert given == {"name": "a, 1k, b", "warmup": 1_000, "sweep": axes}


def test_a_list_where_one_value_belongs_points_to_sweeps(capsys):
    Path("a.toml").write_text("lr = [1e-3, 3e-4]")
    assert "--sweep lr=0.001,0.0003" in refusal(capsys, *GROUP, "--config", "a.toml")
    with pytest.raises(TdrlError, match="To name them: sweep="):
        tdrl.train("sac", **TINY, seeds=[0, 1])


def test_folders_have_safe_names_that_differ_on_any_file_system():
    names = set()
    for value in ("../A b", "../a b", "é" * 500, "é" * 501):
        name = folder_name({"env": "a:B", "env_kwargs.x": value, "seed": 0}, names)
        assert "/" not in name and len(name.encode()) < 200
        names.add(name.lower())
    assert len(names) == 4


def test_a_group_gains_seeds_envs_and_values_and_makes_only_what_it_lacks(capsys):
    main([*GROUP, "--sweep", "lr=1e-3,1e-2"])
    first = sorted(Path("group").glob("*/"))
    before = list(map(fingerprint, first))
    assert [run.name for run in first] == [
        f"tests_toys_Reach_lr={lr}_seed0" for lr in (0.001, 0.01)
    ]
    assert differences(first[1], tdrl.train("sac", **TINY, lr=1e-2)) == []
    n_step = tdrl.Result(first[0]).config["n_step"]
    main(["train", "--resume", "group", "--sweep", "lr=0.01,0.1", f"n_step={n_step}"])
    assert "3 runs in group, 1 of them to make" in capsys.readouterr().out
    assert list(map(fingerprint, first)) == before
    assert "--lr varies" in refusal(capsys, "train", "--resume", "group", "--lr", "0.5")


def test_what_a_group_gains_is_combined_with_all_that_it_has(no_runs):
    main([*GROUP, "--sweep", "lr=1,2", "--seed", "5"])
    main(["train", "--resume", "group", "--seeds", "2", "--env", "pendulum-v1"])
    main(["train", "--resume", "group", "--sweep", "polyak=0.01,0.1"])
    runs = [
        tuple(own[k] for k in ("env", "lr", "polyak", "seed")) for own in stored()["runs"].values()
    ]
    envs = ("Pendulum-v1", TINY["env"])
    assert sorted(runs) == [
        (e, lr, p, s) for e in envs for lr in (1, 2) for p in (0.01, 0.1) for s in (5, 6)
    ]


@pytest.mark.parametrize(("sweep", "envs"), [("lr=1", 2), ("g=8", 1)])
def test_the_runs_from_before_a_sweep_gain_what_the_others_do(no_runs, sweep, envs):
    flags = small_flags(**TINY | {"env": "Pendulum-v1"})
    main(["train", "sac", *flags, "--run-dir", "group", "--sweep", "seed=0"])
    main(["train", "--resume", "group", "--sweep", sweep])
    more = ["--env", "MountainCarContinuous-v0"] * (envs - 1)
    main(["train", "--resume", "group", "--seeds", "3", *more])
    assert len(stored()["runs"]) == 2 * 3 * envs


class Mood(Enum):
    CALM = 1
    WILD = 2


def test_from_python_with_a_class_and_objects_of_ones_own():
    @dataclass(frozen=True, kw_only=True)
    class Moody(SACConfig):
        mood: Mood = Mood.CALM

        def entropy_options(self):
            return super().entropy_options() | {"discount": 1 / (1 + self.mood.value)}

    def env(size):
        Path(f"size{size}").touch()
        return toys.Reach()

    config = Moody(**without("env"), env=env, env_kwargs={"size": 0})
    runs = tdrl.train(config, sweep={"mood": Mood, "size": [3]}, run_dir="group")
    assert [run.config["mood"] for run in runs] == ["CALM", "WILD"] and differences(*runs)
    assert Path("size3").exists() and not Path("size0").exists()
    with pytest.raises(TdrlError, match="env was an object"):
        tdrl.train(Moody, resume="group", seeds=2)
    with pytest.raises(TdrlError, match="numbers, text or lists"):
        tdrl.train("sac", sweep={"env": [env]})


@pytest.mark.slow
def test_a_run_that_is_a_new_process_equals_a_fork(monkeypatch):
    settings = {**TINY, "env": "Pendulum-v1", "sweep": {"g": [3.0]}}
    (fork,) = tdrl.train("sac", **settings, run_dir="forks")
    monkeypatch.setattr(Program, "can_fork", False)
    (process,) = tdrl.train("sac", **settings, run_dir="processes")
    assert "train" in process.config["command"] and differences(fork, process) == []


@pytest.mark.slow
def test_a_sweep_that_is_killed_again_and_again_makes_each_run_once():
    words = [*GROUP, "--sweep", "lr=1e-3,1e-2,1e-1", "--seeds", "2", "--resume-if-exists"]
    chance, began = random.Random(0), time.monotonic()
    main([*words, "--run-dir", "whole"])
    seconds, finished = time.monotonic() - began, {}
    for _ in range(6):
        with forked(lambda: main(words), Path.cwd()) as command:
            command.join(chance.uniform(0.1, 0.4) * seconds)
            if command.is_alive():
                os.kill(command.pid, signal.SIGKILL)
            command.join()
        time.sleep(0.1)
        for config in Path("group").glob("*/config.json"):
            if json.loads(config.read_text()).get("has_finished"):
                finished.setdefault(config.parent, fingerprint(config.parent))
    main(words)
    assert [fingerprint(run) for run in finished] == list(finished.values())
    assert stored()["runs"] == stored("whole")["runs"]
    for name in stored()["runs"]:
        ours, theirs = Result(f"group/{name}"), Result(f"whole/{name}")
        assert differences(ours, theirs) == [] and metrics(ours) == metrics(theirs)


class Drawn(toys.Reach):
    """Its reward has a bonus, which the global generators decide when it is built."""

    def __init__(self):
        super().__init__()
        self.bonus = random.random() + np.random.rand()

    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation, reward + self.bonus, *rest


def test_a_groups_run_equals_the_run_alone_even_if_that_run_starts_the_group():
    settings, runs = TINY | {"env": f"{__name__}:Drawn"}, []

    def start_group(row):
        runs[:] = runs or tdrl.train("sac", **settings, sweep={"seed": [3]})

    alone = tdrl.train("sac", **settings, seed=3, callbacks=[start_group])
    assert metrics(runs[0]) == metrics(alone) and differences(runs[0], alone) == []


def test_a_command_drops_no_runs_that_another_has_added_while_it_planned(
    capsys, monkeypatch, no_runs
):
    main([*GROUP, "--seeds", "2"])

    def overtaken(*plan):
        monkeypatch.setattr(starting, "run_group", run_group)
        main(["train", "--resume", "group", "--seeds", "3"])
        run_group(*plan)

    run_group = starting.run_group
    monkeypatch.setattr(starting, "run_group", overtaken)
    assert "Another command" in refusal(capsys, "train", "--resume", "group")
    assert len(stored()["runs"]) == 3
