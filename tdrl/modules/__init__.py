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
from tdrl.modules.stochastic import (
    CategoricalActor,
    DistributionActor,
    DistributionSampling,
    NormalActor,
    StateValues,
)

__all__ = [
    "Actor",
    "CategoricalActor",
    "Critic",
    "DeterministicActor",
    "DistributionActor",
    "DistributionSampling",
    "EpsilonGreedy",
    "Explorer",
    "GaussianActor",
    "GaussianNoise",
    "NormalActor",
    "ObservationNormalizer",
    "OrnsteinUhlenbeckNoise",
    "Policy",
    "PolicySampling",
    "QNetwork",
    "StateValues",
    "load_policy",
]
