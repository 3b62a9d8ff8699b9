"""Lean, batched `EnvBase`s over dm_control, Gymnasium and users' own simulators."""

from tdrl.envs.batched import SimulatorEnv
from tdrl.envs.making import make_env
from tdrl.envs.reset_cost import ResetCost

__all__ = ["ResetCost", "SimulatorEnv", "make_env"]
