"""The examples and flags in docs/algorithms."""

import re
import shlex

import pytest

from tdrl import Result
from tdrl.algorithms import ALGORITHMS, OnPolicyConfig
from tdrl.cli import main
from tdrl.config.settings import flag, settings_of
from tests.helpers import ROOT, small_run

PAGES = sorted((ROOT / "docs" / "algorithms").glob("*.md"))
SHORT = "--steps 32 --num-envs 2 --steps-per-batch 4 --batch-size 4 --learner eager --no-video"
SHORT += " --eval-episodes 0 --run-dir run"


def examples(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_the_examples_of_a_page(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for example in examples(page, "python"):
        exec(example, {})
    (command,) = examples(page, "bash")
    _, *arguments = shlex.split(command)
    if "--print-config" in arguments:
        main(arguments)
        assert "preset" in capsys.readouterr().out
        return
    kind, short = ALGORITHMS[arguments[1]], SHORT
    if kind.offline:
        small_run("sac", "runs/earlier", env="Pendulum-v1", steps=40, eval_episodes=0)
    else:
        short += " --epochs 1" if issubclass(kind, OnPolicyConfig) else " --warmup 0"
    if kind.algorithm == "mbpo":
        short += " --model-max-updates 2 --rollouts 8"
    main(arguments + short.split())
    run = Result("run")
    assert run.finished and any(key.startswith("train/loss") for key in run.metrics[-1])


def test_every_algorithm_has_a_page():
    names = {"lagrangian" if name.endswith("-lag") else name for name in ALGORITHMS}
    assert names == {page.stem for page in PAGES} - {"README", "parts"}


def test_every_flag_that_the_pages_name_exists():
    flags = {flag(name) for kind in ALGORITHMS.values() for name in settings_of(kind)}
    flags |= {"--print-config", "--best", "--episodes"}  # of commands, and not settings
    for page in PAGES:
        named = re.findall(r"(?<![\w-])--[a-z][a-z-]+", page.read_text().replace("--no-", "--"))
        assert set(named) <= flags, page.name
