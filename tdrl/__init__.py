"""A TorchRL/TensorDict-native kit for reinforcement learning."""

from typing import TYPE_CHECKING, Any

from tdrl.errors import TdrlError
from tdrl.loading import load

if TYPE_CHECKING:
    from tdrl.buffers import EpisodicBuffer
    from tdrl.envs import make_env
    from tdrl.learners import TracedLearner
    from tdrl.modules import load_policy
    from tdrl.pipelines import train
    from tdrl.results import Result

__all__ = [
    "EpisodicBuffer",
    "Result",
    "TdrlError",
    "TracedLearner",
    "load_policy",
    "make_env",
    "train",
]

# Imported on first use: TorchRL takes seconds to load, and `tdrl --help` does not need it.
_HOMES = {
    "EpisodicBuffer": "tdrl.buffers",
    "TracedLearner": "tdrl.learners",
    "load_policy": "tdrl.modules",
    "make_env": "tdrl.envs",
    "Result": "tdrl.results",
    "train": "tdrl.pipelines",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'tdrl' has no attribute {name!r}")
    return getattr(load(_HOMES[name]), name)
