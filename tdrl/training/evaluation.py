"""Forwards to `tdrl.envs.evaluation`."""

from tdrl.envs.evaluation import MAX_DECISIONS, ValueFunction, evaluate, play

__all__ = ["MAX_DECISIONS", "ValueFunction", "evaluate", "play"]
