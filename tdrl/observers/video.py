"""Recording a run's policy. It happens in a child process, since a broken GL stack aborts."""

import json
import os
import subprocess
import sys
import tempfile
import threading
from contextlib import suppress
from pathlib import Path

from tdrl.envs.mujoco_setup import NO_GL, working_backend

_SECONDS_PER_EPISODE = 300


class Recorder:
    """Films the policy that is saved in `run_dir`. The child stays for the next video."""

    def __init__(self, run_dir: Path, seed: int) -> None:
        self._arguments = [str(run_dir), str(seed)]
        self._child: subprocess.Popen[str] | None = None
        self.problem: str | None = None
        """Why there are no videos. Once there is one, it tries no more."""

    def record(self, path: Path, episodes: int, seconds: float) -> bool:
        if self.problem is not None:
            return False
        child = self._child = self._child or self._start()
        assert child.stdin is not None and child.stdout is not None
        watchdog = threading.Timer(
            _SECONDS_PER_EPISODE * episodes * max(seconds / 10, 1), child.kill
        )
        watchdog.start()
        try:
            with suppress(OSError):
                print(json.dumps([str(path), episodes, seconds]), file=child.stdin, flush=True)
            reply = child.stdout.readline().strip()
        finally:
            watchdog.cancel()
        if reply != "done":
            self._errors.seek(0)
            crash = (self._errors.read().strip().splitlines() or ["the renderer crashed or hung"])[
                -1
            ]
            self.problem = reply or (crash if self._has_gl else NO_GL)
            self.close()
        return self.problem is None

    def close(self) -> None:
        if self._child is not None:
            self._child.kill()
            with suppress(OSError):
                self._child.communicate()
            self._errors.close()
            self._child = None

    def _start(self) -> "subprocess.Popen[str]":
        environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
        environment.setdefault("SDL_VIDEODRIVER", "dummy")
        environment.setdefault("SDL_AUDIODRIVER", "dummy")
        backend = working_backend()
        self._has_gl, environment["MUJOCO_GL"] = backend is not None, backend or "disable"
        environment.pop("PYOPENGL_PLATFORM", None)
        self._errors = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115
        return subprocess.Popen(
            [sys.executable, "-m", "tdrl.observers.renderer", *self._arguments],
            env=environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._errors,
            text=True,
            start_new_session=True,  # Ctrl-C is for the run
        )
