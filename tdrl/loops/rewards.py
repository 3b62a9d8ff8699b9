"""What an off-policy loop does to rewards between the replay and the learner."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

from tensordict import TensorDictBase

from tdrl.buffers import NoveltyBonus, RewardScale
from tdrl.objectives import Constraint
from tdrl.run.run import Run


@dataclass
class Rewards:
    """Scales sampled rewards and then adds a bonus; by default it does neither.

    Unlike a buffer's transforms, it serves any replay, gives all ranks one unit, and has values
    logged in the env's own units.
    """

    scale: RewardScale | None = None
    novelty: NoveltyBonus | None = None
    _constraint: Constraint | None = field(default=None, init=False)

    def join(self, run: Run[Any]) -> None:
        """Register with a run that is about to begin, and take in the data that it starts with."""
        self._constraint = run.constraint
        for name, part in {"reward scale": self.scale, "novelty": self.novelty}.items():
            if part is not None:
                run.register(name, part)
        if self.scale is not None and not run.resuming:
            for steps in run.reuse.blocks():
                self.scale.observe(steps, stream="earlier")

    def observe(self, run: Run[Any]) -> None:
        """Take in the batch that each rank has just collected, and tell any constraint the unit."""
        if self.scale is None:
            return
        for rank, batch in enumerate(run.latest_batches):
            self.scale.observe(batch, stream=f"{rank}/")
        if run.constraint is not None:
            run.constraint.reward_unit = self.scale.unit

    def __call__(self, sample: TensorDictBase) -> TensorDictBase:
        """Return a sample of any shape with the rewards that are to be learned from."""
        for part in (self.scale, self.novelty):
            if part is not None:
                sample = part.forward(sample)
        return sample if self._constraint is None else self._constraint.clip_costs(sample)

    def unscale_metrics(self, metrics: Mapping[str, float]) -> Mapping[str, float]:
        """Return a learner's metrics with `q_value` in the env's units, and with `reward_unit`."""
        if self.scale is None:
            return metrics
        values = {"q_value": metrics["q_value"] * self.scale.unit} if "q_value" in metrics else {}
        return {**metrics, **values, "reward_unit": self.scale.unit}

    def unscale_values(self, loss: Any) -> Any:
        """Return what stands for a loss in evaluations, whose estimates are in the env's units."""
        if (scale := self.scale) is None or not hasattr(loss, "estimate_value"):
            return loss
        return SimpleNamespace(
            estimate_value=lambda *inputs: loss.estimate_value(*inputs) * scale.unit,
            discount=loss.discount,
        )
