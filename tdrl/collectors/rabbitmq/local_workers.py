"""The workers that a learner starts on its own machine. None of them outlives it."""

import gc
import json
import logging
import os
import signal
import stat
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

import torch

from tdrl.collectors.rabbitmq.address import PASSWORD_VARIABLE, Address
from tdrl.collectors.rabbitmq.job import Job
from tdrl.errors import TdrlError, log

CAN_FORK = sys.platform == "linux"


class LocalWorkers:
    """Processes that import their env and policy by name, or else are forks of the learner.

    Args:
        count: How many to start.
    """

    def __init__(self, count: int) -> None:
        self._count = count
        self._process: subprocess.Popen[bytes] | None = None
        self._forks: list[int] | None = None

    @property
    def gone(self) -> bool:
        """Whether workers were started, and all of them have exited."""
        if self._forks is not None:
            self._forks = [pid for pid in self._forks if not os.waitpid(pid, os.WNOHANG)[0]]
            return not self._forks
        return self._process is not None and self._process.poll() is not None

    def start(self, address: Address, run: str, job: Job, policy: str | None) -> None:
        """Start `tdrl worker`, which leaves when its standard input closes.

        Args:
            address: The broker.
            run: The run's name there.
            job: The run's job, whose env has to be importable.
            policy: `module:function`, if the job does not describe the policy.
        """
        if not self._count:
            return
        flags = {"broker": address.url, "run": run, "env": job.env, "policy": policy}
        flags |= {"processes": str(self._count), "patience": "inf"}
        given = [f"--{name}={value}" for name, value in flags.items() if value is not None]
        kwargs = job.env_options.get("kwargs") or {}
        given += ["--env-kwargs", *(f"{key}={json.dumps(value)}" for key, value in kwargs.items())]
        secret = {PASSWORD_VARIABLE: address.password}
        self._process = subprocess.Popen(
            [sys.executable, "-m", "tdrl", "worker", "--attached", *given],
            stdin=subprocess.PIPE,
            env={**os.environ, **secret, "PYTHONPATH": os.pathsep.join(sys.path)},
            start_new_session=True,  # Ctrl-C is for the learner, which saves and then stops them
        )

    def fork(self, work: Callable[[], object]) -> None:
        """Call `work` in forks of this process, which have its objects without any pickling."""
        sys.stdout.flush()
        sys.stderr.flush()
        self._forks, learner = [], os.getpid()
        for _ in range(self._count):
            self._forks.append(os.fork() or _serve(work, learner))

    def stop(self) -> None:
        """End the workers, and wait until they have exited."""
        forks, self._forks = self._forks or [], None
        for pid in forks:
            os.kill(pid, signal.SIGKILL)
            with suppress(ProcessLookupError):  # any processes of its envs
                os.killpg(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
        process, self._process = self._process, None
        if process is not None:
            try:
                process.communicate(timeout=30)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()


def _serve(work: Callable[[], object], learner: int) -> NoReturn:
    status = 1
    try:
        _leave(learner)
        work()
        status = 0
    except TdrlError as error:
        print(f"A worker has stopped: {error}", file=sys.stderr, flush=True)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)  # the learner's exit handlers would commit its buffer


def _leave(learner: int) -> None:
    """Make a fork independent of the learner, except that it ends when the learner does."""
    gc.freeze()  # the learner's garbage is not ours to finalise
    os.setsid()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_DFL)
    torch.set_num_threads(1)  # the learner's thread pool did not come along
    log.setLevel(logging.ERROR)
    # The learner's other children wait for their pipes to close.
    nowhere = os.open(os.devnull, os.O_RDWR)
    for descriptor in [int(entry.name) for entry in Path("/proc/self/fd").iterdir()]:
        with suppress(OSError):
            if descriptor > 2 and stat.S_ISFIFO(os.fstat(descriptor).st_mode):
                os.dup2(nowhere, descriptor)

    def watch() -> None:
        while os.getppid() == learner:
            time.sleep(0.2)
        os.killpg(os.getpid(), signal.SIGKILL)

    threading.Thread(target=watch, daemon=True).start()
