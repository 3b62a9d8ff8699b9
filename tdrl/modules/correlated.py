"""Exploration noise that is correlated in time."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from tdrl.errors import TdrlError
from tdrl.modules.networks.actors import ContinuousActor


class CorrelatedNoise(nn.Module):
    """An `Explorer`'s strategy whose noise is N(0, 1) at each step, but drifts slowly.

    Independent noise cancels out within a few steps, so it seldom swings a pendulum up. This noise
    is the sum of AR(1) processes of several speeds, which is close to the pink noise of Eberhard
    et al. 2023. Each env and action dimension has its own, drawn anew when an episode begins.

    Args:
        std: The noise's size, in units of half the action range, added to the actor's best action.
            If it is None, the noise takes the place of a Gaussian actor's own, so that each action
            still has that actor's distribution.
        correlations: Each process's correlation between one step and the next.
    """

    def __init__(
        self, std: float | None = None, correlations: Sequence[float] = (0.0, 0.7, 0.93, 0.985)
    ) -> None:
        super().__init__()
        if not correlations or not all(0 <= each <= 1 for each in correlations):
            raise TdrlError(f"Give at least one correlation from 0 to 1, not {correlations}.")
        self.std, self.correlations = std, list(correlations)
        self._kept = torch.tensor(self.correlations)
        self._renewed = (1 - self._kept**2).sqrt()
        self._processes = torch.zeros(0)

    def draw(self, like: Tensor, is_init: Tensor | None = None) -> Tensor:
        """Advance by one step, and return noise of the shape of `like`, [envs..., actions].

        Args:
            is_init: Shape [envs..., 1]. It is true where an episode has just begun.
        """
        processes = torch.randn(*like.shape, len(self.correlations))
        if processes.shape == self._processes.shape:
            continued = (self._kept * self._processes).addcmul_(self._renewed, processes)
            if is_init is not None and is_init.any():
                begun = is_init.cpu().reshape(*is_init.shape, *[1] * (like.ndim + 1 - is_init.ndim))
                continued = processes.where(begun, continued)
            processes = continued
        self._processes = processes
        return processes.sum(-1).mul_(len(self.correlations) ** -0.5).to(like)

    def forward(
        self, actor: ContinuousActor, observation: Tensor, is_init: Tensor | None = None, *_: Any
    ) -> Tensor:
        """Return a noisy action, in the env's own range, for each observation."""
        like = observation.new_empty(*observation.shape[:-1], actor.bounds.size)
        return noisy_action(actor, observation, self.draw(like, is_init), self.std)

    def get_extra_state(self) -> Any:
        """Return the processes, whose shape is only known once they have been used."""
        return self._processes

    def set_extra_state(self, state: Any) -> None:
        """Go on from saved processes."""
        self._processes = state


def noisy_action(actor: Any, observation: Tensor, noise: Tensor, std: float | None) -> Tensor:
    """Return the action, [..., actions], that `CorrelatedNoise(std)` makes of `noise`."""
    if std is not None:
        return actor.bounds.from_unit(actor.best_unit_action(observation).add(noise, alpha=std))
    if not hasattr(actor, "mean_and_log_std"):
        raise TdrlError(
            f"A {type(actor).__name__} has no noise of its own: give CorrelatedNoise a std."
        )
    mean, log_std = actor.mean_and_log_std(observation)
    return actor.bounds.from_unit(mean.addcmul(log_std.exp(), noise).tanh())
