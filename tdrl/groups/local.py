"""Making a group's runs on this machine, some at a time, each in a process of its own."""

from collections import deque
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial

from tdrl.children import Family, Process, python_environment
from tdrl.groups.member import Member


class LocalLauncher:
    """No run outlives it, or the process that it is in.

    Args:
        jobs: How many runs go at a time.
    """

    seconds_between_looks = 0.03

    def __init__(self, jobs: int) -> None:
        self.jobs = jobs
        self._waiting: deque[Member] = deque()
        self._going: dict[Member, tuple[Family, Process]] = {}

    @property
    def going(self) -> list[Member]:
        """The runs that are training now."""
        return list(self._going)

    def submit(self, members: Sequence[Member]) -> None:
        """Queue runs. They start in order, during calls of `ended`."""
        self._waiting += members

    def ended(self) -> list[Member]:
        """Return the runs that have ended since the last call, and start others in their place."""
        ended = [m for m, (_, process) in self._going.items() if process.poll() is not None]
        for member in ended:
            family, process = self._going.pop(member)
            member.has_failed = process.wait() != 0
            family.end()
        while self._waiting and len(self._going) < self.jobs:
            self._start(self._waiting.popleft())
        return ended

    def cancel(self, member: Member) -> None:
        """End a run that is going, at once and for good."""
        self._going.pop(member)[0].end()

    def close(self) -> None:
        """Have the runs save and stop. A second Ctrl-C does not wait for their checkpoints."""
        with ExitStack() as stack:
            for family, _ in self._going.values():
                stack.enter_context(family).ask_to_stop()
            for _, process in self._going.values():
                process.wait()

    def _start(self, member: Member) -> None:
        group, program, family = member.group, member.program, Family()
        with ExitStack() as on_failure, member.log.open("ab") as log:
            on_failure.enter_context(family)
            process: Process
            if program.forks(member.config.device):
                process = family.fork(partial(program.run, group.settings_of(member.name)), log)
            else:
                variables = python_environment() | group.environment()
                process = family.start(member.command(), stdout=log, stderr=log, env=variables)
            self._going[member] = family, process
            on_failure.pop_all()
