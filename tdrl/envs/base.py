"""What all envs from `make_env` have in common."""

import traceback
from abc import abstractmethod
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torchrl.data import Categorical, Composite, Unbounded
from torchrl.envs import EnvBase

from tdrl.envs.info import InfoTotals
from tdrl.errors import EnvError, log
from tdrl.spaces import MASK, Spaces

FLAGS = ("done", "terminated", "truncated")
POLICY_OUTPUTS = ("action", "sample", "action_log_prob", "recurrent_state")
LATE_COST = (
    "The env gave a cost that it had not declared. Give it an attribute `num_costs`: the number of "
    "its costs, to keep them in a new run, or 0 to ignore them."
)


class FlatEnv(EnvBase):
    """An `EnvBase` with one flat float32 `observation`, uint8 images and flat actions, on the CPU.

    Args:
        spaces: How the simulator's own observations and actions map to those entries.
        batch: The batch size, which is empty or has one dimension.
        members: The size of the vector env or native batch that it was made from, or else 0.
    """

    def __init__(self, spaces: Spaces, batch: tuple[int, ...], members: int = 0) -> None:
        super().__init__(batch_size=batch)
        self.spaces = spaces
        self.members = members
        self.finished_info = InfoTotals()
        self._action_shape = (self.batch_size.numel(), *spaces.action_spec().shape)

        flag = Categorical(2, (*batch, 1), dtype=torch.bool)
        observed = spaces.observation_spec(batch).set("is_init", flag.clone())
        if spaces.costs:  # beside the reward, it would leave the env with no `reward_key`
            observed["cost"] = Unbounded((*batch, spaces.costs))
        per_agent = (*batch, *spaces.agent_shape, 1)
        for key in ("alive", "agent_terminated") if spaces.agents else ():
            observed[key] = Categorical(2, per_agent, dtype=torch.bool)
        self.observation_spec = observed
        self.action_spec = spaces.action_spec(batch)
        self.reward_spec = Unbounded(per_agent)
        self.done_spec = Composite({name: flag.clone() for name in FLAGS}, shape=batch)
        self.is_closed = False
        self.expected_length = 0
        """The frames that episodes are meant to last. It warns once if the env cuts one shorter."""

    @property
    def time_limit(self) -> int | None:
        """The frames after which its simulators end an episode by themselves, if that is known."""
        return self.spaces.time_limit

    @time_limit.setter
    def time_limit(self, frames: int | None) -> None:
        self.spaces = replace(self.spaces, time_limit=frames)

    @abstractmethod
    def snapshot(self) -> list[dict[str, Any]]:
        """Return the episodes in progress as tensors and plain values, for `restore`."""

    @abstractmethod
    def restore(self, snapshot: list[dict[str, Any]], replay: bool = True) -> list[int]:
        """Return to the episodes of `snapshot`, which the next `reset` observes without ending.

        Returns:
            The envs that start a new episode instead: those that could not be brought back, or
            all of them if `replay` is false.
        """

    def rand_action(self, tensordict: TensorDictBase | None = None) -> TensorDictBase:
        """Set a uniformly random action, among those that a mask in `tensordict` allows."""
        result: TensorDictBase = super().rand_action(tensordict)
        if MASK in result and self.spaces.masks:
            mask, space = result[MASK], self.spaces.action
            draws = torch.rand(mask.shape).masked_fill(~mask, -1)
            choices = [part.argmax(-1) for part in draws.split(space.parts or space.choices, -1)]
            result["action"] = torch.stack(choices, -1) if space.parts else choices[0]
        return result

    def episode_info(self, env: int) -> dict[str, float]:
        """Return `success` and the values of `--info` for the episode that an env ended last."""
        return {}

    def _note_time_limit(self, frames: int) -> None:
        if frames < self.expected_length:
            warn_of_own_limit(self.expected_length, frames)
            self.expected_length = 0

    def _checked_actions(self, action: torch.Tensor) -> np.ndarray:
        """Return a copy of the actions, with shape [envs, ...]."""
        actions = action.numpy(force=True).reshape(self._action_shape).copy()
        if actions.dtype.kind == "f" and not all_finite(actions):
            raise EnvError("The policy gave the env an action that is not finite.")
        return actions


def warn_of_own_limit(asked: int, own: int) -> None:
    """Say that an env's own time limit comes before `--max-episode-steps`."""
    log.warning(
        f"--max-episode-steps {asked} only shortens episodes, and the env ends one by itself after "
        f"{own} frames. For longer ones, raise its own limit: for a Gymnasium id, with "
        f"--env-kwargs max_episode_steps={asked}; for dm_control, with time_limit=SECONDS."
    )


def raised(when: str) -> EnvError:
    """Describe the exception that is being handled as the env's, with its traceback."""
    return EnvError(f"The env raised an exception {when}:\n{traceback.format_exc().rstrip()}")


def all_finite(values: np.ndarray) -> bool:
    """Tell whether an array is free of NaN and infinity."""
    return 0 not in np.isfinite(values).tobytes()  # a reduction's set-up takes several times longer
