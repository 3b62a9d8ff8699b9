"""Per algorithm: its settings, its two presets, and how its parts are built."""

from tdrl.algorithms.base import Agent, OffPolicyConfig
from tdrl.algorithms.d4pg import D4PGConfig
from tdrl.algorithms.ddpg import DDPGConfig
from tdrl.algorithms.dqn import DQNConfig
from tdrl.algorithms.iql import IQLConfig
from tdrl.algorithms.mbpo import MBPOConfig
from tdrl.algorithms.redq import REDQConfig
from tdrl.algorithms.sac import SACConfig
from tdrl.algorithms.td3 import TD3Config
from tdrl.algorithms.td3bc import TD3BCConfig
from tdrl.algorithms.tqc import TQCConfig

ALGORITHMS: dict[str, type[OffPolicyConfig]] = {
    config.algorithm: config
    for config in (
        *(SACConfig, TD3Config, DDPGConfig, TQCConfig, REDQConfig, MBPOConfig, D4PGConfig),
        *(DQNConfig, TD3BCConfig, IQLConfig),
    )
}

__all__ = [
    "ALGORITHMS",
    "Agent",
    "D4PGConfig",
    "DDPGConfig",
    "DQNConfig",
    "IQLConfig",
    "MBPOConfig",
    "OffPolicyConfig",
    "REDQConfig",
    "SACConfig",
    "TD3BCConfig",
    "TD3Config",
    "TQCConfig",
]
