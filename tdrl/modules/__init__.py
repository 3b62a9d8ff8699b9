"""Networks, and the policy that wraps them for acting and saving."""

from tdrl.modules.adapters.blueprint import Blueprint, Networks
from tdrl.modules.adapters.to_torchrl import as_torchrl
from tdrl.modules.carry_over import start_at_zero
from tdrl.modules.exploration import Explorer
from tdrl.modules.networks.actors import Actor, DeterministicActor, GaussianActor, QNetwork
from tdrl.modules.networks.critics import Critic, StateValues
from tdrl.modules.networks.encoder import Encoder
from tdrl.modules.networks.layers import residual_mlp
from tdrl.modules.networks.mixed import MixedGaussianActor, MixedNormalActor
from tdrl.modules.networks.normalizer import ObservationNormalizer
from tdrl.modules.networks.predicting import DynamicsCritic
from tdrl.modules.networks.stochastic import (
    CategoricalActor,
    DistributionActor,
    MultiCategoricalActor,
    NormalActor,
    SquashedMeanActor,
)
from tdrl.modules.policy import Policy, load_policy
from tdrl.modules.stock import as_policy
from tdrl.modules.strategies import (
    ChoiceSampling,
    CorrelatedNoise,
    DistributionSampling,
    EpsilonGreedy,
    GaussianNoise,
    OrnsteinUhlenbeckNoise,
    PolicySampling,
)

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
    "MixedGaussianActor",
    "MixedNormalActor",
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
    "start_at_zero",
]
