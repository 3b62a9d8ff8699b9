"""From the env's rewards to those that an agent learns from."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn
from torch.optim import Optimizer

from tdrl.buffers import NoveltyBonus, RewardScale, Smoothness
from tdrl.errors import DivergedError, TdrlError
from tdrl.modules.networks.layers import evaluating
from tdrl.protocols import Observer, Stateful

StepReward = Callable[[TensorDictBase], Tensor]
"""It maps single steps, of shape [steps] and with raw observations, to their rewards.

They have the shape of `steps["next", "reward"]`, which holds the env's own. If it is an `Observer`
it hears of the run's events, and so can learn. Its state joins the checkpoint, and so do the
modules and optimisers among its attributes.
"""
_REWARD = ("next", "reward")


@dataclass(frozen=True)
class Rewards:
    """Replaces rewards by `own`, takes off a penalty, scales them, and adds a bonus, in this order.

    Each part is optional. Stored steps and logged returns keep the env's rewards. Unlike a buffer's
    transforms, this serves any replay, gives all ranks one unit, and logs values in the env's.
    """

    scale: RewardScale | None = None
    novelty: NoveltyBonus | None = None
    own: StepReward | None = None
    smoothness: Smoothness | None = None

    @property
    def relabels(self) -> bool:
        """Whether single steps get other rewards than the env's."""
        return self.own is not None or self.smoothness is not None

    @property
    def learns(self) -> bool:
        """Whether `own` may change over the run."""
        return isinstance(self.own, Observer) or bool(self._own_parts())

    def parts(self) -> dict[str, Stateful]:
        """Return what joins the checkpoint, by name."""
        parts = {"reward scale": self.scale, "novelty": self.novelty, **self._own_parts()}
        return {name: part for name, part in parts.items() if part is not None}

    def of_steps(self, steps: TensorDictBase) -> Tensor:
        """Return the rewards of single steps of any batch shape, by `own` and `smoothness`."""
        if self.own is not None:
            steps = steps.copy().set(_REWARD, self._own_rewards(steps))
        return steps.get(_REWARD) if self.smoothness is None else self.smoothness.rewards(steps)

    def _own_rewards(self, steps: TensorDictBase) -> Tensor:
        """`own` gets a flat copy on the device of its weights, and runs in evaluation mode."""
        assert self.own is not None
        before, rows = steps.get(_REWARD), steps.reshape(-1).clone()
        modules = nn.ModuleList(p for p in self._own_parts().values() if isinstance(p, nn.Module))
        if (weight := next(modules.parameters(), None)) is not None:
            rows = rows.to(weight.device)
        with evaluating(modules):
            reward = self.own(rows)
        if reward is None:
            raise TdrlError("Your reward function returned None. It must return the rewards.")
        reward = torch.as_tensor(reward).to(before.device, torch.float32)
        if reward.numel() != before.numel():
            raise TdrlError(
                f"Your rewards have the shape {list(reward.shape)}, where "
                f"{[len(rows), *before.shape[steps.ndim :]]} is needed: one for each step."
            )
        if not reward.isfinite().all():
            raise DivergedError("Your reward function gave a reward that is not finite.")
        return reward.detach().reshape(before.shape)

    def relabel(self, steps: TensorDictBase) -> TensorDictBase:
        """Return single steps with the rewards of `of_steps`, and leave the given ones alone."""
        return steps.copy().set(_REWARD, self.of_steps(steps)) if self.relabels else steps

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
        if not hasattr(loss, "estimate_value") or self.relabels:
            return None  # values of other rewards do not compare with the env's returns
        if (scale := self.scale) is None:
            return loss
        return SimpleNamespace(
            estimate_value=lambda *inputs: loss.estimate_value(*inputs) * scale.unit,
            discount=loss.discount,
        )

    def _own_parts(self) -> dict[str, Any]:
        """A module's `state_dict` has its submodules, but would lose its optimiser."""
        attributes = getattr(self.own, "__dict__", {}).items()
        held = {f"reward's {k}": v for k, v in attributes if isinstance(v, nn.Module | Optimizer)}
        return held | ({"reward": self.own} if isinstance(self.own, Stateful) else {})
