"""Child processes that cannot outlive this one. Every process that a run starts is one."""

import gc
import importlib
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import IO, Any, Self

from tdrl import system

_GUARD = "trap '' HUP INT TERM; read -r line; kill -s KILL 0"
_LAUNCHERS = {os.getpid(): os.getppid()}  # noted early, since an orphan gets a new parent
_groups: set["_ProcessGroup"] = set()


def python_environment() -> dict[str, str]:
    """Return the environment of a Python child that finds the modules which this process finds.

    It would otherwise look in the working folder first, and that may be someone else's run.
    """
    return {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), "PYTHONSAFEPATH": "1"}


class Fork:
    """A fork that calls a function, with as much of `subprocess.Popen` as a family uses."""

    def __init__(self, work: Callable[[], object], output: IO[bytes] | None) -> None:
        context = multiprocessing.get_context("fork")
        # A pool's worker is barred from having children lest it orphan them, which a family cannot.
        this = multiprocessing.current_process()
        was_daemon, this.daemon = this.daemon, False
        try:
            self._process = context.Process(target=_work_in_fork, args=(work, output))
            self._process.start()
        finally:
            this.daemon = was_daemon

    def poll(self) -> int | None:
        """Return its exit status, or None if it is still going."""
        return self._process.exitcode

    def wait(self) -> int | None:
        """Wait for its end, and return its exit status."""
        self._process.join()
        return self.poll()

    def send_signal(self, number: int) -> None:
        """Send it a signal, unless it has ended."""
        if self.poll() is None and self._process.pid:
            os.kill(self._process.pid, number)

    def kill(self) -> None:
        """End it at once."""
        self._process.kill()


Process = subprocess.Popen | Fork


class Family:
    """Processes that end, with all that they have started, at `end` or when this process dies.

    That holds under SIGKILL, and for a child that hangs, since it takes no code in either of them.
    Ctrl-C does not reach them, so a run can still use them while it saves.
    """

    def __init__(self) -> None:
        self._holder = _ProcessGroup() if system.current().posix else _Job()
        self._started: list[Process] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.end()

    def start(self, command: Sequence[Any], **options: Any) -> "subprocess.Popen[Any]":
        """Start a program in the family. `options` are those of `subprocess.Popen`."""
        process = self._holder.start(command, {"stdin": subprocess.DEVNULL} | options)
        self._started.append(process)
        return process

    def fork(self, work: Callable[[], object], output: IO[bytes] | None = None) -> Fork:
        """Call `work` in a fork that joins the family. What it prints goes to `output`, if any."""

        made: list[Fork] = []

        def start() -> None:
            with self.forking():
                made.append(Fork(work, output))

        # From a new thread: OpenMP's workers belong to this one, and a fork would wait for them.
        thread = threading.Thread(target=start)
        thread.start()
        thread.join()
        if not made:
            raise OSError("This process cannot fork.")
        self._started += made
        return made[0]

    @contextmanager
    def forking(self) -> Iterator[None]:
        """Let the forks that this thread makes inside join the family. The caller reaps them."""
        assert isinstance(self._holder, _ProcessGroup)
        self._holder.forking_thread = threading.get_ident()
        try:
            yield
        finally:
            self._holder.forking_thread = None

    def ask_to_stop(self) -> None:
        """Tell those from `start` and `fork`, but not their children, to save and stop."""
        for process in self._started:
            process.send_signal(self._holder.stop_signal())

    def end(self) -> None:
        """Kill them all, and wait for those from `start` and `fork`."""
        if self._holder.kill():
            for process in self._started:
                process.kill()  # in case it has left the family
                process.wait()


def run(command: Sequence[Any], text: str = "", **options: Any) -> tuple[int, str]:
    """Run a program in a family, with `text` as its input. Return its status and its stderr."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
    with Family() as family:
        process = family.start(command, **pipes, encoding="utf-8", errors="replace", **options)
        errors = process.communicate(text)[1]
    return process.returncode, errors


@contextmanager
def ending_with_parent() -> Iterator[None]:
    """Inside, end this process at once if its parent dies, for launchers that do not see to it."""
    parent, left = _LAUNCHERS.get(os.getpid(), os.getppid()), threading.Event()

    def watch() -> None:
        while not left.wait(0.2):
            if os.getppid() != parent:
                os._exit(1)

    threading.Thread(target=watch, name="tdrl parent", daemon=True).start()
    try:
        yield
    finally:
        left.set()


class _ProcessGroup:
    """Its leader is a shell that kills the group when a pipe closes, which only we hold open."""

    def __init__(self) -> None:
        self.forking_thread: int | None = None
        quiet: dict[str, Any] = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        self._guard = subprocess.Popen(
            ["/bin/sh", "-c", _GUARD], bufsize=0, stdin=subprocess.PIPE, process_group=0, **quiet
        )
        _groups.add(self)

    def start(self, command: Sequence[Any], options: dict[str, Any]) -> "subprocess.Popen[Any]":
        # Until it has joined, the child has the pipe too, so no moment is left unguarded.
        return subprocess.Popen(command, process_group=self._guard.pid, **options)

    def stop_signal(self) -> int:
        return signal.SIGTERM

    def kill(self) -> bool:
        if self not in _groups:
            return False
        with suppress(ProcessLookupError, PermissionError):  # macOS refuses a group of zombies
            os.killpg(self._guard.pid, signal.SIGKILL)
        self._let_go()
        self._guard.wait()
        return True

    def after_fork(self) -> None:
        """A fork that kept the pipe would keep the family alive, and it must not end ours."""
        if self.forking_thread == threading.get_ident():
            os.setpgid(0, self._guard.pid)
        self._let_go()
        self._guard.returncode = 0  # it is not the fork's child

    def _let_go(self) -> None:
        assert self._guard.stdin is not None
        _groups.discard(self)
        self._guard.stdin.close()


class _Job:
    """Windows kills a job's processes when the last handle to it closes."""

    def __init__(self) -> None:
        self._api, self._jobs = map(importlib.import_module, ("win32api", "win32job"))
        self._job = self._jobs.CreateJobObject(None, "")
        kind = self._jobs.JobObjectExtendedLimitInformation
        limits = self._jobs.QueryInformationJobObject(self._job, kind)
        flag = self._jobs.JOB_OBJECT_LIMIT_KILL_ON_JOB_CLOSE
        limits["BasicLimitInformation"]["LimitFlags"] |= flag
        self._jobs.SetInformationJobObject(self._job, kind, limits)

    def start(self, command: Sequence[Any], options: dict[str, Any]) -> "subprocess.Popen[Any]":
        own_group = vars(subprocess)["CREATE_NEW_PROCESS_GROUP"]
        process = subprocess.Popen(command, creationflags=own_group, **options)
        with suppress(self._api.error):  # it has exited already
            rights = 0x0101  # PROCESS_SET_QUOTA | PROCESS_TERMINATE
            handle = self._api.OpenProcess(rights, False, process.pid)
            self._jobs.AssignProcessToJobObject(self._job, handle)
        return process

    def stop_signal(self) -> int:
        return int(vars(signal)["CTRL_BREAK_EVENT"])

    def kill(self) -> bool:
        self._job.Close()
        return True


def _work_in_fork(work: Callable[[], object], output: IO[bytes] | None) -> None:
    gc.freeze()  # the parent's garbage is not ours to finalise
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    if output is not None:
        for descriptor in (1, 2):
            os.dup2(output.fileno(), descriptor)
        sys.stdout = sys.stderr = os.fdopen(1, "w", 1, "utf-8", "replace", closefd=False)
    work()


def _after_fork() -> None:
    for group in list(_groups):
        group.after_fork()


if system.current().posix:
    os.register_at_fork(after_in_child=_after_fork)
