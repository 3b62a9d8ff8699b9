"""The parts of an on-policy algorithm."""

from collections.abc import Sequence

from tensordict.nn import TensorDictModuleBase

from tdrl.errors import TdrlError
from tdrl.modules import (
    Actor,
    Blueprint,
    CategoricalActor,
    DistributionActor,
    MixedNormalActor,
    MultiCategoricalActor,
    NormalActor,
    SquashedMeanActor,
)


def make_distribution_actor(
    plan: Blueprint,
    hidden: Sequence[int],
    activation: str = "tanh",
    initial_std: float = 1.0,
    squash_mean: bool = False,
) -> DistributionActor:
    """Build the actor that suits the env's actions: a Gaussian, softmaxes, or both.

    Args:
        plan: Knows the actions, and what the networks see of the env.
        hidden: The widths of the hidden layers.
        activation: "tanh" or "relu".
        initial_std: Of continuous actions at the start, in units of half the action range.
        squash_mean: Whether the mean of continuous actions passes through tanh.
    """
    action = plan.spaces.action
    if squash_mean:
        if action.kind != "continuous" or isinstance(plan.own.actor, Actor | TensorDictModuleBase):
            raise TdrlError("--squash-mean is for continuous actions, from a plain network.")
        return plan.actor(SquashedMeanActor, hidden, activation, initial_std)
    if action.low:
        kind = MixedNormalActor if action.parts else NormalActor
        return plan.actor(kind, hidden, activation, initial_std)
    return plan.actor(
        MultiCategoricalActor if action.parts else CategoricalActor, hidden, activation
    )
