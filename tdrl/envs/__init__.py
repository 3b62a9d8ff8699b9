"""Lean, batched `EnvBase`s over dm_control, Gymnasium and users' own simulators."""

from tdrl.envs.base import FlatEnv
from tdrl.envs.evaluation import evaluate
from tdrl.envs.making import make_env
from tdrl.envs.native import NativeEnv
from tdrl.envs.reset_cost import ResetCost
from tdrl.envs.singles import SimulatorEnv
from tdrl.envs.vector import GymVectorEnv

__all__ = [
    "FlatEnv",
    "GymVectorEnv",
    "NativeEnv",
    "ResetCost",
    "SimulatorEnv",
    "evaluate",
    "make_env",
]
