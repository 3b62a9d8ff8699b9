"""Recording a run's policy. It happens in a child process, since a broken GL stack aborts."""

import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch

from tdrl import system
from tdrl.children import Family, python_environment
from tdrl.envs.building.registry import is_registered_by_user
from tdrl.envs.simulators.mujoco_setup import NO_GL, choose_backend_again, working_backend
from tdrl.errors import TdrlError, log
from tdrl.protocols import Observer, RunView
from tdrl.secrecy import for_child, without_secrets

_SECONDS_PER_EPISODE = 300
_SECONDS_TO_PREPARE = 20
_MAIN = "from tdrl.global_state import load; load('tdrl.observers.renderer').main()"
_CRASHED = "the renderer crashed or hung"


class VideoObserver(Observer):
    """Films a run's policy whenever a video is due, and at the end.

    Args:
        has_one_env: Whether the simulator exists only once, so that none is left to film on.
        interruptible: Gives a context in which a signal stops the run at once.

    Attributes:
        final: The last video's file, or why there is none; None if none was asked for.
    """

    def __init__(
        self, run_dir: Path, seed: int, has_one_env: bool, interruptible: Callable[[], Any]
    ) -> None:
        self.recorder, self._interruptible = Recorder(run_dir, seed), interruptible
        if has_one_env:
            self.recorder.problem = "it would take a second env"
        self.final: Path | str | None = None
        self._due = self._prepares = False

    def on_start(self, run: RunView) -> None:
        self.recorder.env = run.config.env if run.config.eval_env is None else run.config.eval_env
        self.recorder.films_often, self._prepares = bool(run.config.video_every), run.config.video
        self.recorder.secrets = for_child({"env_kwargs": run.config.env_kwargs})
        if (every := run.config.video_every) and run.step >= every and not run.done:
            filmed = {video.stem for video in run.path.glob("videos/step_*")}
            since = range(run.step - run.step % every, run.step + 1)
            if filmed.isdisjoint(f"step_{step}" for step in since):  # it was killed while filming
                run.policy.save(run.path)
                self._film_progress(run)

    def on_step(self, run: RunView) -> None:
        self._due = run.due(run.config.video_every) and not run.done
        if self._due:  # the recorder films the policy that is saved
            run.request_checkpoint()
        if self._prepares:
            left = run.metrics.seconds * (run.config.steps / max(run.step, 1) - 1)
            if left < _SECONDS_TO_PREPARE:
                self._prepares = False
                self.recorder.prepare()

    def on_checkpoint(self, run: RunView) -> None:
        due, self._due = self._due, False
        if due:
            self._film_progress(run)

    def on_finish(self, run: RunView) -> None:
        run.policy.save(run.path)
        if run.config.video:
            with self._interruptible():
                path = self._film(run, "final")
            self.final = path or without_secrets(f"none: {self.recorder.problem}")

    def on_close(self, run: RunView) -> None:
        self.recorder.close()

    def _film(self, run: RunView, name: str) -> Path | None:
        config = run.config
        path = run.path / "videos" / f"{name}.{config.video_format}"
        if not self.recorder.record(path, config.video_episodes, config.video_seconds):
            return None
        run.notify("on_video", path)
        return path

    def _film_progress(self, run: RunView) -> None:
        can_film = run.config.video and self.recorder.problem is None
        if can_film and not self._film(run, f"step_{run.step}"):
            log.warning(f"There will be no videos: {self.recorder.problem}")


class Recorder:
    """Films the policy that is saved in `run_dir`. A new process stays for the next video."""

    def __init__(self, run_dir: Path, seed: int) -> None:
        self._run_dir, self._seed = run_dir, seed
        self._child: subprocess.Popen[str] | None = None
        self.env: object = None
        """The env to film, as the run was given it."""
        self.films_often = False
        """Whether there will be many videos, which repay the start of a new process."""
        self.secrets: dict[str, str] = {}
        """The environment that gives the child those arguments of the env which are not stored."""
        self.problem: str | None = None
        """Why there are no videos. Once there is one, it tries no more."""

    def prepare(self) -> None:
        """Start the child ahead of the first video, so that it loads while the run goes on."""
        if self._child is None and self.problem is None and not self._forks:
            self._child = self._start()

    def record(self, path: Path, episodes: int, seconds: float) -> bool:
        """Write the first `seconds` of each episode to `path`, and tell whether that worked."""
        if self.problem is not None:
            return False
        timeout = _SECONDS_PER_EPISODE * episodes * max(seconds / 10, 1)
        record = self._in_fork if self._forks and self._child is None else self._in_child
        self.problem = record(path, episodes, seconds, timeout)
        return self.problem is None

    def close(self) -> None:
        """End the child process."""
        if self._child is not None:
            self._family.end()
            with suppress(OSError):
                self._child.communicate()
            self._errors.close()
            self._child = None

    @property
    def _forks(self) -> bool:
        """A fork has nothing to import, but inherits the state of every library in this process."""
        if not isinstance(self.env, str) or not system.current().posix:
            return False
        if is_registered_by_user(self.env):
            return True  # a new process would not know the id
        if self.films_often or not system.current().forks_workers:
            return False
        is_stock = {":", "/"}.isdisjoint(self.env)  # the others bring libraries of their own
        return is_stock and not torch.cuda.is_initialized() and not system.has_loaded_gl()

    def _in_child(self, path: Path, episodes: int, seconds: float, timeout: float) -> str | None:
        child = self._child = self._child or self._start()
        assert child.stdin is not None and child.stdout is not None
        watchdog = threading.Timer(timeout, self._family.end)
        watchdog.start()
        try:
            with suppress(OSError):
                print(json.dumps([str(path), episodes, seconds]), file=child.stdin, flush=True)
            reply = child.stdout.readline().strip()
        finally:
            watchdog.cancel()
        if reply == "done":
            return None
        self._errors.seek(0)
        *_, crash = self._errors.read().strip().splitlines() or [_CRASHED]
        self.close()
        return reply or (crash if working_backend() else NO_GL)

    def _in_fork(self, path: Path, episodes: int, seconds: float, timeout: float) -> str | None:
        """Finding a backend that works takes as long as a short video, so that comes second."""
        film = partial(self._fork_with, (path, episodes, seconds), timeout)
        problem = film(likeliest := os.environ.get("MUJOCO_GL") or system.current().gl_backends[0])
        if problem and working_backend() != likeliest:
            return film(working_backend() or "disable")
        return problem

    def _fork_with(self, video: tuple[Path, int, float], timeout: float, gl: str) -> str | None:
        (replies, theirs), variables = multiprocessing.Pipe(duplex=False), self._variables(gl)

        def film() -> None:
            from tdrl.observers.renderer import Renderer

            os.environ.update(variables)
            torch.set_num_threads(1)
            try:
                choose_backend_again()
                Renderer(self._run_dir, self._seed).film(*video)
                theirs.send_bytes(b"")
            except Exception as error:
                cause = error if isinstance(error, TdrlError) or gl != "disable" else NO_GL
                theirs.send_bytes((" ".join(str(cause).split()) or repr(error)).encode())

        with Family() as family, replies, suppress(EOFError):
            with theirs, Path(os.devnull).open("wb") as nowhere:  # for what env and driver print
                family.fork(film, nowhere)
            if replies.poll(timeout):
                return replies.recv_bytes().decode() or None
        return _CRASHED if gl != "disable" else NO_GL

    def _start(self) -> "subprocess.Popen[str]":
        environment = python_environment() | self._variables(working_backend() or "disable")
        environment.pop("PYOPENGL_PLATFORM", None)
        self._errors = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115
        self._family = Family()
        return self._family.start(
            [sys.executable, "-c", _MAIN, str(self._run_dir), str(self._seed)],
            env=environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._errors,
            text=True,
        )

    def _variables(self, gl: str) -> dict[str, str]:
        return self.secrets | {
            "IMAGEIO_FFMPEG_NO_PREVENT_SIGINT": "1",  # or it would leave the family
            "SDL_VIDEODRIVER": "dummy",
            "SDL_AUDIODRIVER": "dummy",
            "MUJOCO_GL": gl,  # importing TorchRL reads it
        }
