"""Several seeds and envs at once: a folder of runs, each in a process of its own."""

from tdrl.groups.group import Group, read_group
from tdrl.groups.planning import new_group, resumed_group
from tdrl.groups.supervisor import default_jobs, run_group

__all__ = ["Group", "default_jobs", "new_group", "read_group", "resumed_group", "run_group"]
