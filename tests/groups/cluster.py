"""A real Slurm cluster of one node, in namespaces from which only loopback can be reached."""

import os
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

from tdrl.children import Family
from tests.distributed import wait_until

CLIENTS = ("sbatch", "scancel", "scontrol", "sinfo", "squeue")
_CONFIG = """\
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
AuthInfo=socket={0}/munge.socket
StateSaveLocation={0}/state
SlurmdSpoolDir={0}/spool
SlurmctldPidFile={0}/slurmctld.pid
SlurmdPidFile={0}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_interval=1
SlurmdParameters=config_overrides
NodeName=localhost NodeAddr=127.0.0.1 CPUs=4
PartitionName=main Nodes=localhost Default=YES
"""
# Without a second address, getaddrinfo takes the machine to have no IPv4.
_START = """
set -e
hostname localhost
ip link set lo up
ip addr add 127.0.0.2/8 dev lo
mungekey --create --keyfile=key
munged --foreground --force --key-file="$PWD/key" --socket="$PWD/munge.socket" \
    --pid-file="$PWD/munge.pid" --seed-file="$PWD/seed" &
until [ -S munge.socket ]; do sleep 0.1; done
slurmctld -D &
slurmd -D &
touch started
wait
"""


def can_start():
    return os.geteuid() == 0 and bool(shutil.which("sbatch"))


@contextmanager
def cluster():
    """Start the node, and yield the environment variables with which Slurm's commands reach it."""
    with tempfile.TemporaryDirectory() as name, Family() as family:
        folder = Path(name)
        for part in ("bin", "state", "spool"):
            (folder / part).mkdir()
        (folder / "slurm.conf").write_text(_CONFIG.format(folder))
        path = f"{os.environ['PATH']}:/usr/sbin:/sbin"
        variables = {"SLURM_CONF": str(folder / "slurm.conf"), "PATH": f"{folder}/bin:{path}"}
        # With processes of its own too, every job ends with the node.
        unshare = ["unshare", "--net", "--uts", "--pid", "--mount-proc", "--kill-child"]
        with (folder / "log").open("wb") as log:
            options = {"cwd": folder, "env": os.environ | variables, "stdout": log, "stderr": log}
            node = family.start([*unshare, "sh", "-c", _START], **options)
        for client in CLIENTS:
            inside = (
                f"[ -n \"$SLURMD_NODENAME\" ] || enter='nsenter --target {node.pid} --net --uts'"
            )
            script = folder / "bin" / client
            script.write_text(f'#!/bin/sh\n{inside}\nexec $enter {shutil.which(client)} "$@"\n')
            script.chmod(0o755)

        def is_up():
            assert node.poll() is None, (folder / "log").read_text()
            if not (folder / "started").exists():  # until then, it may share our network
                return False
            state = subprocess.run(["sinfo", "-ho", "%t"], env=options["env"], capture_output=True)
            return state.stdout.strip() == b"idle"

        wait_until(is_up, 60)
        yield variables
