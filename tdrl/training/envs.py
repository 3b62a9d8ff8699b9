"""Forwards to `tdrl.run.envs`."""

from tdrl.run.envs import RunEnvs

__all__ = ["RunEnvs"]
