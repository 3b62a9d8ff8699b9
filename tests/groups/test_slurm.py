"""Groups and searches as jobs on a real Slurm node."""

import json
import logging
import os
import signal
import subprocess
import time
from pathlib import Path

import pytest

import tdrl
from tdrl import TdrlError
from tdrl.algorithms import SACConfig
from tdrl.cli import main
from tdrl.cli.settings import read_settings
from tdrl.groups.slurm import slurm_options
from tests import toys
from tests.distributed import wait_until
from tests.groups import cluster
from tests.groups.tiny import TINY, refusal, stored
from tests.helpers import differences, metrics, small_flags
from tests.leftovers import forked


class Held(toys.Reach):
    """Crawls from its 35th step on, and leaves a sign of that, while a file says so."""

    taken = 0

    def __init__(self, holds=False):
        super().__init__()
        self.holds = holds

    def step(self, action):
        self.taken += 1
        if self.holds and self.taken > 35 and Path("hold").exists():
            Path("held").touch()
            time.sleep(0.2)
        return super().step(action)


@pytest.fixture(scope="module")
def node():
    if not cluster.can_start():
        pytest.skip("a Slurm node takes Slurm's packages, and root")
    with cluster.cluster() as variables:
        yield variables


@pytest.fixture
def slurm(node, monkeypatch):
    for name, value in node.items():
        monkeypatch.setenv(name, value)
    return lambda *words: subprocess.run(words, capture_output=True, text=True).stdout


@pytest.mark.slow
def test_a_sweep_whose_job_is_requeued_twice_ends_with_the_weights_of_local_runs(slurm, capsys):
    settings = TINY | {"env": f"{__name__}:Held", "steps": 300, "updates_per_step": 0.1}
    words = ["train", "sac", *small_flags(**settings), "--sweep", "holds=false,true"]
    on_slurm = [*words, "--run-dir", "group", "--launcher", "slurm", "--slurm", "time=9"]
    held = Path("group/tests_groups_test_slurm_Held_holds=True_seed0")
    Path("hold").touch()
    with forked(lambda: main(on_slurm), Path.cwd()) as command:
        wait_until(Path("held").exists, 240)
        os.kill(command.pid, signal.SIGKILL)  # the jobs do not need it
    ids = json.loads(Path("group/.slurm/jobs.json").read_text())
    job = ids[held.name]
    assert slurm("squeue", "-hj", job, "-o", "%l %C").split() == ["9:00", "1"]

    # Slurm takes the node back, and later it warns that the time is up.
    for words_of_slurm in (["scontrol", "requeue"], ["scancel", "--signal=USR2"]):
        slurm(*words_of_slurm, job)
        wait_until(lambda: slurm("squeue", "-hj", job, "-o", "%T").strip() == "PENDING", 120)
        Path("held").unlink()
        if "scancel" in words_of_slurm:
            Path("hold").unlink()
        # Slurm would wait two minutes, so that nothing of the old job reaches the new one.
        time.sleep(4)
        slurm("scontrol", "update", f"JobId={job}", "StartTime=now")
        wait_until(lambda: Path("held").exists() or not Path("hold").exists(), 240)
    main(on_slurm)
    assert json.loads(Path("group/.slurm/jobs.json").read_text()) == ids
    assert Path(f"{held}.log").read_text().count("Stopped.") == 2

    main([*words, "--run-dir", "local"])
    for name in stored()["runs"]:
        ours, theirs = Path("group", name), Path("local", name)
        assert differences(ours, theirs) == [] and metrics(ours) == metrics(theirs)


@pytest.mark.slow
def test_what_slurm_refuses_is_said_and_can_be_put_right(slurm, capsys, monkeypatch):
    words = ["train", "sac", *small_flags(**TINY), "--run-dir", "group", "--launcher", "slurm"]
    handler = logging.FileHandler("own.log", "w")
    assert "invalid partition" in refusal(capsys, *words, "--slurm", "partition=moon").lower()
    assert "unrecognized option" in refusal(capsys, *words, "--slurm", "partiton=main")
    assert not Path("group").exists()
    fails = refusal(capsys, *words, "--slurm", "partition=main", "setup=exit 1")
    assert "Slurm's own log" in fails
    assert handler.stream is not None  # importing submitit has not closed it
    handler.close()
    assert "--slurm 'setup=exit 1'" in refusal(capsys, "train", "--resume", "group")
    for name, value in {"JOB_ID": "99", "CPU_BIND": "mask_cpu:0x80000000", "NTASKS": "4"}.items():
        monkeypatch.setenv(f"SLURM_{name}", value)  # as in a notebook that is itself a job
    (run,) = tdrl.train("sac", resume="group", slurm={"setup": None})
    assert run.finished and stored()["slurm"] == {"partition": "main"}
    folders = {file.parent for file in Path("group").rglob("*.pkl")}
    assert [folder.stat().st_mode & 0o777 for folder in folders] == [0o700, 0o700]


def test_options_cannot_add_lines_to_the_script_or_undo_ours():
    typed = read_settings(SACConfig, ["--slurm", "cpus-per-task=2"])["slurm"]
    assert slurm_options({"mem": "1G"}, typed) == {"mem": "1G", "cpus_per_task": 2}
    for options in ({"mem": "1G\nrm x"}, {"a b": 1}, {"output": "x"}):
        with pytest.raises(TdrlError):
            slurm_options({}, options)
