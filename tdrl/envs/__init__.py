"""Lean, batched `EnvBase`s over dm_control, Gymnasium and users' own simulators."""

from tdrl.envs.batched import SimulatorEnv, make_env

__all__ = ["SimulatorEnv", "make_env"]
