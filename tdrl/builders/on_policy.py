"""The parts of an on-policy algorithm."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from tensordict.nn import TensorDictModuleBase
from torchrl.objectives import LossModule

from tdrl.agents.rollouts import JoinedBatches, Rollouts, WholeEpisodes
from tdrl.errors import TdrlError
from tdrl.learners import EpochLearner, TracedLearner
from tdrl.modules import (
    Actor,
    Blueprint,
    CategoricalActor,
    DistributionActor,
    MultiCategoricalActor,
    NormalActor,
    Policy,
    SquashedMeanActor,
)
from tdrl.objectives import Advantages, ReturnScale


def make_distribution_actor(
    plan: Blueprint,
    hidden: Sequence[int],
    activation: str = "tanh",
    initial_std: float = 1.0,
    squash_mean: bool = False,
) -> DistributionActor:
    """Build the actor that suits the env's actions: a Gaussian, or one or more softmaxes.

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
    if action.kind == "continuous":
        return plan.actor(NormalActor, hidden, activation, initial_std)
    return plan.actor(
        MultiCategoricalActor if action.parts else CategoricalActor, hidden, activation
    )


def make_rollouts(
    policy: Policy,
    scale: ReturnScale | None = None,
    *,
    batches: int = 1,
    episodes: int | None = None,
    min_steps: int = 2,
    max_lag: int = 2,
) -> Rollouts:
    """Return what gathers collected batches into rollouts.

    Args:
        policy: Keeps the observation statistics.
        scale: Divides the rewards and costs, if it is given.
        batches: The batches that make up a rollout.
        episodes: If it is given, a rollout is this many whole episodes instead.
        min_steps: The fewest steps that those episodes may have in all.
        max_lag: A worker's batch is left out if more updates were made since its policy.
    """
    gather = WholeEpisodes(episodes, min_steps) if episodes else JoinedBatches(batches)
    return Rollouts(policy, scale, gather, max_lag)


def make_epoch_learner(
    loss: LossModule,
    advantages: Advantages,
    *,
    lr: float = 3e-4,
    make_optimizer: Callable[[list[torch.nn.Parameter]], Any] | None = None,
    epochs: int = 10,
    batch_size: int | None = 64,
    refresh_advantages: bool = False,
    sequence_length: int | None = None,
    **learning: Any,
) -> EpochLearner:
    """Return a learner that makes passes over each rollout.

    Args:
        loss: Any `LossModule` that reads advantages.
        advantages: Estimates them. Its encoder is trained too.
        lr: The learning rate of Adam, if there is no `make_optimizer`.
        make_optimizer: Builds one optimiser or several, of the parameters that it is given.
        epochs: The passes over each rollout.
        batch_size: The rows of each update, or None for the whole rollout.
        refresh_advantages: Estimate advantages anew before each pass.
        sequence_length: For a policy with memory, the consecutive steps that gradients cross.
        learning: Further arguments of `TracedLearner`, such as `max_grad_norm`.
    """
    encoder = advantages.encoder
    parameters = [*loss.parameters(), *(encoder.parameters() if encoder else ())]
    optimizer = (make_optimizer or partial(torch.optim.Adam, lr=lr, eps=1e-5))(parameters)
    learner = TracedLearner(loss, optimizer, transform=encoder and encoder.minibatch, **learning)
    return EpochLearner(
        learner, advantages, epochs, batch_size, refresh_advantages, sequence_length
    )
