"""A learned model of the env, and replay of what it imagines."""

from tdrl.model_based.ensemble import ProbabilisticEnsemble
from tdrl.model_based.fitting import DynamicsLoss, EnsembleFitter
from tdrl.model_based.imagination import ImaginedReplay, imagine
from tdrl.model_based.terminations import Termination, known_termination

__all__ = [
    "DynamicsLoss",
    "EnsembleFitter",
    "ImaginedReplay",
    "ProbabilisticEnsemble",
    "Termination",
    "imagine",
    "known_termination",
]
