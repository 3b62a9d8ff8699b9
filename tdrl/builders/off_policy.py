"""The parts of an off-policy algorithm."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torchrl.objectives import HardUpdate, LossModule, SoftUpdate

from tdrl.agents import Agent, Rewards, StepReward
from tdrl.buffers import (
    NoveltyBonus,
    PrioritizedSampler,
    RecentSampler,
    RewardScale,
    SequenceSampler,
    UniformSampler,
)
from tdrl.buffers.samplers import EpisodeSampler
from tdrl.learners import TracedLearner
from tdrl.modules import Blueprint, Critic, Explorer, Policy


def make_agent(
    policy: Policy,
    exploration: nn.Module,
    loss: LossModule,
    *,
    lr: float = 1e-3,
    optimizer: torch.optim.Optimizer | Sequence[torch.optim.Optimizer] | None = None,
    actor_every: int = 1,
    device: str = "cpu",
    **learning: Any,
) -> Agent:
    """Join a policy and its loss into an agent.

    Args:
        policy: Holds the actor that `loss` trains. Its encoder is trained too.
        exploration: An `Explorer`'s strategy.
        loss: Any `LossModule`.
        lr: The learning rate of Adam, if no `optimizer` is given.
        optimizer: One or several, of the parameters of the loss and the encoder.
        actor_every: The terms `loss_actor` and `loss_alpha` count in every n-th update.
        device: Where the networks are moved to.
        learning: Further arguments of `TracedLearner`, such as `target_updater`. Its `transform`
            is `policy.prepare` unless one is given.
    """
    explorer, encoder = Explorer(policy, exploration).to(device), policy.module.encoder
    parameters = [*loss.to(device).parameters(), *(encoder.parameters() if encoder else ())]
    every = {"loss_actor": actor_every, "loss_alpha": actor_every}
    options: dict[str, Any] = {"transform": policy.prepare, "every": every} | learning
    optimizer = optimizer or torch.optim.Adam(parameters, lr=lr)
    return Agent(explorer, TracedLearner(loss, optimizer, **options))


def make_critic(
    plan: Blueprint, hidden: Sequence[int], *, members: int = 2, outputs: int = 1, **layers: Any
) -> Critic:
    """Build an ensemble of critics, from the user's own networks if `plan` has any.

    Args:
        plan: Knows what the networks see of the env.
        hidden: The widths of the hidden layers.
        members: How many critics there are.
        outputs: 1 for a plain value, or the number of quantiles or atoms.
        layers: Further arguments of `Critic`, such as `layer_norm`.
    """
    if plan.own.critics:
        return plan.own_critic(plan.own.critics, outputs)
    return plan.critic(hidden, members=members, outputs=outputs, **layers)


def make_target_updater(
    loss: LossModule, polyak: float, hard_update_every: int = 0
) -> SoftUpdate | HardUpdate | None:
    """Return TorchRL's updater for a loss's target networks, or None if it has none.

    Args:
        loss: Any `LossModule`.
        polyak: How far the targets move in each of the updater's steps.
        hard_update_every: If it is not 0, they are copied after this many steps instead.
    """
    if not any(name.startswith("target_") for name, _ in loss.named_children()):
        return None
    if hard_update_every:
        return HardUpdate(loss, value_network_update_interval=hard_update_every)
    return SoftUpdate(loss, tau=polyak)


def make_sampler(
    priority_alpha: float = 0.0,
    priority_beta: float = 0.4,
    sequence_length: int | None = None,
    burn_in: int = 0,
    recency: float = 0.0,
) -> EpisodeSampler:
    """Return a sampler for an `EpisodicBuffer`: of sequences, by priority, by age, or uniform.

    Args:
        priority_alpha: The exponent of prioritised replay; 0 samples uniformly.
        priority_beta: The exponent of its importance weights.
        sequence_length: For a policy with memory, the consecutive steps of each draw.
        burn_in: The steps before those, which only warm the memory up.
        recency: How much recent steps are favoured; 0 samples uniformly.
    """
    if sequence_length:
        return SequenceSampler(sequence_length, burn_in)
    if priority_alpha:
        return PrioritizedSampler(priority_alpha, priority_beta)
    return RecentSampler(recency) if recency else UniformSampler()


def make_rewards(
    scale: bool,
    novelty: float,
    observation_size: int,
    discount: float = 0.99,
    own: StepReward | None = None,
) -> Rewards:
    """Return what an off-policy loop is to do to sampled rewards.

    Args:
        scale: Whether to divide them by the task's own unit.
        novelty: The weight of a novelty bonus, or 0 for none.
        observation_size: The length of the vector whose novelty counts.
        discount: The unit averages over as many steps as this looks ahead, but at most 50.
        own: Gives the rewards of single steps, in place of the env's.
    """
    horizon = 1 / max(1 - discount, 0.02)
    bonus = NoveltyBonus(observation_size, novelty) if novelty else None
    return Rewards(RewardScale(horizon) if scale else None, bonus, own)
