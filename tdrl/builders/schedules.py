"""The schedules that the built-in algorithms use. Each function returns a list for a loop."""

import math
from typing import Literal

import torch

from tdrl.buffers import PrioritizedSampler
from tdrl.protocols import Schedule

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
