"""Per algorithm: its settings, its presets, and how its parts are built."""

from tdrl.algorithms.a2c import A2CConfig
from tdrl.algorithms.base import AlgorithmConfig
from tdrl.algorithms.bc import BCConfig
from tdrl.algorithms.d4pg import D4PGConfig
from tdrl.algorithms.ddpg import DDPGConfig
from tdrl.algorithms.dqn import DQNConfig
from tdrl.algorithms.iql import IQLConfig
from tdrl.algorithms.mbpo import MBPOConfig
from tdrl.algorithms.off_policy import OffPolicyConfig
from tdrl.algorithms.on_policy import OnPolicyConfig
from tdrl.algorithms.ppo import PPOConfig, PPOLagConfig
from tdrl.algorithms.redq import REDQConfig
from tdrl.algorithms.registry import ALGORITHMS, config_class
from tdrl.algorithms.sac import SACConfig, SACLagConfig
from tdrl.algorithms.td3 import TD3Config
from tdrl.algorithms.td3bc import TD3BCConfig
from tdrl.algorithms.tqc import TQCConfig
from tdrl.algorithms.trpo import TRPOConfig, TRPOLagConfig

ALGORITHMS.update(
    (config.algorithm, config)
    for config in (
        *(SACConfig, TD3Config, DDPGConfig, TQCConfig, REDQConfig, MBPOConfig, D4PGConfig),
        *(DQNConfig, PPOConfig, A2CConfig, TRPOConfig, TD3BCConfig, IQLConfig, BCConfig),
        *(SACLagConfig, PPOLagConfig, TRPOLagConfig),
    )
)

__all__ = [
    "ALGORITHMS",
    "A2CConfig",
    "AlgorithmConfig",
    "BCConfig",
    "D4PGConfig",
    "DDPGConfig",
    "DQNConfig",
    "IQLConfig",
    "MBPOConfig",
    "OffPolicyConfig",
    "OnPolicyConfig",
    "PPOConfig",
    "PPOLagConfig",
    "REDQConfig",
    "SACConfig",
    "SACLagConfig",
    "TD3BCConfig",
    "TD3Config",
    "TQCConfig",
    "TRPOConfig",
    "TRPOLagConfig",
    "config_class",
]
