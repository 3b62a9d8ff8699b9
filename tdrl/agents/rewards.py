"""From the env's rewards to those that an agent learns from."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor

from tdrl.buffers import NoveltyBonus, RewardScale
from tdrl.errors import TdrlError

StepReward = Callable[[TensorDictBase], Tensor]
"""It maps single steps of any batch shape, with raw observations, to their rewards.

They have the shape of `steps["next", "reward"]`, which holds the env's own. If it is an `Observer`
it hears of the run's events, and so can learn; if it is `Stateful` it joins the checkpoint.
"""
_REWARD = ("next", "reward")


@dataclass(frozen=True)
class Rewards:
    """Replaces rewards by `own`, then scales them, and then adds a bonus. Each part is optional.

    Stored steps and logged returns keep the env's rewards. Unlike a buffer's transforms, this
    serves any replay, gives all ranks one unit, and has values logged in the env's own units.
    """

    scale: RewardScale | None = None
    novelty: NoveltyBonus | None = None
    own: StepReward | None = None

    def relabel(self, steps: TensorDictBase) -> TensorDictBase:
        """Return single steps with the rewards of `own`, and leave those that were given alone."""
        if self.own is None:
            return steps
        steps, before = steps.copy(), steps.get(_REWARD)
        with torch.no_grad():
            reward = torch.as_tensor(self.own(steps.copy()))
        if reward.numel() != before.numel():
            raise TdrlError(
                f"Your rewards have the shape {list(reward.shape)}, where {list(before.shape)} is "
                "needed: one for each step."
            )
        return steps.set(_REWARD, reward.reshape(before.shape).to(before.device, torch.float32))

    def observe(self, steps: TensorDictBase, stream: str) -> None:
        """Let the scale take in consecutive steps, which go on from the last of their `stream`."""
        if self.scale is not None:
            self.scale.observe(self.relabel(steps), stream=stream)

    def __call__(self, sample: TensorDictBase) -> TensorDictBase:
        """Scale the rewards of a sample of any shape, and add the bonus."""
        for part in (self.scale, self.novelty):
            if part is not None:
                sample = part.forward(sample)
        return sample

    def unscale_metrics(self, metrics: Mapping[str, float]) -> Mapping[str, float]:
        """Return a learner's metrics with `q_value` unscaled, and with `reward_unit`."""
        if self.scale is None:
            return metrics
        values = {"q_value": metrics["q_value"] * self.scale.unit} if "q_value" in metrics else {}
        return {**metrics, **values, "reward_unit": self.scale.unit}

    def unscale_values(self, loss: Any) -> Any:
        """Return what stands for a loss in evaluations, whose estimates are in the env's units."""
        if not hasattr(loss, "estimate_value") or self.own is not None:
            return None  # values of other rewards do not compare with the env's returns
        if (scale := self.scale) is None:
            return loss
        return SimpleNamespace(
            estimate_value=lambda *inputs: loss.estimate_value(*inputs) * scale.unit,
            discount=loss.discount,
        )
