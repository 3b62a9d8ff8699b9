"""The schedules that the built-in algorithms use. Each function returns a list for a loop."""

import math
from typing import Literal

import torch

from tdrl.buffers import NoveltyBonus, PrioritizedSampler
from tdrl.learners import EagerLearner
from tdrl.objectives.max_entropy import MaxEntropyLoss
from tdrl.protocols import Schedule
from tdrl.schedules import Ramp

Decay = Literal["constant", "linear", "cosine"]


def lr_schedules(optimizer: torch.optim.Optimizer, lr: float, decay: Decay) -> list[Schedule]:
    """Let the learning rate fall from `lr` to 0 over the run, unless `decay` is "constant"."""

    def decay_lr(progress: float) -> None:
        cosine = (1 + math.cos(math.pi * progress)) / 2
        for group in optimizer.param_groups:
            group["lr"] = lr * (cosine if decay == "cosine" else 1 - progress)

    return [] if decay == "constant" else [decay_lr]


def beta_schedules(sampler: object, beta: float) -> list[Schedule]:
    """Let the exponent `beta` rise to 1 over the run, if `sampler` is a `PrioritizedSampler`."""
    if not isinstance(sampler, PrioritizedSampler):
        return []

    def anneal_beta(progress: float) -> None:
        sampler.beta = beta + (1 - beta) * progress

    return [anneal_beta]


def annealing_schedules(
    learner: EagerLearner,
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
        lr = learner.optimizer.defaults["lr"]
        schedules += [Ramp(learner.optimizer, lr, lr * final_lr, (span / 2, span))]
    if final_entropy is not None and isinstance(learner.loss, MaxEntropyLoss):
        target = learner.loss.target_entropy
        schedules += [Ramp(target, float(target), final_entropy, (0, span))]
    return schedules
