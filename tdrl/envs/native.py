"""The `EnvBase` around a simulator that is a batch by itself."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torchrl.envs import EnvBase

from tdrl.envs.base import FLAGS, FlatEnv, all_finite
from tdrl.envs.episodes import derive_seed
from tdrl.envs.foreign_spaces import torchrl_entries
from tdrl.envs.progress import restore_progress, save_progress
from tdrl.envs.roles import NoActionError, usable_mask, with_roles
from tdrl.envs.translation import Translation, require_single_agent, seeded_torch
from tdrl.errors import EnvError
from tdrl.internals.envs import hides_final_observations, unchecked_tensordict
from tdrl.spaces import MASK, PRIVILEGED

Arrays = dict[str, np.ndarray]


class NativeEnv(FlatEnv):
    """Steps a batched `EnvBase` as it is given, with no Python work for each of its envs.

    Args:
        env: It may be on any device. It must reset only the envs that `_reset` marks.
        seed: Seeds the env, and torch's generators while it resets.
        action_repeat: Frames per step. An env that ends in between keeps its final observation.
        max_episode_steps: Truncates each env's episodes after this many frames.
        frame_stack: How many of the latest images are joined along their channels.
        action_masks: Whether an entry `action_mask` forbids actions.
        privileged: The keys of entries that only critics see.
    """

    def __init__(
        self,
        env: EnvBase,
        seed: int = 0,
        action_repeat: int = 1,
        max_episode_steps: int | None = None,
        frame_stack: int = 1,
        *,
        action_masks: bool = True,
        privileged: Sequence[str] = (),
    ) -> None:
        require_single_agent(env)
        if hides_final_observations(env):
            raise EnvError(
                "With native_autoreset=True, the env drops each episode's final observation, "
                "which learning needs at a time limit. Build it without that."
            )
        translation, count = Translation(env), env.batch_size.numel()
        offered = torchrl_entries(env)
        translation.spaces = with_roles(translation.spaces, action_masks, privileged, offered)
        if translation.spaces.masks and action_repeat > 1:
            raise EnvError("A mask may forbid an action while it repeats: give --action-repeat 1.")
        stack = frame_stack if translation.spaces.images else 1
        super().__init__(replace(translation.spaces, frame_stack=stack), (count,), members=count)
        self.env, self._translation = env, translation
        self._action_repeat, self._max_frames = action_repeat, max_episode_steps or math.inf
        self._frames = np.zeros((count, 1), np.int64)
        self._entries: Arrays = {}
        self._carried: Any = None  # the input of the env's next step
        self._just_restored = False
        self._set_seed(seed)

    def _set_seed(self, seed: int | None) -> None:
        if seed is not None:
            self._seed, self._resets = seed, 0
            with seeded_torch(seed):
                self.env.set_seed(seed)

    def _reset(self, tensordict: TensorDictBase | None = None, **_: Any) -> TensorDictBase:
        chosen = None if tensordict is None else tensordict.get("_reset", None)
        if not self._just_restored:
            self._restart(None if self._carried is None else chosen)
        self._just_restored = False
        flags = {name: np.zeros(self._frames.shape, bool) for name in FLAGS}
        return self._pack(flags, np.zeros((len(self._frames), self.spaces.costs)))

    def _restart(self, chosen: torch.Tensor | None = None) -> TensorDictBase:
        """Start new episodes in the chosen envs, or in all."""
        with seeded_torch(derive_seed(self._seed, 0, self._resets)):
            if chosen is None:
                self._carried = self.env.reset()
            else:
                done = self._carried.get("done")
                self._carried.set("_reset", chosen.to(done.device).reshape(done.shape))
                self._carried = self.env.reset(self._carried, select_reset_only=True)
        self._resets += 1
        fresh = np.ones(self._frames.shape, bool) if chosen is None else self._rows(chosen.numpy())
        self._frames = self._frames * ~fresh
        first = self._encode(self._carried)
        self._keep(_merge(fresh, first | self.spaces.stack(first, {}), self._entries))
        return self._carried

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        if "_step" in tensordict and not tensordict.get("_step").all():
            raise EnvError("A native batch steps all of its envs at once, and takes no `_step`.")
        action = self.spaces.to_env(self._checked_actions(tensordict.get("action")))
        playing = np.ones(self._frames.shape, bool)
        reward, cost, last = np.zeros(playing.shape), np.zeros(self.spaces.costs), Arrays()
        terminated = truncated = ~playing
        for _ in range(self._action_repeat):
            after = self._step_once(action, playing)
            paid, ended, cut, charged = map(self._rows, self._translation.outcome(after))
            self._frames = self._frames + playing
            reward, cost = reward + np.where(playing, paid, 0), cost + np.where(playing, charged, 0)
            terminated = terminated | (playing & ended)
            truncated = truncated | (playing & (cut | (self._frames >= self._max_frames)))
            last = _merge(playing, self._encode(after), last)
            playing = ~(terminated | truncated)
            if not playing.any():
                break
        outcome = {"done": ~playing, "terminated": terminated, "truncated": truncated}
        outcome["reward"] = reward.astype(np.float32)
        self._check("reward", outcome["reward"])
        self._check("cost", cost)
        self._keep(last | self.spaces.stack(last, self._entries), playing)
        return self._pack(outcome, cost)

    def _step_once(self, action: np.ndarray, playing: np.ndarray) -> TensorDictBase:
        inputs = self._translation.set_action(self._carried, action)
        if not playing.all():  # an env that ignores this is stepped past its end, to no effect
            mask = torch.as_tensor(playing, device=inputs.get("done").device)
            inputs.set("_step", mask.reshape(inputs.shape))
        step = self.env.step(inputs)
        self._carried = self.env.step_mdp(step).exclude("_step")
        return step.get("next")

    def snapshot(self) -> list[dict[str, Any]]:
        """Return what can be saved of the batch, for `restore`."""
        arrays = {"frames": self._frames, **self._entries}
        own = {key: torch.from_numpy(value.copy()) for key, value in arrays.items()}
        return [save_progress(self.env, self._carried) | {"resets": self._resets, "arrays": own}]

    def restore(self, snapshot: list[dict[str, Any]], replay: bool = True) -> list[int]:
        """Go on from `snapshot`, and return the envs that have started a new episode instead.

        That is all of them, unless the env has a `snapshot` and a `restore` of its own.
        """
        (state,) = snapshot
        if self._carried is None:  # transforms take their shapes at the first reset
            self._restart()
        self._resets = state["resets"]
        if state["episodes"] is None:  # or the run's first episodes would come again
            seed = derive_seed(self._seed, 1, self._resets)
            with seeded_torch(seed):
                self.env.set_seed(seed)
        restarted = restore_progress(self.env, state, self._restart, replay)
        resumed = np.ones(self._frames.shape, bool)
        resumed[restarted] = False
        arrays = {key: value.numpy() for key, value in state["arrays"].items()}
        self._frames = arrays.pop("frames") * resumed
        self._entries = self._entries | _merge(resumed, arrays, self._entries)
        self._resets = state["resets"] + bool(restarted)
        self._just_restored = True
        return restarted

    def close(self, *, raise_if_closed: bool = True) -> None:
        """Close the env. Closing twice does no harm."""
        if not self.is_closed:
            self.env.close(raise_if_closed=False)
        self.is_closed = True

    def _rows(self, array: np.ndarray) -> np.ndarray:
        return array.reshape(len(self._frames), array.size // len(self._frames))

    def _encode(self, tensordict: TensorDictBase) -> Arrays:
        try:
            return self.spaces.encode(self._translation.observation(tensordict).reshape(-1))
        except (KeyError, ValueError) as error:
            raise EnvError(f"The env's observation does not fit its spec ({error}).") from error

    def _keep(self, entries: Arrays, playing: np.ndarray | bool = True) -> None:
        for key in entries.keys() & {"observation", PRIVILEGED}:
            self._check("observation", entries[key])
        if MASK in entries:
            try:
                entries[MASK] = usable_mask(entries[MASK], self.spaces.action, playing)
            except NoActionError as error:
                raise self._fault(error.row[0], str(error)) from None
        self._entries = entries

    def _check(self, name: str, values: np.ndarray) -> None:
        if not all_finite(values):
            index = int(np.isfinite(values).all(-1).argmin())
            raise self._fault(index, f"its {name} is not finite")

    def _fault(self, index: int, what: str) -> EnvError:
        step = self._frames[index, 0]
        return EnvError(f"Env {index} of the batch failed at step {step} of its episode: {what}.")

    def _pack(self, arrays: Arrays, cost: np.ndarray) -> TensorDictBase:
        arrays = arrays | {key: value.copy() for key, value in self._entries.items()}
        arrays["is_init"] = self._frames == 0
        if self.spaces.costs:
            arrays["cost"] = cost.astype(np.float32)
        tensors = {key: torch.from_numpy(value) for key, value in arrays.items()}
        return unchecked_tensordict(tensors, self.batch_size)


def _merge(chosen: np.ndarray, new: Arrays, old: Arrays) -> Arrays:
    """Take the rows that `chosen` marks from `new`, and the others from `old`."""
    if chosen.all():
        return new
    return {
        key: np.where(chosen.reshape(-1, *[1] * (value.ndim - 1)), value, old[key])
        for key, value in new.items()
    }
