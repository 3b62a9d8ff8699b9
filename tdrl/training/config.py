"""Forwards to `tdrl.config.run_config`."""

from tdrl.config.run_config import (
    CONFIG_FILE,
    FREE_ON_RESUME,
    NO_EFFECT_ON_LEARNING,
    RECORD_KEYS,
    EnvName,
    RunConfig,
    check_config,
    env_options,
    read_config,
)

__all__ = [
    "CONFIG_FILE",
    "FREE_ON_RESUME",
    "NO_EFFECT_ON_LEARNING",
    "RECORD_KEYS",
    "EnvName",
    "RunConfig",
    "check_config",
    "env_options",
    "read_config",
]
