"""The parts of an off-policy algorithm."""

from torchrl.objectives import HardUpdate, LossModule, SoftUpdate

from tdrl.agents import Rewards
from tdrl.buffers import (
    NoveltyBonus,
    PrioritizedSampler,
    RecentSampler,
    RewardScale,
    SequenceSampler,
    UniformSampler,
)
from tdrl.buffers.samplers import EpisodeSampler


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
) -> Rewards:
    """Return what an off-policy loop is to do to sampled rewards.

    Args:
        scale: Whether to divide them by the task's own unit.
        novelty: The weight of a novelty bonus, or 0 for none.
        observation_size: The length of the vector whose novelty counts.
        discount: The unit averages over as many steps as this looks ahead, but at most 50.
    """
    horizon = 1 / max(1 - discount, 0.02)
    bonus = NoveltyBonus(observation_size, novelty) if novelty else None
    return Rewards(RewardScale(horizon) if scale else None, bonus)
