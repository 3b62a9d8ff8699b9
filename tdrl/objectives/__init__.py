"""`LossModule`s. Each works in a plain TorchRL loop with `SoftUpdate` or `HardUpdate`."""

from tdrl.objectives.actor_critic import ActorCriticLoss, call_with
from tdrl.objectives.advantages import Advantages
from tdrl.objectives.caution import Caution
from tdrl.objectives.cloning import BCLoss
from tdrl.objectives.constraint import Constraint
from tdrl.objectives.deterministic import D4PGLoss, DDPGLoss, DeterministicLoss, TD3BCLoss, TD3Loss
from tdrl.objectives.discrete_sac import DiscreteSACLoss
from tdrl.objectives.dqn import DQNLoss
from tdrl.objectives.iql import IQLLoss
from tdrl.objectives.max_entropy import MaxEntropyLoss, REDQLoss, SACLoss, TQCLoss
from tdrl.objectives.mixed_sac import MixedSACLoss
from tdrl.objectives.policy_gradient import A2CLoss, PPOLoss, TRPOLoss
from tdrl.objectives.return_scale import ReturnScale
from tdrl.objectives.sac_lag import SACLagLoss
from tdrl.objectives.values import CategoricalValues, ScalarValues, TruncatedQuantiles, Values

__all__ = [
    "A2CLoss",
    "ActorCriticLoss",
    "Advantages",
    "BCLoss",
    "CategoricalValues",
    "Caution",
    "Constraint",
    "D4PGLoss",
    "DDPGLoss",
    "DQNLoss",
    "DeterministicLoss",
    "DiscreteSACLoss",
    "IQLLoss",
    "MaxEntropyLoss",
    "MixedSACLoss",
    "PPOLoss",
    "REDQLoss",
    "ReturnScale",
    "SACLagLoss",
    "SACLoss",
    "ScalarValues",
    "TD3BCLoss",
    "TD3Loss",
    "TQCLoss",
    "TRPOLoss",
    "TruncatedQuantiles",
    "Values",
    "call_with",
]
