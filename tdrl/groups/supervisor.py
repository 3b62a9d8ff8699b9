"""Following a group's runs from their start to their end, with one display for all."""

import statistics
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from typing import Protocol

from tdrl.config.record import GROUP_FILE
from tdrl.config.trust import remember
from tdrl.errors import TdrlError
from tdrl.groups.axes import described
from tdrl.groups.group import LOCK_FILE, Group, as_stored
from tdrl.groups.local import LocalLauncher
from tdrl.groups.member import Member, cores_of
from tdrl.groups.program import Program
from tdrl.groups.slurm import SlurmLauncher
from tdrl.observers.progress import Progress
from tdrl.system import cores
from tdrl.training.signals import StopSignals

_MAX_LINES = 20


class Launcher(Protocol):
    """What makes runs: this machine, or Slurm. `LocalLauncher` says what each method does."""

    jobs: int
    seconds_between_looks: float

    @property
    def going(self) -> list[Member]: ...
    def submit(self, members: Sequence[Member]) -> None: ...
    def ended(self) -> list[Member]: ...
    def cancel(self, member: Member) -> None: ...
    def close(self) -> None: ...


class Supervisor:
    """Hands runs to a launcher, and reads their logs.

    Attributes:
        active: The runs that have been started, and have not ended.
    """

    def __init__(self, group: Group, launcher: Launcher, signals: StopSignals) -> None:
        self._group, self._launcher, self._signals = group, launcher, signals
        self.jobs = launcher.jobs
        self.active: list[Member] = []

    def start(self, members: Sequence[Member]) -> None:
        """Store the group, so that a kill loses no run, and then start or resume these."""
        self._group.write()
        for member in members:
            remember(as_stored(self._group.settings_of(member.name)))
        self._launcher.submit(members)
        self.active += members

    def wait(self) -> list[Member]:
        """Wait a moment, and return the runs that have ended. A signal raises `Interrupted`."""
        self._signals.raise_if_received()
        if not (ended := self._launcher.ended()):
            time.sleep(self._launcher.seconds_between_looks)
        for member in (*self._launcher.going, *ended):
            member.follow()
        for member in ended:
            self.active.remove(member)
        return ended

    def cancel(self, member: Member) -> None:
        """End a run that is going."""
        self._launcher.cancel(member)
        self.active.remove(member)


@contextmanager
def supervising(group: Group, members: Sequence[Member], jobs: int | None) -> Iterator[Supervisor]:
    """Take the group's folder, and give a supervisor with the launcher that the group names.

    Args:
        members: Runs that show what each needs.
        jobs: How many go at a time; by default, as many as there is room for.
    """
    with ExitStack() as stack:
        launcher: Launcher
        if "slurm" in group.header:
            launcher = SlurmLauncher(group, members[0].program, jobs)
        else:
            configs = [member.config for member in members]
            launcher = LocalLauncher(jobs or max(cores() // max(map(cores_of, configs)), 1))
        stack.enter_context(group.locked())
        signals = stack.enter_context(StopSignals(group.path))
        yield Supervisor(group, stack.enter_context(closing(launcher)), signals)


def run_group(group: Group, program: Program, jobs: int | None) -> None:
    """Make the runs that are not finished. Failures are reported when all have ended."""
    path, members = group.path, [Member(group, program, name) for name in group.runs]
    with supervising(group, members, jobs) as supervisor:
        lacking = [member for member in members if not member.is_finished()]
        left = "" if len(lacking) == len(members) else f", {len(lacking):,} of them to make"
        pace = f", {min(supervisor.jobs, len(lacking))} at a time" if lacking else ""
        print(
            f"{len(members):,} run{'s' if members[1:] else ''} in {path}{left}{pace}.", flush=True
        )
        supervisor.start(lacking)
        _show_progress(supervisor, members)
    failed = [member for member in members if member.has_failed]
    causes = {member.cause for member in failed}
    if len(failed) == len(members) and len(causes) == 1 and not any(m.has_started for m in failed):
        # The corrected command is to find the folder free.
        if group.as_read is None and "slurm" not in group.header:
            files = [file for m in members for file in (m.log, m.settings_file)]
            for file in (*files, path / GROUP_FILE, path / LOCK_FILE):
                file.unlink(missing_ok=True)
        raise TdrlError(causes.pop().removeprefix("error: ") or "Every run ended as it started.")
    _print_some(_outcomes([member for member in members if not member.has_failed]))
    _print_some([f"{m.name}: {text}" for m in members if (text := m.diagnosis)])
    _print_some([f"{m.name}: FAILED, see {m.log}. {m.cause}" for m in failed])
    if failed:
        raise TdrlError(
            f"{len(failed)} of {len(members)} runs failed. --resume {path} tries again."
        )


def _show_progress(supervisor: Supervisor, members: list[Member]) -> None:
    has_one_scale = len({member.own["env"] for member in members}) == 1
    total = sum(member.steps for member in members)
    for member in members:
        member.follow()

    def done() -> int:  # a run that has ended early has nothing left to do either
        left = (max(m.steps - m.latest.get("step", 0), 0) for m in supervisor.active)
        return int(total - sum(left))

    with closing(Progress(done(), total)) as progress:
        shown = 0.0
        while supervisor.active:
            supervisor.wait()
            if time.monotonic() - shown > 0.25 or not supervisor.active:
                progress.note = (
                    f"{len(members) - len(supervisor.active):,} of {len(members):,} runs"
                )
                progress.show(done(), _means(members) if has_one_scale else {})
                shown = time.monotonic()


def _means(members: list[Member]) -> dict[str, float]:
    keys = ("train/return", "train/length", "eval/return", "eval/cost")
    found = {key: [m.latest[key] for m in members if m.latest.get(key) is not None] for key in keys}
    return {key: statistics.fmean(values) for key, values in found.items() if values}


def _outcomes(members: list[Member]) -> list[str]:
    """A line for each run; or in a sweep, for the mean of each combination, the best first."""
    rows = defaultdict[str, list[Member]](list)
    is_sweep = any(len(member.own) > 2 for member in members)
    has_one_env = len({member.own["env"] for member in members}) == 1
    for member in members:
        own = {
            k: v for k, v in member.own.items() if k != "seed" and (k != "env" or not has_one_env)
        }
        rows[described(own) if is_sweep else member.name].append(member)
    means = {label: _means(seeds) for label, seeds in rows.items()}
    labels = list(rows)
    if is_sweep and has_one_env:
        labels.sort(key=lambda label: -means[label].get("eval/return", -float("inf")))

    def figures(label: str) -> str:
        found = [f"{k[5:]} {v:.1f}" for k, v in means[label].items() if k.startswith("eval/")]
        seeds = f" over {len(rows[label])} seeds" if len(rows[label]) > 1 else ""
        return ", ".join(found) + seeds if found else "done"

    return [f"{label}: {figures(label)}" for label in labels]


def _print_some(lines: list[str]) -> None:
    for line in lines[:_MAX_LINES]:
        print(f"  {line}")
    if len(lines) > _MAX_LINES:
        print(f"  and {len(lines) - _MAX_LINES:,} more")
