"""The workers that a learner starts on its own machine. None of them outlives it."""

import gc
import json
import logging
import os
import signal
import subprocess
import sys
import traceback
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from tdrl import system
from tdrl.children import Family, python_environment
from tdrl.collectors.rabbitmq.address import PASSWORD_VARIABLE, Address
from tdrl.collectors.rabbitmq.job import Job
from tdrl.errors import TdrlError, log
from tdrl.secrecy import for_child, hidden, without_secrets

CAN_FORK = system.current().forks_workers


class LocalWorkers:
    """Processes that import their env and policy by name, or else are forks of the learner."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._family: Family | None = None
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
        """Start `tdrl worker`. It imports the job's env, and `policy` if the job describes none."""
        if not self._count:
            return
        flags = {"run": run, "env": job.env, "policy": policy}
        flags["controller"] = job.env_options.get("controller")
        flags |= {"processes": str(self._count), "patience": "inf"}
        kwargs = job.env_options.get("kwargs") or {}
        self._family = Family()
        self._process = start_worker(self._family, address, flags, kwargs, attached=True)

    def fork(self, work: Callable[[], object]) -> None:
        """Call `work` in forks of this process, which have its objects without any pickling."""
        sys.stdout.flush()
        sys.stderr.flush()
        self._forks, self._family = [], Family()
        with self._family.forking():
            for _ in range(self._count):
                self._forks.append(os.fork() or _serve(work))

    def stop(self) -> None:
        """End the workers, and wait until they have exited."""
        forks, self._forks, self._process = self._forks or [], None, None
        for pid in forks:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
        if self._family is not None:
            self._family.end()


def start_worker(
    family: Family, address: Address, flags: dict[str, Any], kwargs: dict[str, Any], attached: bool
) -> "subprocess.Popen[bytes]":
    """Start `tdrl worker` with the `flags` that are not None, and no secret among its words."""
    given = [f"--{name}={value}" for name, value in flags.items() if value is not None]
    if attached:
        given.append("--attached")
    given += ["--env-kwargs", json.dumps(hidden(kwargs))]
    own = {PASSWORD_VARIABLE: address.password} | for_child({"env_kwargs": kwargs})
    command = [sys.executable, "-m", "tdrl", "worker", f"--broker={address.url}", *given]
    return family.start(command, env=python_environment() | own)


def _serve(work: Callable[[], object]) -> NoReturn:
    status = 1
    try:
        _leave_learner()
        work()
        status = 0
    except TdrlError as error:
        print(without_secrets(f"A worker has stopped: {error}"), file=sys.stderr, flush=True)
    except BaseException:
        print(without_secrets(traceback.format_exc()), file=sys.stderr, flush=True)
    finally:
        os._exit(status)  # the learner's exit handlers would commit its buffer


def _leave_learner() -> None:
    gc.freeze()  # the learner's garbage is not ours to finalise
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_DFL)
    torch.set_num_threads(1)  # the learner's thread pool did not come along
    log.setLevel(logging.ERROR)
