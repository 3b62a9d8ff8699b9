"""Networks, and the policy that wraps them for acting and saving."""

from tdrl.modules.actors import Actor, DeterministicActor, GaussianActor, QNetwork
from tdrl.modules.critics import Critic
from tdrl.modules.exploration import (
    EpsilonGreedy,
    Explorer,
    GaussianNoise,
    OrnsteinUhlenbeckNoise,
    PolicySampling,
)
from tdrl.modules.normalizer import ObservationNormalizer
from tdrl.modules.policy import Policy, load_policy

__all__ = [
    "Actor",
    "Critic",
    "DeterministicActor",
    "EpsilonGreedy",
    "Explorer",
    "GaussianActor",
    "GaussianNoise",
    "ObservationNormalizer",
    "OrnsteinUhlenbeckNoise",
    "Policy",
    "PolicySampling",
    "QNetwork",
    "load_policy",
]
