"""Runs that releases stored (see store_runs.py) resume, evaluate and export as they did."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

from tdrl import Result, load_policy
from tdrl.cli import main
from tests.helpers import ROOT, metrics
from tests.released.store_runs import (
    COMMANDS,
    HERE,
    RESUMED_TO,
    STORED,
    action,
    execute,
    replace_in_json,
    runs_of,
)

EXPECTED = {
    version: json.loads((STORED / version / "trained" / "expected.json").read_text())
    for version in COMMANDS
}
RUNS = [(version, name) for version in EXPECTED for name in EXPECTED[version]]


@pytest.fixture(autouse=True)
def elsewhere(version, tmp_path, monkeypatch):
    shutil.copytree(STORED / version / "trained", tmp_path, dirs_exist_ok=True)
    for code in ("recipes", "guide"):
        shutil.copytree(STORED / "v2" / code, tmp_path / code)
    replace_in_json(tmp_path, HERE, tmp_path.as_posix())
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(ROOT)
    # `execute` changes these.
    monkeypatch.setattr(sys, "argv", sys.argv)
    monkeypatch.setattr(sys, "orig_argv", sys.orig_argv)
    monkeypatch.setattr(sys.modules["__main__"], "__file__", "tdrl", raising=False)
    yield
    sys.modules.pop("myopic", None)


def env_flags(name):
    """A stored file cannot choose a module to import."""
    env = Result(runs_of(name)[0]).config["env"]
    return ["--env", env] if ":" in env else []


@pytest.mark.slow
@pytest.mark.parametrize(("version", "name"), [(v, name) for v in COMMANDS for name in COMMANDS[v]])
def test_a_run_resumes(version, name):
    """The tolerance is for another processor's rounding."""
    program = COMMANDS[version][name].partition(" --")[0]
    if (program.startswith("tdrl") and ":" not in program) or (version, name) == ("v1", "recipe"):
        program = "tdrl train"
    execute(" ".join([program, "--resume", name, "--steps", str(RESUMED_TO), *env_flags(name)]))
    for run in runs_of(name):
        last, expected = metrics(run)[-1], EXPECTED[version][run.as_posix()]
        assert {key: last[key] for key in expected["resumed"]} == pytest.approx(
            expected["resumed"], rel=2e-3, abs=2e-4
        )
        acts = expected["resumed_action"]
        if name == "sac-lag":  # its observation never varied, and so no longer has an effect
            acts = [expected["resumed"][f"eval/cost_{i}"] / 10 for i in range(2)]
        assert action(run) == pytest.approx(acts, abs=2e-4)


@pytest.mark.parametrize(("version", "name"), RUNS)
def test_a_run_acts_and_evaluates(version, name, capsys):
    assert action(name) == pytest.approx(EXPECTED[version][name]["action"], abs=1e-5)
    main(["eval", name, "--episodes", "2", *env_flags(name)])
    assert "return" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize(
    ("version", "name"),
    [(version, name) for version in COMMANDS for name in ("sac", "ppo", "dqn")]
    + [("v2", name) for name in ("her", "own-actor", "own-loss", "torchrl")],
)
def test_a_run_exports(version, name):
    main(["export", name])
    session = onnxruntime.InferenceSession(f"{name}/policy.onnx")
    size = load_policy(name).spaces.observation_size
    inputs = {"observation": np.full((1, size), 0.25, np.float32)}
    if name == "her":
        inputs = {each.name: np.full((1, 1), 0.25, np.float32) for each in session.get_inputs()}
    if name == "dqn":
        inputs |= {"state": np.ones((1, 4), np.float32), "is_init": np.ones(1, bool)}
    assert session.run(None, inputs)[0][0].tolist() == pytest.approx(
        EXPECTED[version][name]["action"], abs=1e-5
    )


@pytest.mark.parametrize("version", COMMANDS)
def test_all_are_reported_under_their_algorithms_names(version):
    main(["report", ".", "-o", "report.md"])
    lines = Path("report.md").read_text().splitlines()
    rows = [line.split(" | ")[1:3] for line in lines if line.startswith("| ")][1:]
    assert ["sac-lag", "1"] in rows
    assert any(label.startswith("td3") and seeds == "2" for label, seeds in rows)
    assert version == "v1" or ["myopic", "1"] in rows
