"""A TorchRL/TensorDict-native kit for reinforcement learning."""

from typing import TYPE_CHECKING, Any

from tdrl.errors import TdrlError
from tdrl.global_state import load
from tdrl.protocols import Learner, Observer, Replay, RolloutLearner, Source, Stateful

if TYPE_CHECKING:
    from tdrl.agents import Agent
    from tdrl.buffers import EpisodicBuffer
    from tdrl.envs import make_env
    from tdrl.learners import TracedLearner
    from tdrl.modules import load_policy
    from tdrl.objectives.actor_critic import ActorCriticLoss
    from tdrl.objectives.values import Values
    from tdrl.pipelines import train, tune
    from tdrl.results import Result
    from tdrl.results.report import Report
    from tdrl.spaces import Spaces
    from tdrl.training import Run

__all__ = [
    "ActorCriticLoss",
    "Agent",
    "EpisodicBuffer",
    "Learner",
    "Observer",
    "Replay",
    "Report",
    "Result",
    "RolloutLearner",
    "Run",
    "Source",
    "Spaces",
    "Stateful",
    "TdrlError",
    "TracedLearner",
    "Values",
    "load_policy",
    "make_env",
    "train",
    "tune",
]

# Imported on first use: TorchRL takes seconds to load, and `tdrl --help` does not need it.
_HOMES = {
    "ActorCriticLoss": "tdrl.objectives.actor_critic",
    "Agent": "tdrl.agents",
    "EpisodicBuffer": "tdrl.buffers",
    "Report": "tdrl.results.report",
    "Result": "tdrl.results",
    "Run": "tdrl.training",
    "Spaces": "tdrl.spaces",
    "TracedLearner": "tdrl.learners",
    "Values": "tdrl.objectives.values",
    "load_policy": "tdrl.modules",
    "make_env": "tdrl.envs",
    "train": "tdrl.pipelines",
    "tune": "tdrl.pipelines",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'tdrl' has no attribute {name!r}")
    return getattr(load(_HOMES[name]), name)
