"""The workers that a learner starts on its own machine."""

import json
import os
import subprocess
import sys

from tdrl.collectors.rabbitmq.address import PASSWORD_VARIABLE, Address
from tdrl.collectors.rabbitmq.job import Job


class LocalWorkers:
    """They leave when their standard input closes, and so even if the learner is killed."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._process: subprocess.Popen[bytes] | None = None

    @property
    def gone(self) -> bool:
        return self._process is not None and self._process.poll() is not None

    def start(self, address: Address, run: str, job: Job, policy: str | None) -> None:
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

    def stop(self) -> None:
        if self._process is not None:
            try:
                self._process.communicate(timeout=30)
            except subprocess.TimeoutExpired:
                self._process.kill()
                self._process.wait()
