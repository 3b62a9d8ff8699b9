"""Limits on the mean cost of an episode, held by Lagrange multipliers."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor

from tdrl.objectives.return_scale import ReturnScale

_WINDOW = 16  # episodes, or more if more end together
_ARRAYS = ("multipliers", "_integral", "_trend", "_recent")


class Constraint:
    """One multiplier per cost, steered by PID control on measured costs (Stooke et al. 2020).

    With only an integral gain, that is gradient ascent on the multiplier.

    Args:
        limits: The most that each cost may sum to over an episode, on average.
        gains: The proportional, integral and derivative gains.
        period: The frames that the integral and the derivative take as their unit of time, so
            that the size of a batch does not matter.
        margin: The controller aims this share below the limits.
        hold_from: After so many frames, multipliers no longer fall. A policy can swing between no
            cost and far too much, and this stops it on the safe side.
        relative: Whether errors are measured in limits, and count as one at most.
        scale: If given, multipliers are in its units, in which rewards and costs are alike.
        device: Where `weights` lives.
    """

    def __init__(
        self,
        limits: Sequence[float],
        gains: tuple[float, float, float] = (0.0, 0.035, 0.0),
        period: int = 20_000,
        *,
        margin: float = 0.0,
        hold_from: float = math.inf,
        relative: bool = True,
        scale: ReturnScale | None = None,
        device: str = "cpu",
    ) -> None:
        self.limits = np.array(limits, float)
        self.multipliers = np.zeros(len(limits))
        self._integral, self._trend = np.zeros((2, len(limits)))
        self._recent = np.zeros((0, len(limits)))
        self._gains, self._period, self._relative, self._scale = gains, period, relative, scale
        self._frames, self._hold_from = 0, hold_from
        self._aim = self.limits - margin * np.abs(self.limits)
        self.weights = torch.eye(1 + len(limits), device=device)[0].clone()
        """The weights of the reward and of each cost. They change in place, for traced updates."""
        self.reward_unit = 1.0
        """What rewards, unlike costs, are divided by before their values are learned."""

    def blend(self, values: Tensor) -> Tensor:
        """Return (reward - multipliers . costs) / (1 + the sum of the multipliers).

        Args:
            values: Shape [..., 1 + costs]. The result has shape [...].
        """
        return (values * self.weights).sum(-1)

    def update(
        self, batch: TensorDictBase, episode_costs: Sequence[Any], frames: int, rank: int = 0
    ) -> None:
        """Take in a rank's batch of `frames` frames, and the costs of episodes that ended in it."""
        self._frames += frames
        if self._scale is not None:
            self._scale.observe(batch, rank)
        if len(episode_costs):
            if not len(self._recent):
                self._trend = np.mean(episode_costs, 0)
            kept = max(_WINDOW, len(episode_costs))
            self._recent = np.concatenate([self._recent, episode_costs])[-kept:]
        if len(self._recent):
            self._steer(self._recent.mean(0), frames / self._period)

    def clip_costs(self, sample: TensorDictBase) -> TensorDictBase:
        """Bring a replayed sample's wild costs down, if there is a `scale` to tell them by."""
        return sample if self._scale is None else self._scale.clip(sample, rewards=False)

    def holds(self, costs: Sequence[float]) -> bool:
        """Tell whether each of an episode's mean `costs` is within its limit."""
        return bool((np.array(costs) <= self.limits).all())

    def _steer(self, cost: np.ndarray, periods: float) -> None:
        error, rise = cost - self._aim, np.maximum(cost - self._trend, 0)
        self._trend = self._trend + (cost - self._trend) * min(periods, 1)
        if self._relative:
            unit = np.where(self.limits != 0, np.abs(self.limits), 1)
            error, rise = (error / unit).clip(-1, 1), (rise / unit).clip(0, 1)
        proportional, integral, derivative = self._gains
        self._integral = np.maximum(self._integral + integral * error * periods, 0)
        wanted = proportional * error + self._integral + derivative * rise
        floor = self.multipliers if self._frames > self._hold_from else 0
        self.multipliers = np.maximum(wanted, floor)
        weights = np.array([1, *-self.multipliers]) / (1 + self.multipliers.sum())
        if self._scale is not None:
            weights *= self._scale.deviation[0] / self._scale.deviation
        weights[1:] /= self.reward_unit
        self.weights.copy_(torch.from_numpy(weights))

    def start_from(self, state: dict[str, Any]) -> None:
        """Take the multipliers of an earlier run's `state_dict`, if it had as many limits."""
        if len(state["multipliers"]) == len(self.limits):
            self.multipliers = np.array(state["multipliers"])
            self._integral = np.array(state["_integral"])
            self.weights.copy_(state["weights"])
            if self._scale is not None and state["scale"]:
                self._scale.start_from(state["scale"])

    def state_dict(self) -> dict[str, Any]:
        """Return the multipliers and the controller's state, for a checkpoint."""
        arrays = {name: getattr(self, name).tolist() for name in _ARRAYS}
        return {
            **arrays,
            "frames": self._frames,
            "weights": self.weights,
            "reward_unit": self.reward_unit,
            "scale": self._scale and self._scale.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore what `state_dict` returned."""
        for name in _ARRAYS:
            setattr(self, name, np.array(state[name]))
        self._recent = self._recent.reshape(-1, len(self.limits))
        self.weights.copy_(state["weights"])
        self._frames = state.get("frames", 0)
        self.reward_unit = state.get("reward_unit", 1.0)
        if self._scale is not None:
            self._scale.load_state_dict(state["scale"])
