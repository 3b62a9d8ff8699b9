"""Our side of what differs on other machines, tried with each system's answers."""

import json
import os
import platform
import shutil
import signal
import subprocess
import sys
import types
from pathlib import Path
from unittest import mock

import pytest
import torch

import tdrl
from tdrl import children, system
from tdrl.cli import main
from tdrl.collectors import PrivateBroker
from tdrl.datasets.minari import import_minari
from tdrl.envs.simulators.mujoco_setup import working_backend
from tdrl.files import write_atomically
from tdrl.learners.team import Team
from tdrl.tracing import toolchain
from tdrl.training.signals import StopSignals
from tests.helpers import ROOT, episode, resume, small_run
from tests.tracing.programs import program_of

EACH = [system.LINUX, system.MACOS, system.WINDOWS]


@pytest.fixture
def on(monkeypatch):
    def pretend(answers):
        monkeypatch.setattr(system, "current", lambda: answers)
        if answers is system.WINDOWS and os.name == "posix":
            monkeypatch.setattr(signal, "SIGBREAK", signal.SIGUSR1, raising=False)

    return pretend


def test_one_module_asks_which_system_it_is(monkeypatch):
    words = ("sys.platform", "os.name", "platform.system", "platform.machine")
    files = (ROOT / "tdrl").rglob("*.py")
    asking = [f.name for f in files if any(w in f.read_text("utf-8") for w in words)]
    assert asking == ["system.py"]
    for name, answers in zip(("linux", "darwin", "win32"), EACH, strict=True):
        monkeypatch.setattr(sys, "platform", name)
        assert system.current() is answers


@pytest.mark.parametrize(
    ("answers", "backend"), list(zip(EACH, ["egl", "glfw", "glfw"], strict=True))
)
def test_each_system_renders_with_a_backend_that_dm_control_takes(
    on, monkeypatch, answers, backend
):
    on(answers)
    monkeypatch.delenv("MUJOCO_GL", raising=False)
    monkeypatch.setattr("tdrl.envs.simulators.mujoco_setup._renders", lambda _: True)
    assert working_backend() == backend


@pytest.mark.parametrize(("answers", "name"), list(zip(EACH, ["lo", "lo0", None], strict=True)))
def test_ranks_on_one_machine_name_only_an_interface_that_exists(on, monkeypatch, answers, name):
    on(answers)
    ranks = {"RANK": "0", "WORLD_SIZE": "2", "MASTER_ADDR": "localhost", "MASTER_PORT": "1"}
    monkeypatch.setattr("tdrl.learners.team.dist", mock.Mock())
    monkeypatch.delenv("GLOO_SOCKET_IFNAME", raising=False)
    with mock.patch.dict(os.environ, ranks), Team.joined():
        assert os.environ.get("GLOO_SOCKET_IFNAME") == name


@pytest.mark.parametrize(
    ("answers", "machine", "expected"),
    [
        (system.LINUX, "x86_64", {"g++", "-march=native", "-fopenmp"}),
        (system.LINUX, "aarch64", {"g++", "-mcpu=native", "-fopenmp"}),
        (system.MACOS, "arm64", {"clang++"}),
    ],
)
def test_each_system_gets_its_compiler_and_flags(
    on, monkeypatch, tmp_path, answers, machine, expected
):
    on(answers)
    words = set()
    for name in ("CXX", "TDRL_CXXFLAGS"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("TDRL_CACHE", str(tmp_path))
    monkeypatch.setattr(platform, "machine", lambda: machine)
    monkeypatch.setattr(shutil, "which", str)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    monkeypatch.setattr(children, "run", lambda command, _: words.update(command) or (1, "error"))
    with pytest.raises(toolchain.CompileError):
        toolchain._runtime()
    assert words & {"g++", "clang++", "-march=native", "-mcpu=native", "-fopenmp"} == expected


@pytest.mark.skipif(os.name != "posix", reason="Windows compiles nothing")
def test_a_compiler_without_openmp_still_compiles(monkeypatch):
    library = toolchain._library

    def without_openmp(code, options):
        if "-fopenmp" in options:
            raise toolchain.CompileError("the compiler failed (linker command failed)")
        return library(code, options)

    monkeypatch.setattr(toolchain, "_library", without_openmp)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    x = torch.randn(40, 40)
    torch.testing.assert_close(program_of(lambda: [x @ x]).run(), [x @ x])


def test_windows_trains_and_resumes_uncompiled_and_says_why(on, tmp_path, caplog):
    on(system.WINDOWS)
    small_run("sac", tmp_path, env="tests.toys:Reach", steps=40, warmup=20, learner="compiled")
    assert tdrl.Result(resume("sac", tmp_path, steps=60, learner="eager")).step == 60
    assert "cannot be compiled on Windows" in caplog.text


def test_windows_refuses_what_needs_fork_or_a_private_broker(on):
    on(system.WINDOWS)
    with pytest.raises(tdrl.TdrlError, match="needs fork, which Windows lacks"):
        tdrl.make_env("tests.toys:Reach", subprocess=True)
    with pytest.raises(tdrl.TdrlError, match=r"cannot run on Windows.*--broker"):
        PrivateBroker()


def test_windows_waits_for_a_files_reader(on, monkeypatch, tmp_path):
    on(system.WINDOWS)
    refusals, replace = [PermissionError(13, "Access is denied")] * 3, Path.replace

    def beside_a_reader(source, target):
        if refusals:
            raise refusals.pop()
        return replace(source, target)

    monkeypatch.setattr(Path, "replace", beside_a_reader)
    write_atomically(tmp_path / "a", b"old")
    refusals += [PermissionError(13, "Access is denied")] * 1000
    monkeypatch.setattr(system, "_SECONDS_FOR_READERS", 0.1)
    with pytest.raises(tdrl.TdrlError, match=r"Access is denied\. It is unchanged"):
        write_atomically(tmp_path / "a", b"new")
    assert (tmp_path / "a").read_bytes() == b"old"


def test_windows_never_renames_a_folder_whose_files_are_mapped(on, monkeypatch, tmp_path):
    on(system.WINDOWS)
    renamed, rename = [], Path.rename
    monkeypatch.setattr(Path, "rename", lambda a, b: renamed.append(a) or rename(a, b))
    with tdrl.buffers.transfer.new_buffer(
        tmp_path / "data", 100, tdrl.buffers.DataOrigin()
    ) as buffer:
        buffer.add_episode(episode(0, 5))
    assert renamed and buffer.path not in renamed
    assert len(tdrl.EpisodicBuffer.open(tmp_path / "data")) == 5


def test_windows_keeps_children_in_a_job_and_stops_them_with_ctrl_break(on, monkeypatch, tmp_path):
    on(system.WINDOWS)
    jobs, popen = mock.Mock(JOB_OBJECT_LIMIT_KILL_ON_JOB_CLOSE=0x2000), mock.Mock()
    jobs.QueryInformationJobObject.return_value = {"BasicLimitInformation": {"LimitFlags": 0}}
    api = types.SimpleNamespace(error=OSError, OpenProcess=lambda *arguments: arguments[-1])
    monkeypatch.setitem(sys.modules, "win32job", jobs)
    monkeypatch.setitem(sys.modules, "win32api", api)
    monkeypatch.setattr(subprocess, "Popen", popen)
    monkeypatch.setattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0x200, raising=False)
    monkeypatch.setattr(signal, "CTRL_BREAK_EVENT", 1, raising=False)
    job = jobs.CreateJobObject.return_value
    with children.Family() as family:
        child = family.start(["run"])
        family.ask_to_stop()
        assert not child.kill.called and not job.Close.called
    popen.assert_called_once_with(["run"], creationflags=0x200, stdin=subprocess.DEVNULL)
    jobs.AssignProcessToJobObject.assert_called_once_with(job, child.pid)
    limits = jobs.SetInformationJobObject.call_args.args[2]
    assert limits == {"BasicLimitInformation": {"LimitFlags": 0x2000}} and job.Close.called
    child.send_signal.assert_called_once_with(1)
    with StopSignals(tmp_path) as signals:
        signal.raise_signal(signal.SIGBREAK)
    assert signals.received == signal.SIGBREAK


def test_without_fork_workers_are_programs_with_no_password_in_their_words(on, monkeypatch):
    on(system.MACOS)
    start = mock.Mock(**{"return_value.wait.return_value": 0})
    monkeypatch.setattr(children.Family, "start", start)
    with pytest.raises(SystemExit) as stop:
        main(
            [
                "worker",
                "--broker",
                "amqp://a:secret@127.0.0.1/",
                "--processes",
                "2",
                "--env-kwargs",
                "g=1",
            ]
        )
    (command,), options = start.call_args
    assert not stop.value.code and start.call_count == 2 and "secret" not in str(command)
    assert options["env"]["TDRL_BROKER_PASSWORD"] == "secret"
    monkeypatch.setattr("tdrl.cli.worker._work", work := mock.Mock())
    main(command[3:])
    assert (work.call_args.args[0].env_kwargs, work.call_args.args[0].patience) == (
        ['{"g": 1}'],
        600,
    )


def test_an_arrow_dataset_without_pyarrow_is_told(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    metadata = {"data_format": "arrow", "observation_space": "", "action_space": ""}
    (tmp_path / "metadata.json").write_text(json.dumps(metadata))
    with pytest.raises(tdrl.TdrlError, match=r"Arrow's format.*pip install pyarrow"):
        import_minari(str(tmp_path), tmp_path / "buffer")


@pytest.mark.parametrize("source", ["{}\ndef build(): ...", "def build():\n    {}"])
def test_an_env_that_needs_labmaze_is_told(monkeypatch, tmp_path, source):
    monkeypatch.setitem(sys.modules, "labmaze", None)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / f"{tmp_path.name}.py").write_text(source.format("import labmaze"))
    with pytest.raises(tdrl.TdrlError, match=r"needs labmaze.*Python 3\.11 or 3\.12"):
        tdrl.make_env(f"{tmp_path.name}:build")
