"""What a Slurm job does: it runs one command. It imports no torch, since the command will."""

import os
import signal
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tdrl.children import Family


@dataclass
class Job:
    """The callable that submitit runs on a node, each time that the job starts.

    Attributes:
        command: Starts the run.
        folder: The run's. If the run has begun there, the command is told to resume it.
        log: Takes the command's output.
    """

    command: list[str]
    folder: str
    log: str

    def __call__(self) -> None:
        """Make the run, or go on with it."""
        has_begun = Path(self.folder, "config.json").exists()
        command = [*self.command, *([f"--resume={self.folder}"] if has_begun else [])]
        # Slurm sends its warning to every process of the job, and it would end those that we start.
        handler = signal.signal(signal.SIGUSR2, signal.SIG_IGN)
        with Family() as self._family, Path(self.log).open("ab") as log:
            self._process = self._family.start(command, stdout=log, stderr=log)
            signal.signal(signal.SIGUSR2, handler)
            self._wait()
        if self._process.returncode:
            raise SystemExit(1)

    def checkpoint(self) -> Any:
        """Have the run save and stop, since time is nearly up. Return what is to be queued."""
        from submitit.helpers import DelayedSubmission

        if hasattr(self, "_process"):
            self._family.ask_to_stop()
            self._wait()
        return DelayedSubmission(Job(self.command, self.folder, self.log))

    def _wait(self) -> None:
        """Without the lock of `Popen.wait`, since `checkpoint` runs in a signal's handler."""
        with suppress(ChildProcessError):
            os.waitid(os.P_PID, self._process.pid, os.WEXITED | os.WNOWAIT)
