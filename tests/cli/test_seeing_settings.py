"""`--help` and `--print-config` show the values that a run uses, and `auto` asks for the rules'."""

import json
import re
import runpy
import shutil
import sys
from contextlib import ExitStack, suppress
from functools import cache
from pathlib import Path
from typing import get_type_hints

import pytest

import tdrl
from tdrl.algorithms import ALGORITHMS
from tdrl.algorithms.inheritance import read_task
from tdrl.cli import main
from tdrl.cli.settings import read_settings
from tdrl.config.presets import presets_of
from tdrl.config.resolving import resolve
from tdrl.config.rules import Task, rules_of
from tdrl.config.settings import as_flag, flag, spelling
from tdrl.training import RunConfig
from tdrl.training.setup import set_up
from tests.helpers import ROOT, fingerprint

TRAINED = ROOT / "tests" / "stored" / "v2" / "trained"
PRESETS = [(name, preset) for name, kind in ALGORITHMS.items() for preset in presets_of(kind)]
ENVS = ("Pendulum-v1", "CartPole-v1", "Hopper-v5", "cheetah-run", "tests.toys:SpendTwice")
KEY = "sk-4f9a77c2d1"


def needs_key(api_key):
    return tdrl.make_env("Pendulum-v1")


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def printed(capsys, command):
    """Each table that a command prints, as values and sources by name. It must write nothing."""
    before = fingerprint("."), sorted(Path().rglob("*"))
    with suppress(SystemExit):
        command()
    out, err = capsys.readouterr()
    assert (fingerprint("."), sorted(Path().rglob("*"))) == before
    assert not err and KEY not in out
    tables = [re.findall(r"(?m)^(\w+) = (.*?) +# ([\w ]+)$", text) for text in out.split("\n\n")]
    return [{k: (json.loads(v), source) for k, v, source in rows} for rows in tables if rows]


def train(text):
    return lambda: main(["train", *text.split(), "--print-config"])


def test_every_way_to_start_a_run_prints_the_same(capsys, monkeypatch):
    env, recipe = f"{__name__}:needs_key", str(ROOT / "recipes" / "sac_dmc.py")
    flags = f"--env {env} --env-kwargs api_key={KEY} --lr 0.5"
    (table,) = printed(capsys, train(f"sac {flags}"))
    assert table["lr"] == (0.5, "given") and table["seed"] == (0, "default")
    assert table["env_kwargs"][0] == {"api_key": "<secret>"} and table["hidden"][1] == "rule"
    assert printed(capsys, train(f"sac {flags} --seeds 3")) == [table]
    settings = {"env": env, "env_kwargs": {"api_key": KEY}, "lr": 0.5, "print_config": True}
    assert printed(capsys, lambda: tdrl.train("sac", **settings)) == [table]
    monkeypatch.setattr(sys, "argv", [recipe, *flags.split(), "--print-config"])
    assert printed(capsys, lambda: runpy.run_path(recipe, run_name="__main__")) == [table]


def test_a_group_prints_each_env_without_the_brokers_password(capsys):
    broker = f"amqp://me:{KEY}@127.0.0.1:1"
    tables = printed(capsys, train(f"sac --env Pendulum-v1 Hopper-v5 --broker {broker}"))
    assert [table["env"][0] for table in tables] == ["Pendulum-v1", "Hopper-v5"]


@pytest.mark.parametrize("name", ["sac", "group"])
def test_resuming_prints_what_is_stored_and_refuses_what_the_run_would(capsys, name):
    shutil.copytree(TRAINED / name, "run")
    (table,) = printed(capsys, train("--resume run --steps 90"))
    assert table["steps"] == (90, "given") and table["hidden"] == ([8], "stored")
    with pytest.raises(SystemExit):
        train("--resume run --lr 0.5")()
    assert "cannot change" in capsys.readouterr().err


@cache
def spaces_of(env):
    with ExitStack() as cleanup:
        return set_up(RunConfig(env=env, eval_episodes=1), cleanup).spaces


@pytest.mark.parametrize(("algorithm", "preset"), PRESETS)
def test_each_default_in_the_help_is_the_value_in_use(algorithm, preset, capsys):
    with pytest.raises(SystemExit):
        main(["train", algorithm, "--preset", preset, "--help"])
    entries = [" ".join(text.split()) for text in capsys.readouterr().out.split("\n  --")[1:]]
    matches = (re.match(r"([\w-]+).*\(default: ([^()]*)\)$", entry) for entry in entries)
    shown = {match[1].replace("-", "_"): match[2] for match in matches if match}
    kind = ALGORITHMS[algorithm]
    assert len(shown) > 25 and shown["preset"] == preset
    if not kind.offline:
        assert shown.pop("env") == read_task(kind(preset=preset))[0].env
    for env in ENVS:
        config = resolve(kind(env=env, preset=preset), Task(spaces_of(env)))
        for name in config.as_json().keys() - {"env"}:
            value = getattr(config, name)
            used = None if value in (None, (), {}) else spelling(value)
            assert shown.get(name) in ("auto", used), (env, name)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_auto_leaves_any_setting_to_its_rule(algorithm):
    kind, names = ALGORITHMS[algorithm], rules_of(ALGORITHMS[algorithm])
    Path("a.toml").write_text("\n".join(f'{name} = "auto"' for name in names))
    Path("a.yaml").write_text("\n".join(f"{name}: Auto" for name in names))
    flags = [word for name in names for word in (flag(name), "auto")]
    for arguments in (flags, ["--config", "a.toml"], ["--config", "a.yaml"]):
        given = read_settings(kind, arguments)
        assert given.keys() == names.keys() and kind(**given) == kind()


def test_a_switch_that_a_rule_decides_is_still_a_switch():
    kind = ALGORITHMS["sac"]
    name = next(name for name in rules_of(kind) if get_type_hints(kind)[name] is bool)
    for value in (True, False):
        assert read_settings(kind, [as_flag(name, value)]) == {name: value}


@pytest.mark.parametrize("version", ["v1", "v2"])
@pytest.mark.parametrize("name", ["sac", "ppo", "dqn", "mbpo"])
def test_an_older_runs_config_gives_its_values_to_a_new_run(capsys, version, name):
    file = TRAINED.parents[1] / version / "trained" / name / "config.json"
    (table,) = printed(capsys, lambda: main(["train", "--config", str(file), "--print-config"]))
    stored = json.loads(file.read_text())
    names = {name for name in table if stored.get(name) is not None} - {"run_dir"}
    assert {name: table[name][0] for name in names} == {name: stored[name] for name in names}
