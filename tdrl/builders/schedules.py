"""The schedules that the built-in algorithms use. Each function returns a list for a loop."""

import math
from typing import Any, Literal

import torch

from tdrl.buffers import NoveltyBonus, PrioritizedSampler
from tdrl.objectives.max_entropy import MaxEntropyLoss
from tdrl.protocols import Schedule
from tdrl.schedules import Ramp, lr_setter

Decay = Literal["constant", "linear", "cosine"]


def lr_schedules(optimizer: torch.optim.Optimizer, lr: float, decay: Decay) -> list[Schedule]:
    """Let the learning rate fall from `lr` to 0 over the run, unless `decay` is "constant"."""
    set_lr = lr_setter(optimizer)

    def decay_lr(progress: float) -> None:
        cosine = (1 + math.cos(math.pi * progress)) / 2
        set_lr(lr * (cosine if decay == "cosine" else 1 - progress))

    return [] if decay == "constant" else [decay_lr]


def final_lr_schedules(
    optimizer: torch.optim.Optimizer, share: float, span: float
) -> list[Schedule]:
    """Let the learning rate fall to a share of its present value, in the second half of `span`."""
    lr = optimizer.param_groups[0]["lr"]
    return [] if share == 1 else [Ramp(optimizer, lr, lr * share, (span / 2, span))]


def beta_schedules(sampler: object, beta: float) -> list[Schedule]:
    """Let the exponent `beta` rise to 1 over the run, if `sampler` is a `PrioritizedSampler`."""
    if not isinstance(sampler, PrioritizedSampler):
        return []

    def anneal_beta(progress: float) -> None:
        sampler.beta = beta + (1 - beta) * progress

    return [anneal_beta]


def annealing_schedules(
    learner: Any,
    novelty: NoveltyBonus | None = None,
    *,
    final_lr: float = 1.0,
    final_entropy: float | None = None,
    span: float = 1.0,
) -> list[Schedule]:
    """Turn an agent from exploring to exploiting, starting from the values that its parts have.

    Args:
        learner: Has the optimiser, and the loss.
        novelty: Its weight falls to 0 in the first 60% of the span.
        final_lr: The share of the learning rate to which it falls in the span's second half.
        final_entropy: What the target entropy moves to over the span, if it is a `MaxEntropyLoss`.
        span: How long all this takes, as a share of the run. It may be above 1.
    """
    schedules: list[Schedule] = []
    if novelty is not None:
        schedules += [Ramp(novelty.weight, float(novelty.weight), 0, (0, 0.6 * span))]
    if final_lr != 1:
        schedules += final_lr_schedules(learner.optimizer, final_lr, span)
    if final_entropy is not None and isinstance(getattr(learner, "loss", None), MaxEntropyLoss):
        target = learner.loss.target_entropy
        schedules += [Ramp(target, float(target), final_entropy, (0, span))]
    return schedules
