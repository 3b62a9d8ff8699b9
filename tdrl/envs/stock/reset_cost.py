"""Turning termination into a penalty and a fresh start within the same episode."""

from typing import Any

import torch
from tensordict import TensorDictBase
from torchrl.data import Composite
from torchrl.envs import Transform


class ResetCost(Transform):
    """When the task terminates, takes `penalty` off the reward, resets it, and carries on.

    Episodes then end only by truncation, after `max_steps` steps. This is the transform for any
    `EnvBase`; `make_env(reset_cost=...)` does the same inside tdrl's own, where it is replayable.
    """

    def __init__(self, penalty: float, max_steps: int) -> None:
        super().__init__()
        self.penalty, self.max_steps = penalty, max_steps
        self._steps = torch.zeros((), dtype=torch.long)

    def transform_done_spec(self, done_spec: Composite) -> Composite:
        """Add `truncated`, which the env may lack."""
        return done_spec.set("truncated", done_spec["done"].clone())

    def get_extra_state(self) -> torch.Tensor:
        """Return the number of steps in each env's episode, for `state_dict`."""
        return self._steps

    def set_extra_state(self, state: torch.Tensor) -> None:
        self._steps = state.to(self._steps.device)

    def _reset(self, tensordict: TensorDictBase | None, start: TensorDictBase) -> TensorDictBase:
        chosen: Any = None if tensordict is None else tensordict.get("_reset", None)
        never = torch.zeros_like(start["done"])
        self._steps = never.long() if chosen is None else self._steps * ~chosen
        return start.set("truncated", never)

    def _step(self, tensordict: TensorDictBase, after: TensorDictBase) -> TensorDictBase:
        self._steps = self._steps + 1
        failed = after["terminated"]
        truncated = (self._steps >= self.max_steps) | (after["done"] & ~failed)
        if failed.any():
            parent = self.parent
            start = parent.reset(after.empty().set("_reset", failed))
            for key in parent.observation_spec.keys(True, True):
                if key not in ("is_init", "cost"):  # these describe the step, which did happen
                    chosen = failed.reshape(*after.shape, *[1] * (after[key].ndim - after.ndim))
                    after[key] = start[key].where(chosen, after[key])
        after["reward"] = after["reward"] - self.penalty * failed
        flags = {"terminated": torch.zeros_like(failed), "truncated": truncated, "done": truncated}
        return after.update(flags)
