"""Lean, batched `EnvBase`s over dm_control, Gymnasium and users' own simulators."""

from tdrl.envs.batches.native import NativeEnv
from tdrl.envs.batches.singles import SimulatorEnv
from tdrl.envs.batches.vector import GymVectorEnv
from tdrl.envs.engine.flat_env import FlatEnv
from tdrl.envs.evaluation import evaluate
from tdrl.envs.making import make_env
from tdrl.envs.stock.clock import FixedPeriod, StepClock
from tdrl.envs.stock.reset_cost import ResetCost

__all__ = [
    "FixedPeriod",
    "FlatEnv",
    "GymVectorEnv",
    "NativeEnv",
    "ResetCost",
    "SimulatorEnv",
    "StepClock",
    "evaluate",
    "make_env",
]
