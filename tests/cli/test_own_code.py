"""A run remembers the code that made it, and goes on only with that code."""

import json
import runpy
import shlex
import shutil
import sys
from dataclasses import dataclass
from enum import Enum
from pathlib import Path

import pytest
from torch import nn
from torchrl.record.loggers import CSVLogger

import tdrl
from tdrl import TdrlError
from tdrl.algorithms import SACConfig
from tdrl.cli import main
from tdrl.config.same_code import OtherCodeError
from tdrl.results.experiments import experiments
from tdrl.results.summaries import read_runs
from tests.helpers import ROOT, SMALL, differences, fingerprint, python, small_flags

SHOW = "tdrl.groups.supervisor._show_progress"  # without it, no run of a group starts
V1 = ROOT / "tests" / "stored" / "v1"
RECIPES = ROOT / "tests" / "stored" / "v2" / "recipes"
BRIEF = SMALL | {"env": "tests.toys:Reach", "steps": 40, "warmup": 20, "learner": "eager"}
FLAGS = shlex.join(small_flags(**BRIEF, eval_every=40))
SUBCLASS = """
from dataclasses import dataclass, replace
from pathlib import Path

from tdrl import train
from tdrl.algorithms import SACConfig
from tdrl.cli import launch

Path("imported").touch()

@dataclass(frozen=True, kw_only=True)
class Greedy(SACConfig):
    myopia: float = 0.5

    def entropy_options(self):
        return super().entropy_options() | {"discount": self.myopia}

if __name__ == "__main__":
    launch(Greedy, train)
"""
EDITED = (RECIPES / "sac_dmc.py").read_text().replace("import Adam", "import AdamW as Adam")
ONE_LINE = (RECIPES / "td3_dmc.py").read_text().replace("TD3Config", "SACConfig")
OWN_ACTOR = """
import torch, tdrl
from tdrl.algorithms import SACConfig
from tdrl.cli import launch

def main(config):
    torch.manual_seed(0)
    tdrl.train(config, actor=torch.nn.Linear(1, 4))

launch(SACConfig, main)
"""


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [str(ROOT), *filter(None, sys.path)])
    monkeypatch.setattr(sys, "argv", ["tdrl"])
    files = {"mine": SUBCLASS, "edited": EDITED, "one_line": ONE_LINE, "own_actor": OWN_ACTOR}
    for name, text in files.items():
        Path(f"{name}.py").write_text(text)


def shell(command):
    """Run a command line as a new process would: none of the user's modules is imported yet."""
    sys.modules.pop("mine", None)
    Path("imported").unlink(missing_ok=True)
    program, *words = shlex.split(command)
    path = list(sys.path)
    try:
        if program == "tdrl":
            main(words)
        else:
            sys.argv = words
            runpy.run_path(words[0], run_name="__main__")
    finally:
        sys.argv, sys.path[:] = ["tdrl"], path
        sys.modules.pop("mine", None)


def refusal(capsys, command):
    capsys.readouterr()
    with pytest.raises(SystemExit):
        shell(command)
    return capsys.readouterr().err


def labels(*paths):
    return [(each.label, len(each.runs)) for each in experiments(read_runs(paths))]


def edit_config(run, without=(), **entries):
    config = json.loads(Path(run, "config.json").read_text()) | entries
    Path(run, "config.json").write_text(json.dumps({k: config[k] for k in config.keys() - without}))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("program", "name"),
    [
        ("tdrl train mine:Greedy --myopia 0.25", "Greedy"),
        ("tdrl train mine.py:Greedy --myopia 0.25", "Greedy"),
        ("python mine.py --myopia 0.25", "Greedy"),
        ("python edited.py", "edited"),
        ("python own_actor.py", "sac with Linear"),
    ],
)
def test_other_code_is_refused_with_a_command_that_works(capsys, program, name):
    shell(f"{program} {FLAGS} --run-dir 'runs/my run'")
    before = fingerprint("runs")
    for other in ("tdrl train sac", "python one_line.py", "tdrl train"):
        message = refusal(capsys, f"{other} --resume 'runs/my run' --steps 80")
        assert "only that code resumes it" in message and not Path("imported").exists()
    assert fingerprint("runs") == before
    shell(message.splitlines()[-1])
    shell(f"{program} {FLAGS} --steps 80 --run-dir whole")
    shell(f"tdrl train sac {FLAGS} --steps 80 --seed 1 --run-dir runs/plain")
    assert differences("runs/my run", "whole") == []
    assert sorted(labels("runs")) == sorted([(name, 1), ("sac", 1)])
    main(["report", "runs", "-o", "summary.jsonl"])
    assert labels("summary.jsonl") == labels("runs")
    assert str(Path.cwd()) not in Path("summary.jsonl").read_text()


def test_the_command_works_from_another_folder_and_after_the_script_is_gone(capsys, monkeypatch):
    shell(f"tdrl train mine:Greedy {FLAGS} --run-dir runs/class")
    shell(f"python edited.py {FLAGS} --run-dir runs/script")
    Path("edited.py").unlink()
    monkeypatch.chdir("runs")
    for run in ("class", "script"):
        shell(refusal(capsys, f"tdrl train --resume {run} --steps 60").splitlines()[-1])
        assert tdrl.Result(run).step == 60


def test_a_plain_run_stays_plain(capsys, caplog):
    shell(f"python one_line.py {FLAGS} --run-dir run")
    for other in ("python edited.py", "python mine.py", "tdrl train mine:Greedy"):
        message = refusal(capsys, f"{other} --resume run --steps 60")
    assert message.splitlines()[-1] == "  tdrl train sac --resume run --steps 60"
    shell("tdrl train --resume run --steps 60")
    assert labels("run") == [("sac", 1)] and "WARNING" not in caplog.text


def test_an_edit_is_told_and_a_namesake_is_refused(capsys, caplog):
    shell(f"python edited.py {FLAGS} --run-dir runs/a")
    Path("other").mkdir()
    Path("other/edited.py").write_text(EDITED.replace("AdamW", "SGD"))
    assert "only that code" in refusal(capsys, "python other/edited.py --resume runs/a")
    shell(f"python other/edited.py {FLAGS} --seed 1 --run-dir runs/b")
    names = [name for name, _ in labels("runs")]
    assert "edited of other/edited.py" in names and len(set(names)) == 2
    shutil.copy("edited.py", "renamed.py")
    shell("python renamed.py --resume runs/a")
    assert "WARNING" not in caplog.text
    Path("renamed.py").write_text(EDITED + "# a remark\n")
    shell("python renamed.py --resume runs/a")
    assert "has been edited" in caplog.text


def test_a_script_without_launch_is_remembered(capsys, monkeypatch):
    start = f"main(SACConfig(**{BRIEF}, run_dir='run'))"
    Path("bare.py").write_text(EDITED.replace("launch(SACConfig, main)", start))
    shell("python bare.py")
    message = refusal(capsys, "tdrl train --resume run")
    assert "bare.py" in message and "Run(Config.from_run('run'))" in message
    with pytest.raises(OtherCodeError):
        tdrl.train("sac", resume="run")
    resume = "main(SACConfig.from_run('run', steps=60))"
    Path("other.py").write_text(EDITED.replace("launch(SACConfig, main)", resume))
    with pytest.raises(OtherCodeError):
        shell("python other.py")
    Path("driver.py").write_text(f"from bare import SACConfig, main\n{resume}")
    monkeypatch.syspath_prepend(".")
    shell("python driver.py")
    del sys.modules["bare"]
    assert labels("run") == [("bare", 1)] and tdrl.Result("run").step == 60


@pytest.mark.parametrize("program", ["tdrl train mine:Greedy", "python edited.py"])
def test_a_group_remembers_its_code(capsys, monkeypatch, program):
    started = []
    monkeypatch.setattr(SHOW, lambda _, members: started.append(members[0].program.command))
    shell(f"{program} {FLAGS} --seeds 2 --run-dir group")
    for other in ("tdrl train sac", "tdrl train"):
        message = refusal(capsys, f"{other} --resume group")
        assert "only that code" in message and not Path("imported").exists()
    shell(message.splitlines()[-1])
    assert [Path(command[-1]).name for command in started] == [program.split()[-1]] * 2
    assert "2 seeds" in refusal(capsys, f"{program} --resume group --seeds 1")


def test_a_plain_group_keeps_its_recipes_defaults(capsys, monkeypatch):
    monkeypatch.setattr(SHOW, lambda *_: None)
    Path("one_line.py").write_text(ONE_LINE.replace("steps=200_000", "lr=0.25"))
    shell("python one_line.py --env Pendulum-v1 --seeds 2 --run-dir group")
    shell("tdrl train --resume group")
    assert json.loads(Path("group/group.json").read_text())["settings"]["lr"] == 0.25
    assert "stays in its folder" in refusal(capsys, "tdrl train --resume group --run-dir other")


def test_a_config_file_imports_nothing_but_serves_the_class(capsys):
    Path("own.toml").write_text('algorithm = "mine:Greedy"\nmyopia = 0.125')
    message = refusal(capsys, "tdrl train --config own.toml")
    assert "is for mine:Greedy" in refusal(capsys, "tdrl train sac --config own.toml")
    assert not Path("imported").exists()
    shell(f"{message.partition('name it:')[2]} {FLAGS} --run-dir first")
    message = refusal(capsys, "tdrl train --config first/config.json")
    shell(f"{message.partition('name it:')[2]} --run-dir second")
    assert tdrl.Result("second").config["myopia"] == 0.125 and not differences("first", "second")


@pytest.mark.slow
@pytest.mark.parametrize("program", ["python edited.py", "python own_actor.py", "python mine.py"])
def test_a_custom_runs_config_is_refused_by_plain_code_and_repeated_by_its_own(capsys, program):
    shell(f"{program} {FLAGS} --run-dir first")
    for plain in ("tdrl train", "tdrl train sac", "python one_line.py"):
        assert "first/config.json" in refusal(capsys, f"{plain} --config first/config.json")
    assert not Path("runs").exists()
    shell(f"{program} --config first/config.json --run-dir second")
    assert differences("first", "second") == []


def test_a_stored_algorithm_that_names_a_module_is_not_imported(capsys):
    shutil.copytree(V1 / "trained" / "sac", "run")
    edit_config("run", algorithm="mine:Greedy")
    assert "neither built in nor installed" in refusal(capsys, "tdrl train --resume run")
    assert not Path("imported").exists()


@pytest.mark.parametrize(("script", "own"), [("mine", {"myopia": 0.5}), ("edited", {})])
def test_a_version_1_run_of_a_script_is_not_resumed_as_sac(capsys, script, own):
    shutil.copytree(V1 / "trained" / "recipe", "runs/own")
    shutil.copytree(V1 / "trained" / "sac", "runs/plain")
    shutil.copy(f"{script}.py", "runs/own/source")
    edit_config("runs/own", command=["python", f"{script}.py", "--steps", "60"], **own)
    assert labels("runs") == [(script, 1), ("sac", 1)]
    shell(refusal(capsys, "tdrl train --resume runs/own --steps 80").splitlines()[1])
    config = tdrl.Result("runs/own").config
    assert config.items() >= (own | {"steps": 80, "version": 3}).items()


def test_a_version_1_run_of_a_plain_script_resumes_when_its_algorithm_is_named(capsys, caplog):
    shutil.copytree(V1 / "trained" / "recipe", "run")
    shutil.copy("one_line.py", "run/source")
    edit_config("run", command=["python", "one_line.py"])
    shell(refusal(capsys, "tdrl train --resume run --steps 80").splitlines()[-1])
    assert "was made by one_line.py" in caplog.text and labels("run") == [("sac", 1)]


def test_a_version_1_run_in_doubt_is_told_of(capsys, caplog):
    shutil.copytree(V1 / "trained" / "recipe", "run")
    edit_config("run", command=["python", "lost.py"], myopia=0.5)
    assert "lacks: myopia" in refusal(capsys, "tdrl train --resume run")
    edit_config("run", without={"myopia"})
    shell("tdrl train --resume run")
    assert "was started by lost.py" in caplog.text


def test_a_version_1_run_is_a_seed_beside_a_newer_one():
    shutil.copytree(V1 / "trained" / "sac", "runs/old")
    edit_config("runs/old", without={"layer_norm"})  # as if that setting were newer
    shell("tdrl train --config runs/old/config.json --seed 1 --run-dir runs/new")
    shell("tdrl train --config runs/old/config.json --no-layer-norm --run-dir runs/other")
    assert labels("runs") == [("sac layer_norm=True", 2), ("sac layer_norm=False", 1)]


def test_masks_part_no_runs_on_an_env_that_has_none():
    shutil.copytree(V1 / "trained" / "sac", "runs/old")
    shell("tdrl train --config runs/old/config.json --action-masks --seed 1 --run-dir runs/new")
    assert labels("runs") == [("sac", 2)]


class Shape(Enum):
    ROUND, FLAT = 1, 2


@dataclass(frozen=True, kw_only=True)
class Odd(SACConfig):
    shape: Shape = Shape.ROUND
    layer: type = nn.ReLU


def test_from_python_a_class_resumes_with_settings_that_json_lacks():
    run = tdrl.train(Odd, **BRIEF, shape=Shape.FLAT, run_dir="a")
    resumed = Odd.from_run(run)
    assert (resumed.shape, resumed.layer, run.config["algorithm"]) == (Shape.FLAT, nn.ReLU, "Odd")
    assert tdrl.train(f"{__name__}:Odd", resume=run, steps=60).step == 60
    with pytest.raises(OtherCodeError, match="test_own_code:Odd"):
        SACConfig.from_run(run)
    run = tdrl.train(Odd(**BRIEF, layer=nn.GELU), run_dir="b")
    with pytest.raises(TdrlError, match="layer was an object, GELU"):
        tdrl.train(Odd, resume=run)
    assert tdrl.train(Odd, resume=run, layer=nn.GELU, steps=60).step == 60


def test_a_logger_object_gets_the_rows_and_stays_out_of_the_config():
    run = tdrl.train("sac", **BRIEF, logger=CSVLogger("own", log_dir="logs"))
    (file,) = Path("logs").rglob("eval/return.csv")
    assert file.read_text().strip() == f"40,{run.eval_return}" and run.config["logger"] == []


def test_a_plain_run_config_serves_a_script_with_its_own_parts():
    Path("parts.py").write_text(
        "from tdrl.training import Run, RunConfig\n"
        "with Run(RunConfig(env='Pendulum-v1', run_dir='run')) as run:\n"
        "    run.path.joinpath('copy.json').hardlink_to(run.path / 'config.json')"
    )
    shell("python parts.py")
    Path("run/copy.json").rename("run/config.json")
    assert labels("run") == [("parts", 1)]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("nowhere:Config", "Cannot import"),
        ("nowhere.py:Config", "there is no file"),
        (":Config", "package.module"),
        ("mine:Gredy", "Did you mean Greedy"),
        ("mine:Path", "not a config class"),
        ("tdrl.training:RunConfig", "does not say how to train"),
        ("own_actor:SACConfig", "starts a run"),
    ],
)
def test_a_wrong_name_is_explained(capsys, name, message):
    assert message in refusal(capsys, f"tdrl train {name}")


def test_a_file_is_not_mistaken_for_a_module_of_its_name():
    shutil.copy("mine.py", "json.py")
    assert tdrl.algorithms.config_class("json.py:Greedy")().myopia == 0.5


def test_a_file_in_a_package_keeps_its_relative_imports():
    Path("far/methods").mkdir(parents=True)
    Path("far/methods/__init__.py").touch()
    shutil.copy("mine.py", "far/methods/base.py")
    Path("far/methods/top.py").write_text("from .base import Greedy")
    assert tdrl.algorithms.config_class("far/methods/top.py:Greedy").__module__ == "methods.base"


def test_a_default_that_the_dataclass_ignores_is_refused():
    class Careless(SACConfig):
        lr = 0.5

    with pytest.raises(TdrlError, match=r"Careless\.lr would be ignored"):
        tdrl.train(Careless, **BRIEF)


@pytest.mark.slow
def test_an_edit_of_the_envs_module_is_told():
    source = "import gymnasium\n\ndef make():\n    return gymnasium.make('Pendulum-v1', g=2)\n"
    Path("swing.py").write_text(source)
    start = ["sac", *small_flags(**BRIEF | {"env": "swing:make"}), "--run-dir", "run"]
    python("-m", "tdrl", "train", *start, cwd=Path.cwd())
    resuming = "-m", "tdrl", "train", "--resume", "run"
    assert "edited" not in python(*resuming, cwd=Path.cwd())[1]
    Path("swing.py").write_text(source.replace("g=2", "g=20"))
    assert "has been edited" in python(*resuming, cwd=Path.cwd())[1]
