"""Making a group's runs as Slurm jobs, which submitit submits. They outlive the command."""

import hashlib
import json
import os
import re
import shlex
import shutil
import subprocess
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stderr, suppress
from io import StringIO
from typing import Any

from tdrl.children import python_environment
from tdrl.config.settings import flag
from tdrl.errors import TdrlError, log, printable, require_package
from tdrl.files import write_atomically
from tdrl.groups.group import Group
from tdrl.groups.job import Job
from tdrl.groups.member import Member, cores_of
from tdrl.groups.program import Program

_RESOURCES = {
    *("account", "comment", "constraint", "cpus_per_task", "exclude", "exclusive", "gpus"),
    *("gpus_per_node", "gres", "mem", "mem_per_cpu", "mem_per_gpu", "nice", "nodelist"),
    *("partition", "qos", "reservation", "signal_delay_s", "time"),
}
"""The options that a stored group may choose. Others could run code or write files."""
_OURS = {"array", "chdir", "error", "job_name", "nodes", "ntasks", "output", "signal", "wrap"}
_OF_A_JOB = re.compile(r"SLURM_(?!CONF|CLUSTERS|JWT)")
_OF_SUBMITIT = ("setup", "signal_delay_s")
_MAX_ARRAY, _MAX_TIMEOUTS, _JOBS = 1_000, 1_000, 256


def slurm_options(stored: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """Return a group's options for sbatch: the stored ones, and over those the `given` ones."""
    given = {str(key).lstrip("-").replace("-", "_"): value for key, value in given.items()}
    if unnamed := sorted(stored.keys() - given.keys() - _RESOURCES):
        words = shlex.join(f"{key}={stored[key]}" for key in unnamed)
        raise TdrlError(
            printable(
                f"The group has options that could run code. If you trust them: --slurm {words}"
            )
        )
    options = {key: value for key, value in {**stored, **given}.items() if value is not None}
    for key, value in options.items():
        is_line = isinstance(value, str | int | float) and str(value).isprintable()
        if not (is_line and re.fullmatch(r"[a-z][a-z_]*", key)):
            raise TdrlError(f"--slurm takes KEY=VALUE on one line, not {key!r:.40}={value!r:.60}.")
        if key in _OURS:
            raise TdrlError(f"tdrl sets {key} for each job itself. Leave it out of --slurm.")
    return options


class SlurmLauncher:
    """Submits runs as job arrays, and takes over the jobs that an earlier command has left.

    Without accounting, only `squeue` knows a job. So a run has failed if its job has left the
    queue and its folder does not say that it is finished.

    Args:
        jobs: The most runs of an array that go at a time.
    """

    seconds_between_looks = 0.5

    def __init__(self, group: Group, program: Program, jobs: int | None) -> None:
        require_package("submitit", "--launcher slurm", "'tdrl[slurm]'")
        if missing := [name for name in ("sbatch", "srun", "squeue") if not shutil.which(name)]:
            raise TdrlError(
                f"--launcher slurm needs {missing[0]}: run it on a cluster's login node."
            )
        if not program.command:
            raise TdrlError(
                "A Slurm job cannot be given Python objects. Put them in a script that calls "
                "tdrl.cli.launch, or name them as module:name."
            )
        asked = {k: v for k, v in group.header["slurm"].items() if k not in _OF_SUBMITIT}
        flags = [flag(key) + ("" if value is True else f"={value}") for key, value in asked.items()]
        _ask("sbatch", "--test-only", *flags, "--wrap=true")  # before the group stores them
        self.jobs, self._group = jobs or _JOBS, group
        self._folder = group.path / ".slurm"
        self._name = f"tdrl-{hashlib.sha256(bytes(group.path.resolve())).hexdigest()[:10]}"
        self._members: dict[Member, str] = {}
        self._ids: dict[str, str] | None = None
        self._states: dict[str, str] = {}
        self._began = self._asked = time.monotonic()

    @property
    def going(self) -> list[Member]:
        """The runs whose jobs have started."""
        return [m for m, job in self._members.items() if self._states.get(job) == "RUNNING"]

    def submit(self, members: Sequence[Member]) -> None:
        """Queue the runs that have no job in the queue, in an array for each size of job."""
        ids, arrays = self._known_jobs(), defaultdict[str, list[Member]](list)
        for member in members:
            if ids.get(member.name) in self._states:
                self._members[member] = ids[member.name]
            else:
                arrays[json.dumps(self._options(member))].append(member)
        for options, alike in arrays.items():
            for start in range(0, len(alike), _MAX_ARRAY):
                array = alike[start : start + _MAX_ARRAY]
                for member, job in zip(
                    array, self._sbatch(array, json.loads(options)), strict=True
                ):
                    ids[member.name] = self._members[member] = job
                    self._states[job] = "PENDING"
                write_atomically(self._folder / "jobs.json", json.dumps(ids).encode())

    def ended(self) -> list[Member]:
        """Return the runs whose jobs have left the queue since the last call."""
        # The controller serves the whole cluster, so it is asked ever less often.
        now = time.monotonic()
        if now - self._asked < min(max((now - self._began) / 20, 1), 30):
            return []
        self._asked = now
        try:
            self._states = self._queue()
        except TdrlError as error:
            log.warning(f"{error} The jobs go on.")
        ended = [member for member, job in self._members.items() if job not in self._states]
        for member in ended:
            job, member.has_failed = self._members.pop(member), not member.is_finished()
            if member.has_failed and not member.cause.startswith("error:"):
                with member.log.open("a") as file:
                    print(f"Job {job} has ended. Slurm's own log is in {self._folder}.", file=file)
        return ended

    def cancel(self, member: Member) -> None:
        """End a run's job."""
        with suppress(TdrlError):  # it has ended by itself
            _ask("scancel", self._members.pop(member))

    def close(self) -> None:
        """Leave the jobs in the queue."""
        if self._members:
            print(f"The jobs go on. To end them: scancel --name {self._name}", flush=True)

    def _known_jobs(self) -> dict[str, str]:
        """Each run's last job. Any other is of a command that was killed while it submitted."""
        if self._ids is None:
            self._ids, self._states = {}, self._queue()
            with suppress(OSError, ValueError, AttributeError):
                stored = json.loads((self._folder / "jobs.json").read_bytes())
                self._ids = {name: str(job) for name, job in stored.items()}
            if strays := self._states.keys() - self._ids.values():
                _ask("scancel", *strays)
                while strays & self._queue().keys():  # their runs still hold their folders
                    time.sleep(1)
        return self._ids

    def _queue(self) -> dict[str, str]:
        words = ["--noheader", "--array", "--all", "--me", f"--name={self._name}", "--format=%i %T"]
        lines = _ask("squeue", *words).splitlines()
        return dict(re.findall(r"(?m)^([\d_]+) (\w+)$", "\n".join(map(str.strip, lines))))

    def _options(self, member: Member) -> dict[str, Any]:
        config, given = member.config, self._group.header["slurm"]
        cores = cores_of(config) + (config.num_envs if config.subprocess_envs else 0)
        options: dict[str, Any] = {"cpus_per_task": cores, "time": 60}
        if config.device.startswith("cuda") and not {"gpus", "gpus_per_node"} & given.keys():
            options["gres"] = "gpu:1"
        return options | given

    def _sbatch(self, members: list[Member], options: dict[str, Any]) -> list[str]:
        # Or importing it would configure logging, which closes all of the user's handlers.
        with _exported({**os.environ, "SUBMITIT_LOG_LEVEL": "NOCONFIG"}):
            import submitit

        # A job unpickles its command, so only from a new folder that nobody else can write to.
        self._folder.mkdir(mode=0o700, exist_ok=True)
        private = tempfile.mkdtemp(prefix=time.strftime("%Y%m%d-%H%M%S_"), dir=self._folder)
        executor = submitit.SlurmExecutor(private, max_num_timeout=_MAX_TIMEOUTS)
        # Since Slurm 22.05, srun does not inherit the job's cores.
        setup = ["export SRUN_CPUS_PER_TASK=$SLURM_CPUS_PER_TASK", str(options.pop("setup", ""))]
        executor.update_parameters(
            job_name=self._name,
            array_parallelism=self.jobs,
            signal_delay_s=options.pop("signal_delay_s", 30),
            setup=setup,
            stderr_to_stdout=True,
            additional_parameters={"requeue": True, "export": "ALL", **options},
        )
        jobs = [Job(member.command(), str(member.folder), str(member.log)) for member in members]
        variables = python_environment() | self._group.environment()
        if "SLURM_JOB_ID" in variables:  # srun would take this job's cores and memory for theirs
            variables = {k: v for k, v in variables.items() if not _OF_A_JOB.match(k)}
        try:
            with _exported(variables), redirect_stderr(StringIO()):  # it prints what it raises
                return [job.job_id for job in executor.submit_array(jobs)]
        except submitit.core.utils.FailedJobError as error:
            cause = " ".join(str(error).split())
            raise TdrlError(printable(f"Slurm refuses the jobs: {cause:.500}")) from error


@contextmanager
def _exported(variables: dict[str, str]) -> Iterator[None]:
    """Jobs get the environment of sbatch, which submitit starts with ours."""
    before = dict(os.environ)
    try:
        _set_environment(variables)
        yield
    finally:
        _set_environment(before)


def _set_environment(variables: dict[str, str]) -> None:
    for name in os.environ.keys() - variables.keys():
        del os.environ[name]
    os.environ.update(variables)


def _ask(*command: str) -> str:
    done = subprocess.run(command, capture_output=True, text=True, start_new_session=True)
    if done.returncode:
        cause = " ".join(done.stderr.split()).removeprefix(f"{command[0]}: ")
        raise TdrlError(printable(f"{command[0]} has refused: {cause:.300}."))
    return done.stdout
