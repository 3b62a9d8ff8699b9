"""The `EnvBase` that `make_env` returns, whatever it was given."""

from typing import Any, Self

import numpy as np
import torch
from tensordict import TensorDictBase
from torchrl.data import Categorical, Composite, Unbounded
from torchrl.envs import EnvBase

from tdrl.arrays import Array, all_finite, on_device, on_host
from tdrl.envs.engine.episodes import Arrays, Episodes, any_of
from tdrl.errors import EnvError
from tdrl.internals.envs import set_unchecked, unchecked_tensordict
from tdrl.protocols import AUTORESET
from tdrl.spaces import MASK

_FLAGS = ("done", "terminated", "truncated")
_POLICY_OUTPUTS = ("action", "sample", "action_log_prob", "recurrent_state")
_FLAGS_AT_ONCE = 256
_CHOICE = np.dtype(np.int64)
Tensors = dict[str, torch.Tensor]


class FlatEnv(EnvBase):
    """An `EnvBase` with one flat float32 `observation`, uint8 images and flat actions.

    It is on the CPU, until `to` moves it.

    Args:
        batched: Whether the batch size is [envs]. If not, it is empty, and there is one env.
        members: The size of the vector env or native batch that it was made from, or else 0.

    Attributes:
        spaces: How the simulator's own observations and actions map to those entries.
        gpu: Its device, unless that is the CPU.
        played: Steps, [envs, time], taken ahead of a collector. A reset drops them.
        fault: The error that ended those steps, which the collector raises after them.
    """

    def __init__(self, episodes: Episodes, batched: bool = True, members: int = 0) -> None:
        spaces, size = episodes.spaces, episodes.batch.size
        batch = torch.Size([size] if batched else [])
        super().__init__(batch_size=batch)
        self.episodes, self.spaces, self.members = episodes, spaces, members
        self._shape = batch  # the property is slow
        self._action_shape = (size, *spaces.action_spec().shape)
        self._goes_on = False
        self._spare_flags: list[torch.Tensor] = []
        self.gpu: torch.device | None = None
        self.played: TensorDictBase | None = None
        self.fault: EnvError | None = None

        flag = Categorical(2, (*batch, 1), dtype=torch.bool)
        observed = spaces.observation_spec(batch).set("is_init", flag.clone())
        if spaces.costs:  # beside the reward, it would leave the env with no `reward_key`
            observed["cost"] = Unbounded((*batch, spaces.costs))
        per_agent = (*batch, *spaces.agent_shape, 1)
        if spaces.agents:
            observed["alive"] = Categorical(2, per_agent, dtype=torch.bool)
            observed["agent_terminated"] = observed["alive"].clone()
        if episodes.batch.marks:
            observed[AUTORESET] = flag.clone()
        self.observation_spec = observed
        self.action_spec = spaces.action_spec(batch)
        self.reward_spec = Unbounded(per_agent)
        self.done_spec = Composite({name: flag.clone() for name in _FLAGS}, shape=batch)
        self._usual_inputs = {*observed.keys(), *_FLAGS, *_POLICY_OUTPUTS}
        self.is_closed = False

    @property
    def time_limit(self) -> int | None:
        """The frames after which its simulators end an episode by themselves, if that is known."""
        return self.spaces.time_limit

    def to(self, device: Any) -> Self:
        """Give all tensors on `device`. Simulators on a GPU then keep their entries on it."""
        super().to(device)
        self.gpu = None if self.device is None or self.device.type == "cpu" else self.device
        self._spare_flags.clear()
        if (batch := self.episodes.batch).on_gpu:
            batch.device = self.gpu
            entries = self.episodes.entries
            self.episodes.entries = {key: on_host(rows) for key, rows in entries.items()}
        return self

    def snapshot(self) -> list[dict[str, Any]]:
        """Return the episodes in progress as tensors and plain values, for `restore`."""
        return self.episodes.batch.snapshot(self.episodes)

    def restore(self, snapshot: list[dict[str, Any]], replay: bool = True) -> list[int]:
        """Return to the episodes of `snapshot`, which the next `reset` observes without ending.

        Returns:
            The envs that start a new episode instead: those that could not be brought back, or
            all of them if `replay` is false.
        """
        restarted = self.episodes.batch.restore(self.episodes, snapshot, replay)
        self.go_on()
        return restarted

    def go_on(self) -> None:
        """Let the next `reset` observe the episodes in progress, and not end them."""
        self._goes_on = True

    def rand_action(self, tensordict: TensorDictBase | None = None) -> TensorDictBase:
        """Set a uniformly random action, among those that a mask in `tensordict` allows."""
        result: TensorDictBase = super().rand_action(tensordict)
        space = self.spaces.action
        if space.mixed or space.whole:  # the spec has drawn fractions
            action = result["action"]
            low, high = (action.new_tensor(limit) for limit in space.limits)
            whole = (low + torch.rand_like(action) * (high - low + 1)).floor().minimum(high)
            result["action"] = whole.where(action.new_tensor(space.is_whole).bool(), action)
        if MASK in result and self.spaces.masks:
            mask = result[MASK]
            draws = torch.rand(mask.shape, device=mask.device).masked_fill(~mask, -1)
            choices = [part.argmax(-1) for part in draws.split(space.counts, -1)]
            if space.parts:
                result["action"][..., len(space.low) :] = torch.stack(choices, -1)
            else:
                result["action"] = choices[0]
        return result

    def episode_info(self, env: int) -> dict[str, float]:
        """Return `success` and the values of `--info` for the episode that an env ended last."""
        return self.episodes.info.of_last_episode(env)

    def step_and_maybe_reset(
        self, tensordict: TensorDictBase
    ) -> tuple[TensorDictBase, TensorDictBase]:
        """Step, and reset the envs that are done. Return the transition and the next input."""
        # The collector's hot path. The generic version spends longer on bookkeeping for nested
        # keys than most simulators spend on physics, so it is kept for unusual inputs.
        entries = dict(tensordict.items())
        if not self._usual_inputs.issuperset(entries):
            return super().step_and_maybe_reset(tensordict)
        after = self._advance(tensordict, entries["action"], None)
        tensors = self._tensors(after)
        set_unchecked(tensordict, "next", unchecked_tensordict(tensors, self._shape))
        if self.reset_ended(after):
            return tensordict, self.start_of_step()
        del tensors["reward"]
        if self.gpu is not None and AUTORESET in tensors:  # the next step may write to it
            tensors[AUTORESET] = tensors[AUTORESET].clone()
        return tensordict, unchecked_tensordict(tensors, self._shape)

    def present(self) -> Arrays:
        """Return the input of the next step, as arrays [envs, ...] that are only to be read."""
        batch = self.episodes.batch
        return _observed(self.episodes, batch.frames == 0) | dict.fromkeys(_FLAGS, batch.none)

    def start_of_step(self) -> TensorDictBase:
        """Return a copy of the input of the next step."""
        return unchecked_tensordict(self._tensors(self.present()), self._shape)

    def advance(self, action: Array, chosen: np.ndarray | None = None) -> Arrays:
        """Take a step in all envs, or the `chosen`. Return `next`, as `present` gives arrays."""
        actions = action.reshape(self._action_shape)
        actions = actions.copy() if isinstance(actions, np.ndarray) else actions.clone()
        if actions.dtype is not _CHOICE and not all_finite(actions):
            raise EnvError("The policy gave the env an action that is not finite.")
        episodes = self.episodes
        reward, terminated, truncated, done = episodes.step(actions, chosen)
        batch = episodes.batch
        after = _observed(episodes, batch.none if chosen is None else batch.frames == 0)
        after["reward"] = reward[..., None] if batch.spaces.agents else reward
        after["done"], after["terminated"], after["truncated"] = done, terminated, truncated
        return after

    def reset_ended(self, after: Arrays) -> bool:
        """Reset the envs that are done in what `advance` returned, and tell if there were any."""
        if ended := any_of(after["done"]):
            self.episodes.reset(after["done"])
        return ended

    def close(self, *, raise_if_closed: bool = True) -> None:
        """Close the simulators. Closing twice does no harm."""
        if not self.is_closed:
            self.episodes.batch.close()
        self.is_closed = True

    def _set_seed(self, seed: int | None) -> None:
        if seed is not None:
            self.episodes.batch.seed(int(seed))

    def _reset(self, tensordict: TensorDictBase | None = None, **_: Any) -> TensorDictBase:
        if not self._goes_on:
            self.episodes.reset(_mask(tensordict, "_reset"))
            self.played = self.fault = None
        self._goes_on = False
        return self.start_of_step()

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        chosen = _mask(tensordict, "_step")
        if chosen is not None and chosen.all():
            chosen = None
        if chosen is not None and not self.episodes.batch.can_pause:
            raise EnvError("A native batch steps all of its envs at once, and takes no `_step`.")
        after = self._advance(tensordict, tensordict.get("action"), chosen)
        return unchecked_tensordict(self._tensors(after), self._shape)

    def _advance(
        self, inputs: TensorDictBase, action: torch.Tensor, chosen: np.ndarray | None
    ) -> Arrays:
        batch = self.episodes.batch
        stays = batch.device is not None and not action.is_cpu
        after = self.advance(action.detach() if stays else action.numpy(force=True), chosen)
        if batch.unseen is not batch.none:
            # A collector gives an env that has a device only a shallow copy of its step.
            inputs.update(self._tensors({AUTORESET: batch.unseen}), inplace=self.gpu is not None)
        return after

    def _tensors(self, arrays: Arrays) -> Tensors:
        """Copy arrays of shape [envs, ...] into tensors of the env's batch size."""
        tensors, none, spare = {}, self.episodes.batch.none, self._spare_flags
        gpu = self.gpu
        for key, rows in arrays.items():
            if rows is not none:
                own = rows if self._shape else rows[0]
                tensors[key] = torch.from_numpy(own.copy()) if gpu is None else on_device(own, gpu)
                continue
            if not spare:  # most flags are all false, and are cheaper made in bulk
                shape = _FLAGS_AT_ONCE, *self._shape, 1
                spare += torch.zeros(shape, dtype=torch.bool, device=gpu or "cpu").unbind()
            tensors[key] = spare.pop()
        return tensors


def _observed(episodes: Episodes, is_init: np.ndarray) -> Arrays:
    """Return the entries of the observation spec."""
    arrays = {**episodes.entries, "is_init": is_init}
    if episodes.spaces.costs:
        arrays["cost"] = episodes.cost
    if episodes.batch.marks:
        arrays[AUTORESET] = episodes.batch.waiting
    return arrays


def _mask(tensordict: TensorDictBase | None, key: str) -> np.ndarray | None:
    mask = None if tensordict is None else tensordict.get(key, None)
    return None if mask is None else mask.numpy(force=True).reshape(-1, 1)
