"""Whole runs in processes of their own: failures, clean exits, and several learners."""

import os
import signal
import time
from contextlib import suppress
from functools import partial

import psutil
import pytest
import torch

from tdrl import EpisodicBuffer
from tdrl.collectors import PrivateBroker
from tdrl.collectors.rabbitmq.broker import free_ports
from tdrl.files import load_tree
from tdrl.training.checkpoint import read_checkpoint
from tests.distributed import TAGGED, assert_exactly_once, confirmed_in, url_of, wait_until
from tests.helpers import metrics, python, resume, small_flags, start_python

QUIET = {"env": TAGGED, "steps": 10**7, "warmup": 10**8, "num_envs": 2, "log_every": 50}
QUIET |= {"eval_every": 0, "eval_episodes": 0, "checkpoint_every": 330, "capacity": 10**6}


@pytest.fixture
def children():
    started = []
    yield started
    for child in started:
        child.kill()
        child.communicate()


def logged_step(run_dir):
    with suppress(OSError, ValueError, IndexError):
        return metrics(run_dir)[-1]["step"]
    return 0


def saved_step(run_dir):
    return read_checkpoint(run_dir / "checkpoints" / "latest.safetensors")["run"]["step"]


def goes_on(run_dir):
    before = logged_step(run_dir)
    wait_until(lambda: logged_step(run_dir) > before + 400)


def left_alive(processes):
    with suppress(psutil.NoSuchProcess):
        return [p for p in processes if p.is_running() and p.status() != psutil.STATUS_ZOMBIE]
    return left_alive(processes)


@pytest.mark.slow
def test_every_confirmed_step_survives_kills_and_pauses(rabbitmq, tmp_path, children):
    run_dir, logs = tmp_path / "run", [tmp_path / "first", tmp_path / "second"]
    with PrivateBroker(tmp_path / "broker") as broker:
        url = url_of(broker, "?heartbeat=2")
        flags = small_flags(**QUIET, broker=url, run_dir=run_dir)
        children += [start_python("-m", "tdrl", "train", "sac", *flags)]
        children += [start_python("-m", "tests.distributed", log, BROKER=url) for log in logs]
        learner, doomed, survivor = children
        wait_until(lambda: all(map(confirmed_in, logs)))
        doomed.kill()
        goes_on(run_dir)
        for paused in (learner, survivor):
            paused.send_signal(signal.SIGSTOP)
            time.sleep(10)
            paused.send_signal(signal.SIGCONT)
            goes_on(run_dir)
        os.killpg(int((broker.folder / "node.pid").read_text()), signal.SIGKILL)
        broker.stop()
        broker.start()
        goes_on(run_dir)
        learner.kill()
        printed = "".join(learner.communicate())
        broker.stop()  # with all that the learner had not committed back in the queue
        broker.start()
        resume("sac", run_dir, steps=saved_step(run_dir) + 1000, broker=url)
        assert survivor.wait(60) == 0
    assert_exactly_once(run_dir, confirmed_in(*logs))
    assert max(row["workers/reconnects"] for row in metrics(run_dir)) >= 2
    files = [file.read_bytes() for file in tmp_path.rglob("*") if file.is_file()]
    assert not any(broker.address.password.encode() in text for text in [printed.encode(), *files])


@pytest.mark.slow
def test_a_private_broker_and_its_workers_leave_with_the_learner(rabbitmq, tmp_path, children):
    flags = small_flags(**QUIET, workers=2, run_dir=tmp_path)
    for number in (signal.SIGKILL, signal.SIGINT):
        children.append(learner := start_python("-m", "tdrl", "train", "sac", *flags))
        goes_on(tmp_path)
        family = psutil.Process(learner.pid).children(recursive=True)
        password = next(filter(None, (p.environ().get("TDRL_BROKER_PASSWORD") for p in family)))
        assert not any(password in word for process in family for word in process.cmdline())
        listening = [c for p in family for c in p.net_connections() if c.status == "LISTEN"]
        assert listening and {c.laddr.ip for c in listening} <= {"127.0.0.1", "::1"}
        learner.send_signal(number)
        assert "Traceback" not in learner.communicate(timeout=120)[1]
        wait_until(lambda family=family: not left_alive(family), 20)
        flags = ["--resume", tmp_path]
    resume("sac", tmp_path, steps=saved_step(tmp_path) + 300)
    assert not left_alive(
        [p for p in psutil.Process().children() if str(tmp_path) in str(p.cmdline())]
    )
    assert not (tmp_path / "broker").exists()
    assert_exactly_once(tmp_path, EpisodicBuffer.open(tmp_path)[:1]["observation"].tolist())


@pytest.mark.slow
def test_two_ranks_stay_identical_and_equal_one_learner(tmp_path):
    address = ["--master-addr", "127.0.0.1", "--master-port", free_ports(1)[0]]
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node", 2, *address]
    out, _ = python(*launcher, "-m", "tests.two_ranks", tmp_path)
    assert out.count("Trained for") == 5 and out.count("equals one learner") == 2
    for name in ("sac-lag", "trpo"):
        folders = tmp_path / name, tmp_path / name / "ranks" / "1"
        first, second = (load_tree(f / "policy.safetensors", "tdrl policy", 3) for f in folders)
        torch.testing.assert_close(first["weights"], second["weights"], atol=0, rtol=0)
        assert metrics(folders[0])[-1]["step"] == 480 and metrics(folders[1]) == []
        data = [EpisodicBuffer.open(folder / "buffer")[:]["observation"] for folder in folders]
        assert len(data[0]) == len(data[1]) == 240 and not data[0][0].equal(data[1][0])


@pytest.mark.slow
def two_ranks(children, *arguments):
    place = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_ports(1)[0])}
    children.extend(
        start_python(*arguments, **place, RANK=str(rank), WORLD_SIZE="2") for rank in (0, 1)
    )
    return [child.communicate(timeout=300)[1] for child in children[-2:]]


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 1])
def test_no_rank_saves_alone(workers, tmp_path, children):
    """Rank 1's source fails. With workers, its commits also come due before rank 0's."""
    failing = """if True:
        import os, tdrl.cli, tdrl.errors, tdrl.training
        from tdrl.collectors.rabbitmq import intake
        intake._MAX_CHUNKS = 3 if os.environ["RANK"] == "1" else 1000
        collect = tdrl.training.Run.collect
        def failing(run, *more):
            if run.rank and run.step >= 200:
                raise tdrl.errors.EnvError("It broke.")
            return collect(run, *more)
        tdrl.training.Run.collect = failing
        tdrl.cli.main()"""
    settings = QUIET | {"steps": 400, "checkpoint_every": 160, "steps_per_batch": 10, "num_envs": 1}
    flags = small_flags(**settings, learner="eager", workers=workers, run_dir=tmp_path)
    assert "It broke" in two_ranks(children, "-c", failing, "train", "sac", *flags)[1]
    first, second = map(saved_step, (tmp_path, tmp_path / "ranks" / "1"))
    assert first == second and 160 <= first <= (200 if workers else 160)


@pytest.mark.slow
def test_a_killed_rank_is_named_and_all_resume_from_one_step(tmp_path, children):
    start = partial(two_ranks, children)
    dying = """if True:
        import os, tdrl.cli, tdrl.training
        save = tdrl.training.Run.save
        tdrl.training.Run.save = lambda r: os._exit(9) if r.team.rank and r.step > 80 else save(r)
        tdrl.cli.main()"""
    settings = QUIET | {"steps": 240, "checkpoint_every": 80, "steps_per_batch": 10}
    flags = small_flags(**settings, learner="eager", run_dir=tmp_path)
    error, _ = start("-c", dying, "train", "sac", *flags)
    assert "Rank 0 has lost another rank" in error and "Traceback" not in error
    folders = tmp_path, tmp_path / "ranks" / "1"
    assert list(map(saved_step, folders)) == [160, 80]
    assert "different steps" not in "".join(start("-m", "tdrl", "train", "--resume", tmp_path))
    assert list(map(saved_step, folders)) == [240, 240]
    assert (
        len(EpisodicBuffer.open(folders[0] / "buffer"))
        == len(EpisodicBuffer.open(folders[1] / "buffer"))
        == 120
    )
