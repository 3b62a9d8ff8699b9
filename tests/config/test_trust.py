"""A stored file chooses no code, and none of its arguments."""

import json
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import tdrl
from tdrl.children import python_environment
from tdrl.cli import main
from tdrl.config.trust import remember, require_named
from tests.helpers import small_flags
from tests.toys import Reach

TINY = {"steps": 10, "warmup": 10**6, "num_envs": 1, "eval_episodes": 1, "learner": "eager"}
OWN, OTHER = f"{__name__}:own", f"{__name__}:other"
calls = []


def own(size=1):
    calls.append(("own", size))
    return Reach()


def other(**kwargs):
    calls.append(("other", kwargs))
    return Reach()


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    run = tmp_path_factory.mktemp("trust") / "run"
    main(["train", "sac", *small_flags(**TINY, env=OWN, run_dir=run), "--env-kwargs", "size=2"])
    return run


@pytest.fixture
def run(made, tmp_path):
    calls.clear()
    return shutil.copytree(made, tmp_path / "run")


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def remedy(command, capsys):
    """The flags that the refusal of a command asks for."""
    with pytest.raises(SystemExit):
        main(command)
    assert not calls
    return shlex.split(capsys.readouterr().err.partition("If you trust them, pass: ")[2])


def commands(run):
    new = ["--run-dir", str(run.with_name("new"))]
    return {
        "eval": ["eval", str(run), "--episodes", "1"],
        "resume": ["train", "--resume", str(run), "--steps", "20"],
        "config": ["train", "--config", str(run / "config.json"), *new],
        "init": ["train", "sac", *small_flags(**TINY), "--init", str(run), "--env", OWN, *new],
        "buffer": ["train", "sac", *small_flags(**TINY), "--buffer", str(run), "--env", OWN, *new],
    }


@pytest.mark.parametrize("way", ["eval", "resume", "config", "init", "buffer"])
def test_the_users_own_run_needs_no_naming(run, way):
    main(commands(run)[way])
    assert set(calls) == {("own", 2)}


@pytest.mark.parametrize("way", ["eval", "resume", "config", "init", "buffer"])
def test_another_users_run_goes_on_once_its_code_is_named(run, way, capsys, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(run.with_name("state")))
    command = commands(run)[way]
    flags = remedy(command, capsys)
    assert flags == ["--env", OWN] * ("--env" not in command) + ["--env-kwargs", "size=2"]
    main([*command, *flags])
    assert set(calls) == {("own", 2)}


@pytest.mark.parametrize("way", ["eval", "resume", "config"])
@pytest.mark.parametrize(
    ("changes", "asked"),
    [
        ({"env": OTHER}, OTHER),
        ({"eval_env": OTHER}, OTHER),
        ({"env": f"{__name__}:Pendulum-v1"}, f"{__name__}:Pendulum-v1"),
        ({"env_kwargs": {"size": 3}}, "size=3"),
        ({"env": "Hopper-v5", "env_kwargs": {"xml_file": "/a/b.xml"}}, 'xml_file="/a/b.xml"'),
    ],
)
def test_an_edited_config_chooses_nothing(run, way, changes, asked, capsys):
    edit(run / "config.json", **changes)
    assert asked in remedy(commands(run)[way], capsys)


def test_a_stored_broker_or_termination_has_to_be_named(run, capsys):
    edit(run / "config.json", broker="amqp://lab@127.0.0.1:1/")
    assert remedy(commands(run)["resume"], capsys) == ["--broker", "amqp://lab@127.0.0.1:1/"]
    with pytest.raises(tdrl.TdrlError, match=f"--termination {OTHER}"):
        require_named("run", {"env": "Hopper-v5", "termination": OTHER}, {})


def test_reports_and_exports_need_no_env(run):
    edit(run / "config.json", env=OTHER)
    main(["report", str(run), "-o", str(run / "summary.jsonl")])
    main(["export", str(run), "--format", "torch"])
    assert not calls
    folders = (Path(tdrl.__file__).parent, Path(json.__file__).parent.parent)
    for content in ((run / name).read_bytes() for name in ("summary.jsonl", "policy.pt2")):
        assert b"site-packages" not in content and str(run.parent.parent).encode() not in content
        assert not any(str(folder).encode() in content for folder in folders)


def test_a_namesake_in_another_folder_is_other_code(tmp_path, monkeypatch):
    for folder in ("mine", "theirs"):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "dinghy.py").touch()
    for stored in ({"env": "dinghy:Boat"}, {"env": "dinghy.py:Boat"}):
        monkeypatch.chdir(tmp_path / "mine")
        remember(stored)
        require_named("run", stored, {})
        monkeypatch.chdir(tmp_path / "theirs")
        with pytest.raises(tdrl.TdrlError, match="--env dinghy"):
            require_named("run", stored, {})


def test_an_object_among_the_arguments_is_given_again(tmp_path):
    settings = {"env": OTHER, "env_kwargs": {"scale": abs}, "video": False}
    run = tdrl.train("sac", **TINY, **settings, run_dir=tmp_path)
    with pytest.raises(tdrl.TdrlError, match="argument scale was an object"):
        tdrl.train("sac", resume=run)
    assert tdrl.train("sac", resume=run, steps=20, env_kwargs={"scale": abs}).step == 20


def test_a_custom_runs_config_does_not_train_the_plain_algorithm(run, capsys):
    made_by = {"config": None, "wiring": None, "networks": {"actor": "Mine"}, "launcher": []}
    edit(run / "config.json", made_by=made_by)
    remedy(command := commands(run)["config"], capsys)
    assert not run.with_name("new").exists()
    config = json.loads((run / "config.json").read_text())
    (run / "config.json").write_text(
        json.dumps({k: config[k] for k in config.keys() - {"made_by"}})
    )
    main(command)
    assert tdrl.Result(run.with_name("new")).step == 10


def test_a_child_imports_nothing_from_the_working_folder(tmp_path, monkeypatch):
    (tmp_path / "json.py").write_text("raise SystemExit(3)")
    monkeypatch.setattr(sys, "path", [place for place in sys.path if place])
    command = [sys.executable, "-c", "import json"]
    assert subprocess.run(command, cwd=tmp_path, env=python_environment()).returncode == 0


def test_a_group_chooses_nothing_either(tmp_path, capsys, monkeypatch):
    started, group = [], tmp_path / "group"
    monkeypatch.setattr(
        "tdrl.groups.local.LocalLauncher.submit", lambda _, m: started.append(m[0].group.path)
    )
    monkeypatch.setattr("tdrl.groups.supervisor._show_progress", lambda *_: None)
    main(["train", "sac", "--env", OWN, "--seeds", "2", "--run-dir", str(group)])
    main(command := ["train", "--resume", str(group)])
    calls.clear()
    edit(group / "group.json", runs={"a": {"env": OTHER, "seed": 0}})
    assert remedy(command, capsys) == ["--env", OTHER]
    main([*command, "--env", OTHER])
    assert started == [group] * 3
    edit(group / "group.json", runs={"a": {"env": OWN, "seed": 0, "eval_env": OTHER}})
    assert remedy(command, capsys) == [] and len(started) == 3


def test_a_group_that_cannot_train_is_refused_once(tmp_path, capsys):
    with pytest.raises(SystemExit):
        main(["train", "dqn", "--env", "Pendulum-v1", "--seeds", "3", "--run-dir", f"{tmp_path}/g"])
    error = capsys.readouterr().err
    assert error.count("error:") == 1 and "continuous" in error and "--resume" not in error
    assert not (tmp_path / "g").exists()
