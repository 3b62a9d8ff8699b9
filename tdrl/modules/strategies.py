"""The ways in which an `Explorer` can explore.

Each takes observations, [envs, features], and returns actions in the env's range: [envs, actions],
or [envs] if they are discrete.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from tdrl.errors import TdrlError
from tdrl.modules.networks.actors import ContinuousActor, GaussianActor, QNetwork
from tdrl.modules.networks.stochastic import CategoricalActor, DistributionActor


class DistributionSampling(nn.Module):
    """A strategy that also keeps what a policy gradient needs."""

    extra_keys = ("sample", "action_log_prob")

    def forward(self, actor: DistributionActor, observation: Tensor, *_: Any) -> tuple[Tensor, ...]:
        """Return the env's action, the sample behind it, and the sample's log-probability."""
        sample, log_prob = actor.sample(observation)
        return actor.to_action(sample), sample, log_prob


class ChoiceSampling(nn.Module):
    """A strategy that takes a softmax actor's own samples, as discrete SAC does."""

    def forward(self, actor: CategoricalActor, observation: Tensor, *_: Any) -> Tensor:
        return actor.sample(observation)[0]


class PolicySampling(nn.Module):
    """A strategy that takes a tanh-Gaussian actor's own samples, as SAC does."""

    def forward(self, actor: GaussianActor, observation: Tensor, *_: Any) -> Tensor:
        mean, log_std = actor.mean_and_log_std(observation)
        return actor.bounds.from_unit(mean.addcmul(log_std.exp(), torch.randn_like(mean)).tanh())


class GaussianNoise(nn.Module):
    """A strategy that adds independent Gaussian noise to the best action, as TD3 does.

    Its deviation, `std`, is in units of half the action range.
    """

    def __init__(self, std: float) -> None:
        super().__init__()
        self.std = std

    def forward(self, actor: ContinuousActor, observation: Tensor, *_: Any) -> Tensor:
        action = actor.best_unit_action(observation)
        return actor.bounds.from_unit(action.add(torch.randn_like(action), alpha=self.std))


class OrnsteinUhlenbeckNoise(nn.Module):
    """A strategy that adds correlated noise to the best action, as DDPG does.

    The noise follows x <- (1 - theta) x + std * N(0, 1), from 0 at each env's episode start.

    Args:
        shape: That of the batched env's actions, [envs, actions].
        std: The size of each change, in units of half the action range.
        theta: The share of the noise that fades at each step.
    """

    noise: Tensor

    def __init__(self, shape: tuple[int, ...], std: float = 0.2, theta: float = 0.15) -> None:
        super().__init__()
        self.shape, self.std, self.theta = list(shape), std, theta
        self.register_buffer("noise", torch.zeros(shape))

    def forward(
        self, actor: ContinuousActor, observation: Tensor, is_init: Tensor, step: int
    ) -> Tensor:
        self.noise.masked_fill_(is_init.to(self.noise.device), 0).mul_(1 - self.theta)
        self.noise.add_(torch.randn_like(self.noise), alpha=self.std)
        return actor.bounds.from_unit(actor.best_unit_action(observation) + self.noise)


class EpsilonGreedy(nn.Module):
    """A strategy in which each env acts at random with a chance that falls linearly, as in DQN.

    The chance goes from `start` to `end` over the first `steps` frames.
    """

    def __init__(self, start: float, end: float, steps: int) -> None:
        super().__init__()
        self.start, self.end, self.steps = start, end, steps

    def epsilon(self, step: Any) -> Any:
        """Return the chance of a random action after `step` frames, a number or a tensor."""
        share = step / self.steps
        share = share.clamp(max=1) if isinstance(share, Tensor) else min(share, 1)
        return self.start + (self.end - self.start) * share

    def forward(self, actor: QNetwork, observation: Tensor, is_init: Tensor, step: Any) -> Tensor:
        best = actor.best_action(observation)
        chosen = torch.rand(best.shape, device=best.device) < self.epsilon(step)
        return actor.random_action(observation).where(chosen, best)


class CorrelatedNoise(nn.Module):
    """A strategy whose noise is N(0, 1) at each step, but drifts slowly.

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

    def fit(self, shape: tuple[int, ...], device: torch.device) -> None:
        """Make room for noise of this shape, unless there is. NaN stands for none drawn yet."""
        shape = (*shape, len(self.correlations))
        if self._processes.shape != shape:
            self._processes = torch.full(shape, torch.nan)
        if self._processes.device != device or self._kept.device != device:
            for name in ("_processes", "_kept", "_renewed"):
                setattr(self, name, getattr(self, name).to(device))

    def draw(self, like: Tensor, is_init: Tensor | None = None) -> Tensor:
        """Advance by one step, and return noise of the shape of `like`, [envs..., actions].

        `is_init`, [envs..., 1], is true where an episode has just begun.
        """
        self.fit(like.shape, like.device)
        processes = self._processes
        fresh, begun = torch.randn(processes.shape, device=like.device), processes.isnan()
        if is_init is not None:
            ones = [1] * (processes.ndim - is_init.ndim)
            begun = begun | is_init.to(like.device).reshape(*is_init.shape, *ones)
        processes.copy_(fresh.where(begun, (self._kept * processes).addcmul(self._renewed, fresh)))
        return (processes.sum(-1) * len(self.correlations) ** -0.5).to(like)

    def forward(
        self, actor: Any, observation: Tensor, is_init: Tensor | None = None, *_: Any
    ) -> Tensor:
        like = observation[..., :1].expand(*observation.shape[:-1], actor.bounds.size)
        noise = self.draw(like, is_init)
        if self.std is not None:
            action = actor.best_unit_action(observation).add(noise, alpha=self.std)
            return actor.bounds.from_unit(action)
        if not hasattr(actor, "mean_and_log_std"):
            raise TdrlError(
                f"A {type(actor).__name__} has no noise of its own: give CorrelatedNoise a std."
            )
        mean, log_std = actor.mean_and_log_std(observation)
        return actor.bounds.from_unit(mean.addcmul(log_std.exp(), noise).tanh())

    def get_extra_state(self) -> Any:
        """Return the processes, whose shape is only known once they have been used."""
        return self._processes.clone()

    def set_extra_state(self, state: Any) -> None:
        self._processes = state.clone()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._processes = self._processes.clone()  # a process is sent the same memory
