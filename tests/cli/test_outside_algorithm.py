"""An algorithm in a package of its own (tests/outside), installed beside tdrl."""

import ast
import os
import shutil
import sys
import zipfile

import numpy as np
import onnxruntime
import pytest

import tdrl
from tdrl.algorithms import ALGORITHMS
from tdrl.cli import main
from tdrl.results.experiments import experiments
from tdrl.results.runs import find_runs
from tests.distributed import url_of, wait_until
from tests.helpers import ROOT, differences, metrics, python, small_flags, start_python

SOURCE = ROOT / "tests" / "outside"
BRIEF = {"env": "Pendulum-v1", "steps": 200, "warmup": 100, "learner": "eager"}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A folder in which its wheel is unpacked, as an installer would."""
    folder = tmp_path_factory.mktemp("outside")
    project = shutil.copytree(SOURCE, folder / "project")
    python("-c", "import setuptools.build_meta as b; b.build_wheel('dist')", cwd=project)
    with zipfile.ZipFile(next(project.glob("dist/*.whl"))) as wheel:
        wheel.extractall(folder / "site")
    return folder / "site"


@pytest.fixture(autouse=True)
def installed(site, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(site)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(site), str(ROOT)]))
    yield
    for name in [name for name in sys.modules if name.startswith("damped_sac")]:
        del sys.modules[name]


def test_it_uses_public_names_only():
    for file in (SOURCE / "damped_sac").rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            for name in (getattr(node, key, None) for key in ("attr", "name", "module")):
                assert not any(w[0] == "_" != w[-1] for w in (name or "x").split(".")), name


def test_it_is_listed_but_not_imported_for_a_built_in_name(capsys):
    main(["train", "--help"])
    main(["train", "sac", *small_flags(**BRIEF | {"steps": 20})])
    assert "damped-sac" in capsys.readouterr().out and "damped_sac" not in sys.modules
    main(["check", "Pendulum-v1", "--steps", "10"])
    assert "damped-sac" in capsys.readouterr().out and "damped-sac" not in ALGORITHMS


def test_it_has_flags_and_presets(capsys):
    with pytest.raises(SystemExit):
        main(["train", "Damped_SAC", "--preset", "gentle", "--help"])
    text = " ".join(capsys.readouterr().out.split())
    assert "--damping X What the square of an action takes off its reward. (default: 0.5)" in text
    assert "fast|paper|gentle" in text


@pytest.mark.slow
def test_it_learns_compiled_resumes_after_sigkill_and_exports(tmp_path, caplog):
    settings = {"steps": 8000, "warmup": 500, "lr": 3e-3, "polyak": 0.02, "hidden": (64, 64)}
    settings |= {"batch_size": 64, "learner": "compiled", "eval_episodes": 10, "log_every": 500}
    flags = small_flags(**settings, checkpoint_every=1000, damping=0.02)
    main(["train", "damped-sac", *flags, "--run-dir", "whole"])
    last = metrics("whole")[-1]
    assert last["eval/return"] > -300 and last["train/effort"] > 0  # at random, about -1,200
    assert not [record for record in caplog.records if record.levelname == "WARNING"]

    arguments = "-m", "tdrl", "train", "damped-sac", *flags, "--run-dir", "killed"
    child, log = start_python(*arguments, cwd=tmp_path), tmp_path / "killed" / "metrics.jsonl"
    try:
        wait_until(lambda: log.exists() and log.read_text().count("\n") >= 5)
    finally:
        child.kill()
        child.communicate()
    assert not tdrl.Result("killed").finished
    main(["train", "--resume", "killed"])
    assert differences("killed", "whole") == [] and metrics("killed") == metrics("whole")

    main(["export", "whole"])
    observation = np.array([[0.6, 0.8, -1.0]], np.float32)
    (action,) = onnxruntime.InferenceSession("whole/policy.onnx").run(
        None, {"observation": observation}
    )
    assert action[0] == pytest.approx(tdrl.load_policy("whole").act(observation[0]), abs=1e-5)


@pytest.mark.slow
def test_its_seeds_have_their_own_row_in_a_report(capsys):
    main(["train", "damped-sac", *small_flags(**BRIEF), "--seeds", "2", "--run-dir", "runs/own"])
    main(["train", "sac", *small_flags(**BRIEF), "--run-dir", "runs/plain"])
    main(["report", "runs"])
    out = capsys.readouterr().out
    assert "| Pendulum-v1 | damped-sac | 2 |" in out and "| Pendulum-v1 | sac | 1 |" in out
    assert experiments(find_runs(["runs/own"]))[0].settings["damping"] == 0.01


@pytest.mark.slow
def test_workers_collect_for_it(broker):
    flags = small_flags(**BRIEF, broker=url_of(broker), workers=1, run_dir="run")
    main(["train", "damped-sac", *flags])
    assert {"train/effort", "eval/return"} <= metrics("run")[-1].keys()
    assert any(key.startswith("workers/") for key in metrics("run")[-1])
