"""Many runs at once: seeds, envs, sweeps and searches, on this machine or through Slurm.

A group is a folder of ordinary runs. `planning` decides which runs it has, a `Supervisor` hands
those that are not finished to a launcher, and a search adds runs as results come in.
"""
