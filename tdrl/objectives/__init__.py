"""`LossModule`s. Each works in a plain TorchRL loop with `SoftUpdate` or `HardUpdate`."""

from tdrl.objectives.deterministic import D4PGLoss, DDPGLoss, TD3BCLoss, TD3Loss
from tdrl.objectives.dqn import DQNLoss
from tdrl.objectives.iql import IQLLoss
from tdrl.objectives.max_entropy import REDQLoss, SACLoss, TQCLoss
from tdrl.objectives.values import CategoricalValues, TruncatedQuantiles

__all__ = [
    "CategoricalValues",
    "D4PGLoss",
    "DDPGLoss",
    "DQNLoss",
    "IQLLoss",
    "REDQLoss",
    "SACLoss",
    "TD3BCLoss",
    "TD3Loss",
    "TQCLoss",
    "TruncatedQuantiles",
]
