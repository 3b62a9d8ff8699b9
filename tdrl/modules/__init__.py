"""Networks, and the policy that wraps them for acting and saving."""

from tdrl.modules.actors import Actor, DeterministicActor, GaussianActor, QNetwork
from tdrl.modules.blueprint import Blueprint, Networks
from tdrl.modules.correlated import CorrelatedNoise
from tdrl.modules.critics import Critic
from tdrl.modules.dynamics import DynamicsCritic
from tdrl.modules.encoder import Encoder
from tdrl.modules.exploration import (
    EpsilonGreedy,
    Explorer,
    GaussianNoise,
    OrnsteinUhlenbeckNoise,
    PolicySampling,
)
from tdrl.modules.normalizer import ObservationNormalizer
from tdrl.modules.policy import Policy, load_policy
from tdrl.modules.residual import residual_mlp
from tdrl.modules.stochastic import (
    CategoricalActor,
    ChoiceSampling,
    DistributionActor,
    DistributionSampling,
    MultiCategoricalActor,
    NormalActor,
    SquashedMeanActor,
    StateValues,
)
from tdrl.modules.stock import as_policy
from tdrl.modules.to_torchrl import as_torchrl

__all__ = [
    "Actor",
    "Blueprint",
    "CategoricalActor",
    "ChoiceSampling",
    "CorrelatedNoise",
    "Critic",
    "DeterministicActor",
    "DistributionActor",
    "DistributionSampling",
    "DynamicsCritic",
    "Encoder",
    "EpsilonGreedy",
    "Explorer",
    "GaussianActor",
    "GaussianNoise",
    "MultiCategoricalActor",
    "Networks",
    "NormalActor",
    "ObservationNormalizer",
    "OrnsteinUhlenbeckNoise",
    "Policy",
    "PolicySampling",
    "QNetwork",
    "SquashedMeanActor",
    "StateValues",
    "as_policy",
    "as_torchrl",
    "load_policy",
    "residual_mlp",
]
