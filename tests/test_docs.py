"""The manual's examples, run in their order on each page.

Blocks marked `python` and `bash` run, and those marked `py` and `sh` do not. A block that begins
with a comment such as `# boat.py` or `// main.c` is saved under that name.
"""

import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import tdrl
from tdrl import EpisodicBuffer, Result, train
from tdrl.algorithms import ALGORITHMS, OnPolicyConfig
from tdrl.cli import main
from tests.helpers import ROOT

BRIEF = {"learner": "eager", "eval_episodes": 1, "video": False, "steps": 60}


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    yield
    for file in tmp_path.glob("*.py"):
        sys.modules.pop(file.stem, None)


def blocks(page):
    return re.findall(r"```(\w+)\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def commands(block):
    return [shlex.split(line, comments=True) for line in block.splitlines()]


def brief(algorithm):
    """Return the settings of a run that makes a few gradient steps."""
    kind = ALGORITHMS.get(algorithm, ALGORITHMS["sac"])
    if issubclass(kind, OnPolicyConfig):
        return BRIEF | {"steps_per_batch": 8, "epochs": 1}
    return BRIEF | ({"steps": 10} if kind.offline else {"warmup": 40, "updates_per_step": 0.1})


def brief_flags(arguments):
    if "--resume" in arguments:
        return ["--steps", "80"] if "--steps" in arguments else []
    settings = brief(arguments[1])
    settings |= {name: 2 for name in ("seeds", "workers") if f"--{name}" in arguments}
    if "--real" in arguments:  # where each frame takes its time
        settings["max_episode_steps"] = 20
    return [f"--no-{k}" if v is False else f"--{k}={v}" for k, v in settings.items()]


def train_briefly(algorithm, **settings):
    return train(algorithm, **settings | brief(algorithm if isinstance(algorithm, str) else None))


def save_files(page):
    """Save a page's files, and return its other blocks."""
    others = []
    for language, block in blocks(f"docs/{page}.md"):
        if file := re.match(r"(?:#|//) (\w+\.\w+)\n", block):
            Path(file[1]).write_text(block)
        else:
            others.append((language, block))
    return others


def run_command(words, briefly):
    program, *arguments = words
    if program != "tdrl":
        print(subprocess.run(words, check=True, stdout=subprocess.PIPE, text=True).stdout)
    elif briefly and arguments[0] == "train":
        main(arguments + brief_flags(arguments))
    elif briefly and arguments[0] == "eval" and "--controller" in arguments:
        main([*arguments, "--episodes", "2", "--max-episode-steps", "20"])
    else:
        main(arguments)


def follow(page, briefly=True):
    """Do what a page says, and return the names that its Python examples have defined."""
    names = {"__name__": "__main__"}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tdrl, "train", train_briefly if briefly else train)
        for language, block in save_files(page):
            if language == "python":
                exec(block, names)
            for words in commands(block) if language == "bash" else ():
                run_command(words, briefly)
    return names


@pytest.mark.slow
@pytest.mark.parametrize(
    ("page", "policies", "printed"),
    [
        ("install", 1, "Trained for"),
        ("envs", 1, "torch.Size([4, 10, 1])"),
        ("networks", 4, "Trained for"),
        ("masks", 1, "Trained for"),
        ("buffer", 1, "Exported to"),
        ("reuse", 7, "Trained for"),
        ("results", 5, "Wrote report.html"),
        ("experiments", 11, "1 of them to make"),
        ("safety", 1, "means over 2 episodes"),
    ],
)
def test_a_pages_examples(tmp_path, monkeypatch, capsys, page, policies, printed):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))
    follow(page)
    assert len(list(tmp_path.rglob("policy.safetensors"))) == policies
    assert printed in capsys.readouterr().out


@pytest.mark.slow
def test_the_tutorial_at_full_length(capsys):
    follow("tutorial", briefly=False)
    out = capsys.readouterr().out
    assert "No problems found" in out and "arrived: True" in out
    assert Path("report.html").exists() and Path("boat-run/policy.onnx").exists()


@pytest.mark.slow
def test_from_a_pid_to_the_plant(capsys):
    follow("control-tutorial")
    out = capsys.readouterr().out
    correction = float(re.search(r"with the correction (.+) kW", out)[1])
    power = tdrl.load_policy("model").act([0, 7.5], controller_action=17)
    assert correction == pytest.approx(power[0], abs=0.051)
    assert out.count("difference") >= 4 and Path("efficiency.png").exists()
    assert out.count("The heater is off.") == 3  # once for each command on the plant
    plant = Result("plant")
    assert plant.step == 60 and plant.last("clock/steps") >= 60 and plant.last("train/updates") > 0


@pytest.mark.slow
def test_real_plants(capsys):
    save_files("control-tutorial")
    follow("control")
    assert "Wrote lag.png" in capsys.readouterr().out and Path("policy.o").exists()


def test_training(capsys):
    follow("training")
    shown = next(block for language, block in blocks("docs/training.md") if "# rule" in block)
    assert set(shown.splitlines()) <= set(capsys.readouterr().out.splitlines())
    assert Result("pendulum").step == 80


def test_composing():
    names = follow("composing")
    config = Result("myopic-run").config
    assert (config["algorithm"], config["lr"], config["discount"]) == ("myopic", 3e-3, 0.9)
    assert names["gentle"].last("train/action_size") > 0
    assert names["watched"].last("train/weight_norm") > 0
    assert names["learner"].mode == "compiled" and names["greedy"].eps < 0.2
    assert Result(names["run"].path).finished


def test_the_learner():
    learner = follow("learner")["learner"]
    assert (learner.mode, learner.updates) == ("compiled", 41)


@pytest.mark.slow
def test_workers(rabbitmq):
    follow("distributed")
    (run,) = Path("runs").iterdir()
    assert Result(run).finished and Result(run).config["workers"] == 2


@pytest.mark.slow
def test_from_a_log_to_a_deployed_policy(capsys):
    follow("logs")
    assert re.search(r"\nreturn -\d+\n$", capsys.readouterr().out)
    good = EpisodicBuffer.open("pendulum")
    assert good.episodes().lengths.tolist() == [199] * 90 and good.episodes().returns.mean() > -200


@pytest.mark.slow
def test_the_readme_with_short_runs(tmp_path, monkeypatch, capsys):
    """The benchmarks run these at full length, and CI itself runs `uv run pytest`."""
    short, steps = ["--no-video", "--eval-episodes", "1", "--learner", "eager", "--steps"], 40
    new_run = ["--max-episode-steps", "20", "--warmup", "40", "--updates-per-step", "0.1"]
    for language, block in blocks("README.md"):
        if language == "python":
            exec(block, {})
        for words in commands(block) if language == "bash" else ():
            steps += 40
            if words[:2] == ["tdrl", "train"]:
                limit = [] if "--resume" in words else new_run
                main([*words[1:], *limit, *short, str(steps)])
            elif words[0] == "tdrl":
                main(words[1:])
            elif words != ["uv", "run", "pytest"]:
                flags = [*new_run, *short, str(steps)]
                monkeypatch.setattr(sys, "argv", [str(ROOT / words[2]), *flags])
                runpy.run_path(sys.argv[0], run_name="__main__")
    assert capsys.readouterr().out.count("Trained for") == 4 and (tmp_path / "report.md").exists()
