"""The README's and the tutorial's commands and snippets, run in their order."""

import re
import runpy
import shlex
import sys

import pytest

from tdrl import EpisodicBuffer, Result
from tdrl.cli import main
from tests.helpers import ROOT


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)


def blocks(page):
    return re.findall(r"```(\w+)\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def commands(block):
    return [shlex.split(line, comments=True) for line in block.splitlines()]


def test_the_tutorial(tmp_path, capsys):
    (_, env), *rest = blocks("docs/tutorial.md")
    assert len(env.splitlines()) <= 30
    (tmp_path / "boat.py").write_text(env)
    for language, block in rest:
        if language == "python":
            exec(block, {})
        for _, *arguments in commands(block) if language == "bash" else ():
            main(arguments)
    out = capsys.readouterr().out
    assert "No problems found" in out and "arrived: True" in out
    assert (tmp_path / "report.html").exists() and (tmp_path / "boat-run" / "policy.onnx").exists()


def test_from_a_log_to_a_deployed_policy(capsys):
    """The benchmarks train at full length."""
    for language, block in blocks("docs/logs.md"):
        if language == "python":
            exec(block, {})
        for _, *arguments in commands(block) if language == "bash" else ():
            main(arguments + ["--steps", "100", "--learner", "eager"] * (arguments[0] == "train"))
    assert re.search(r"\nreturn -\d+\n$", capsys.readouterr().out)
    good = EpisodicBuffer.open("pendulum")
    assert good.episodes().lengths.tolist() == [199] * 90 and good.episodes().returns.mean() > -200


def test_the_guide_to_composing(tmp_path):
    script = "\n".join(block for language, block in blocks("docs/composing.md"))
    (tmp_path / "guide.py").write_text(script)
    names = runpy.run_path(str(tmp_path / "guide.py"), run_name="__main__")
    runs = {Result(path).config["algorithm"]: Result(path) for path in tmp_path.glob("runs/*")}
    assert len(list(tmp_path.glob("runs/*/policy.safetensors"))) == 5
    assert runs["gentle-td3"].last("train/action_size") > 0
    assert 20 <= names["result"].step < 400 and list(tmp_path.glob("logs/trial/scalars/train/*"))
    assert names["learner"].mode == "compiled" and names["greedy"].eps < 0.2
    assert EpisodicBuffer.open("data").episodes().lengths.tolist() == [200, 200]


def test_the_readme_with_short_runs(tmp_path, monkeypatch, capsys):
    """The benchmarks run these at full length, and CI itself runs `uv run pytest`."""
    short, steps = ["--no-video", "--eval-episodes", "1", "--learner", "eager", "--steps"], 0
    for language, block in blocks("README.md"):
        if language == "python":
            exec(block, {})
        for words in commands(block) if language == "bash" else ():
            steps += 40
            if words[:2] == ["tdrl", "train"]:
                limit = [] if "--resume" in words else ["--max-episode-steps", "20"]
                main([*words[1:], *limit, *short, str(steps)])
            elif words[0] == "tdrl":
                main(words[1:])
            elif words != ["uv", "run", "pytest"]:
                monkeypatch.setattr(sys, "argv", [str(ROOT / words[2]), *short, str(steps)])
                runpy.run_path(sys.argv[0], run_name="__main__")
    assert capsys.readouterr().out.count("Trained for") == 4 and (tmp_path / "report.md").exists()


def test_reusing_policies_and_data(tmp_path, capsys):
    short = ["--no-video", "--eval-episodes", "0", "--learner", "eager", "--steps", "20"]
    for _, *arguments in commands(blocks("docs/reuse.md")[0][1]):
        main(arguments + short + ["--steps-per-batch", "8", "--epochs", "1"] * ("ppo" in arguments))
    assert capsys.readouterr().out.count("Trained for") == 7
    assert Result("heavier").config["env"] == "Pendulum-v1"
