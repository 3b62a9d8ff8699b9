"""`LossModule`s. Each works in a plain TorchRL loop with `SoftUpdate` or `HardUpdate`."""

from tdrl.objectives.advantages import Advantages
from tdrl.objectives.constraint import Constraint
from tdrl.objectives.deterministic import D4PGLoss, DDPGLoss, TD3BCLoss, TD3Loss
from tdrl.objectives.dqn import DQNLoss
from tdrl.objectives.iql import IQLLoss
from tdrl.objectives.max_entropy import REDQLoss, SACLoss, TQCLoss
from tdrl.objectives.policy_gradient import A2CLoss, PPOLoss, TRPOLoss
from tdrl.objectives.return_scale import ReturnScale
from tdrl.objectives.sac_lag import SACLagLoss
from tdrl.objectives.values import CategoricalValues, TruncatedQuantiles

__all__ = [
    "A2CLoss",
    "Advantages",
    "CategoricalValues",
    "Constraint",
    "D4PGLoss",
    "DDPGLoss",
    "DQNLoss",
    "IQLLoss",
    "PPOLoss",
    "REDQLoss",
    "ReturnScale",
    "SACLagLoss",
    "SACLoss",
    "TD3BCLoss",
    "TD3Loss",
    "TQCLoss",
    "TRPOLoss",
    "TruncatedQuantiles",
]
