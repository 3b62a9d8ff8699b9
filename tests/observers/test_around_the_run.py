"""Loggers, videos, callbacks and groups of runs."""

import json
import runpy
import signal
import subprocess
import sys
from types import SimpleNamespace
from unittest import mock

import imageio.v2 as imageio
import numpy as np
import psutil
import pytest
import wandb
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from wandb.proto import wandb_internal_pb2

import tdrl
from tdrl.cli import main
from tdrl.observers.loggers import KINDS, _is_offline
from tests.distributed import wait_until
from tests.helpers import (
    ROOT,
    SMALL,
    differences,
    metrics,
    python,
    resume,
    small_flags,
    small_run,
    start_python,
)
from tests.training.test_resume import Crash, crash_at

TINY = {"env": "Pendulum-v1", "max_episode_steps": 10, "warmup": 10**6, "eval_episodes": 1}


@pytest.fixture(autouse=True)
def wandb_offline(monkeypatch, tmp_path):
    monkeypatch.setenv("WANDB_MODE", "offline")
    for name in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / "wandb-home"))
    yield
    if "wandb" in sys.modules:
        sys.modules["wandb"].teardown()


def wandb_records(run_dir):
    """W&B's files are LevelDB logs: blocks of 32 KiB, with a 7-byte header before each fragment."""
    for path in sorted(run_dir.glob("wandb/offline-run-*/*.wandb")):
        content, at, record = path.read_bytes(), 7, b""
        while at + 7 <= len(content):
            size, kind = int.from_bytes(content[at + 4 : at + 6], "little"), content[at + 6]
            record, at = record + content[at + 7 : at + 7 + size], at + 7 + size
            at += -at % 32768 if -at % 32768 < 7 else 0
            if kind in (1, 4):
                yield wandb_internal_pb2.Record.FromString(record)
                record = b""


def wandb_rows(run_dir):
    return [
        {
            item.key or "/".join(item.nested_key): json.loads(item.value_json)
            for item in r.history.item
        }
        for r in wandb_records(run_dir)
        if r.HasField("history")
    ]


def both_logs(run_dir, key):
    events = EventAccumulator(str(run_dir / "tensorboard"), purge_orphaned_data=False).Reload()
    theirs = [(row["step"], np.float32(row[key])) for row in wandb_rows(run_dir) if key in row]
    return sorted((event.step, np.float32(event.value)) for event in events.Scalars(key)), sorted(
        theirs
    )


def test_late_and_resumed_rows_keep_their_own_steps(tmp_path):
    for kind, logger_class in KINDS.items():
        (tmp_path / kind).mkdir()
        for steps in ([1000, 900], [800]):
            logger = logger_class(tmp_path / kind, "name", "group", {})
            for step in steps:
                logger.log(step, {"eval/return": step / 100})
            logger.close()
    assert both_logs(tmp_path, "eval/return") == ([(800, 8), (900, 9), (1000, 10)],) * 2


def test_both_loggers_follow_a_run_through_a_crash(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["train.py", "--broker", "amqp://me:hunter2@127.0.0.1"])
    settings = {"steps": 200, "log_every": 40, "checkpoint_every": 100, "experiment": "trial"}
    settings |= {"wandb_name": "first try", "wandb_tags": ("new", "sac")}
    crash_at(monkeypatch, 170)
    with pytest.raises(Crash):
        small_run("sac", tmp_path / "run", **TINY, **settings, logger=("tensorboard", "wandb"))
    run_dir = resume("sac", tmp_path / "run", video=True)
    expected = [(row["step"], np.float32(row["train/return"])) for row in metrics(run_dir)]
    assert len(expected) == 5 and both_logs(run_dir, "train/return") == (expected, expected)
    starts = [record.run for record in wandb_records(run_dir) if record.HasField("run")]
    assert len({start.run_id for start in starts}) == 1 and starts[0].run_group == "trial"
    assert all(start.resume and not start.host and not start.git.commit for start in starts)
    sent = repr([start.config for start in starts])
    assert str(tmp_path) not in sent and not list(run_dir.rglob("requirements.txt"))
    assert (starts[-1].display_name, starts[-1].tags) == ("first try", ["new", "sac"])
    assert {item.key: item.value_json for item in starts[0].config.update}["algorithm"] == '"sac"'
    events = EventAccumulator(str(run_dir / "tensorboard")).Reload()
    assert events.Images("eval/video")[0].encoded_image_string[:3] == b"GIF"
    assert list(run_dir.glob("wandb/offline-run-*/files/media/videos/eval/*.mp4"))
    assert not any(b"hunter2" in file.read_bytes() for file in run_dir.rglob("*") if file.is_file())


@pytest.mark.parametrize(
    ("mode", "logged_in", "offline"),
    [("online", True, False), ("online", False, True), ("offline", True, True)],
)
def test_wandb_itself_says_whether_it_is_logged_in(mode, logged_in, offline):
    login = mock.create_autospec(wandb.login, return_value=logged_in)
    setup = SimpleNamespace(settings=wandb.Settings(mode=mode))
    assert _is_offline(SimpleNamespace(run=None, setup=lambda: setup, login=login)) == offline
    assert login.call_args_list == [mock.call(prompt=False, verify=False)] * (mode == "online")


def test_wandbs_own_variables_count_and_an_id_that_was_cut_heals(tmp_path, monkeypatch):
    for name, value in {"NAME": "mine", "RUN_GROUP": "ours", "TAGS": "a,b"}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    (tmp_path / "wandb").mkdir()
    (tmp_path / "wandb" / "id").touch()
    KINDS["wandb"](tmp_path / "wandb", "name", "group", {"wandb_tags": ["c"]}).close()
    start = next(record.run for record in wandb_records(tmp_path) if record.HasField("run"))
    assert (start.display_name, start.run_group, start.tags) == ("mine", "ours", ["a", "b", "c"])
    assert start.run_id == (tmp_path / "wandb" / "id").read_text() != ""
    with pytest.raises(tdrl.TdrlError, match="1 to 64 characters"):
        tdrl.train("sac", logger="wandb", wandb_tags="x" * 65)


@pytest.mark.slow
def test_fifty_recorded_evaluations_level_off(tmp_path):
    def measure(row):
        family = [psutil.Process(), *set(psutil.Process().children(recursive=True)) - before]
        use.append([len(family), *(sum(f(p) for p in family) for f in figures)])

    use, before = [], set(psutil.Process().children(recursive=True))
    figures = psutil.Process.num_fds, lambda process: process.memory_info().rss / 2**20
    settings = {"steps": 1000, "eval_every": 20, "video_every": 20, "max_episode_steps": 2}
    settings |= {"video": True, "video_format": "gif", "video_episodes": 2, "run_dir": tmp_path}
    tdrl.train("sac", **SMALL | TINY | settings, callbacks=[measure])
    assert len(list(tmp_path.glob("videos/*.gif"))) == len(use) == 50
    assert len(imageio.mimread(tmp_path / "videos" / "step_20.gif")) == 2  # a frame of each episode
    processes, files, megabytes = np.subtract(use[-1], use[10])
    assert processes == 0 and files <= 2 and megabytes < 30
    assert set(psutil.Process().children(recursive=True)) <= before


def test_a_callback_ends_a_run_in_good_order(tmp_path):
    settings = SMALL | TINY | {"steps": 1e3, "log_every": 40, "eval_every": 0, "run_dir": tmp_path}
    result = tdrl.train("SAC", **settings, callbacks=[lambda row: row["step"] >= 80])
    assert (result.step, result.finished) == (80, False) and result.eval_return < 0
    assert result.policy().act([1, 0, 0]).shape == (1,)
    assert tdrl.train("sac", resume=result).finished
    with pytest.raises(tdrl.TdrlError, match="Did you mean batch_size"):
        tdrl.train("sac", batchsize=3)


def test_the_optuna_recipe_prunes(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("optuna.Trial.should_prune", lambda trial: trial.number == 1)
    path = str(ROOT / "recipes" / "custom_optuna_search.py")
    flags = f"--env tests.toys:Reach --steps 80 --trials 2 --run-dir {tmp_path}"
    monkeypatch.setattr(sys, "argv", [path, *flags.split()])
    runpy.run_path(path, run_name="__main__")
    assert "Best: {'lr'" in capsys.readouterr().out
    assert [tdrl.Result(tmp_path / f"trial{n}").step for n in (0, 1)] == [80, 20]


@pytest.mark.slow
def test_a_group_outlives_a_failure_and_resumes_as_a_whole(tmp_path):
    repository, group = tmp_path / "code", tmp_path / "group"
    repository.mkdir()
    script = repository / "mine.py"
    script.write_text((ROOT / "recipes" / "td3_dmc.py").read_text())
    for command in ("init -q", "add .", "-c user.name=x -c user.email=x commit -qm x"):
        subprocess.run(["git", *command.split()], cwd=repository, check=True)
    script.write_text(script.read_text() + "# edited\n")
    (tmp_path / "glitch").write_text("reward")
    environment = {
        "cwd": repository,
        "PYTHONPATH": str(ROOT),
        "TOY_GLITCH": str(tmp_path / "glitch"),
    }
    settings = {"steps": 300, "warmup": 10**6, "num_envs": 1, "eval_episodes": 1}
    envs = ["--env", "tests.toys:Glitch", "pendulum_v1"]
    child = start_python(
        script, *small_flags(**settings, run_dir=group, seed=4), *envs, **environment
    )
    out, err = child.communicate(timeout=300)
    assert child.returncode == 1 and "1 of 2 runs failed" in err and "its reward is nan" in out
    good = group / "Pendulum-v1_seed4"
    assert (good / "source" / "mine.py").read_text() == script.read_text()
    assert "+# edited" in (good / "source" / "uncommitted.diff").read_text()
    assert (
        differences(
            good, small_run("td3", tmp_path / "alone", env="Pendulum-v1", seed=4, **settings)
        )
        == []
    )
    (tmp_path / "glitch").unlink()
    python("-m", "tdrl", "train", "--resume", group, "--steps", 400, **environment)
    assert [metrics(run)[-1]["step"] for run in group.glob("*_seed4")] == [400, 400]


def test_a_group_shares_the_cores_by_each_runs_threads(tmp_path, monkeypatch):
    monkeypatch.setattr("tdrl.groups.supervisor.cores", lambda: 8)
    monkeypatch.setattr(
        "tdrl.groups.supervisor._show_progress", lambda supervisor, _: jobs.append(supervisor.jobs)
    )
    jobs = []
    for threads in ("1", "4", "16"):
        monkeypatch.setenv("OMP_NUM_THREADS", threads)
        main(["train", "dqn", "--seeds", "9", "--run-dir", str(tmp_path / threads)])
    assert jobs == [8, 2, 1]


@pytest.mark.slow
def test_ctrl_c_saves_every_seed(tmp_path, capsys):
    flags = small_flags(**TINY, steps=10**8, run_dir=tmp_path / "g", log_every=100)
    child = start_python("-m", "tdrl", "train", "sac", *flags, "--seeds", 3, "--jobs", 2)
    try:
        wait_until(
            lambda: sum(f.stat().st_size > 0 for f in tmp_path.glob("g/*/metrics.jsonl")) == 2
        )
        family = psutil.Process(child.pid).children(recursive=True)
        child.send_signal(signal.SIGINT)
        assert f"--resume {tmp_path / 'g'}" in child.communicate(timeout=120)[1]
    finally:
        child.kill()
    assert len(family) == 4  # each run, and the shell that guards it
    assert not any(process.is_running() for process in family)
    assert all(len(tdrl.EpisodicBuffer.open(run)) >= 100 for run in tmp_path.glob("g/*_seed[01]"))
    with pytest.raises(SystemExit):
        main(["train", "--resume", str(tmp_path / "g"), "--lr", "0.5"])
    assert "cannot change --lr" in capsys.readouterr().err


@pytest.mark.parametrize("command", ["", "eval", "export", "plot", "report", "check", "worker"])
def test_help_answers_without_torch(command):
    out, imports = python("-X", "importtime", "-m", "tdrl", *command.split(), "--help")
    assert "usage: tdrl" in out and "torch" not in imports
