"""What all simulators that are a batch by themselves have in common."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase

from tdrl.envs.base import FLAGS, POLICY_OUTPUTS, FlatEnv, all_finite, raised
from tdrl.envs.info import REACHED, EpisodeInfo, row_of
from tdrl.envs.roles import NoActionError, usable_mask
from tdrl.errors import EnvError, TdrlError
from tdrl.internals.envs import set_unchecked, unchecked_tensordict
from tdrl.spaces import MASK, PRIVILEGED, Spaces

Arrays = dict[str, np.ndarray]


class LockstepEnv(FlatEnv):
    """Adds action repeat, a time limit and a frame stack to a batch, with no work for each env.

    A subclass says how its simulator begins episodes, takes a frame and is observed. All masks and
    flags here have the shape [envs, 1].

    Args:
        env: The simulator.
        spaces: Those of one of its envs.
        count: How many envs it has.
        action_repeat: Frames per step. An env that ends in between keeps its final observation.
        max_episode_steps: Truncates each env's episodes after this many frames.
        frame_stack: How many of the latest images are joined along their channels.
        reset_cost: Turns a termination into this penalty and a reset within the episode.
    """

    def __init__(
        self,
        env: Any,
        spaces: Spaces,
        count: int,
        action_repeat: int = 1,
        max_episode_steps: int | None = None,
        frame_stack: int = 1,
        reset_cost: float | None = None,
    ) -> None:
        if spaces.masks and action_repeat > 1:
            raise EnvError("A mask may forbid an action while it repeats: give --action-repeat 1.")
        stack = frame_stack if spaces.images else 1
        super().__init__(replace(spaces, frame_stack=stack), (count,), members=count)
        self.env = env
        self._action_repeat, self._max_frames = action_repeat, max_episode_steps
        self._reset_cost = reset_cost
        self._batch = self.batch_size  # the property is slow
        self._usual_inputs = {*self.observation_spec.keys(), *FLAGS, *POLICY_OUTPUTS}
        self._all, self._none = np.ones((count, 1), bool), np.zeros((count, 1), bool)
        self._no_cost = np.zeros((count, spaces.costs))
        self._no_reward = np.zeros((count, len(spaces.agents) or 1))
        self._frames = np.zeros((count, 1), np.int64)
        self._entries: Arrays = {}
        self._just_restored = False
        self._unplayed = self._none  # the envs that spent the last frame on a reset
        self.follow_info(())

    def follow_info(self, keys: Sequence[str]) -> None:
        """Sum these entries of the simulator's `info` up over each episode, beside `is_success`."""
        self._episodes, self._final_info = EpisodeInfo(keys, self.members), Arrays()

    def episode_info(self, env: int) -> dict[str, float]:
        """Return `success` and the values of `--info` for the episode that an env ended last."""
        return row_of(self._final_info, env)

    @abstractmethod
    def _has_info(self, key: str) -> bool:
        """Tell whether the last frame's `info` has an entry for any env."""

    @abstractmethod
    def _read_info(self, key: str) -> np.ndarray | None:
        """Return an entry of the last frame's `info`, [envs, ...], with NaN where it is absent."""

    @abstractmethod
    def _begin(self, chosen: np.ndarray | None) -> Arrays:
        """Start episodes in the chosen envs, or in all. Other envs' rows of the result are void."""

    @abstractmethod
    def _take_frame(self, action: Any, playing: np.ndarray) -> tuple[np.ndarray, ...]:
        """Step all envs, and return reward, terminated, truncated and cost, each [envs, n]."""

    @abstractmethod
    def _observe(self) -> Arrays:
        """Return the entries after the last frame, with the final ones of episodes that ended."""

    def _reset(self, tensordict: TensorDictBase | None = None, **_: Any) -> TensorDictBase:
        chosen = None if tensordict is None else tensordict.get("_reset", None)
        if not self._just_restored:
            self._restart(
                None if chosen is None or not self._entries else chosen.numpy().reshape(-1, 1)
            )
        self._just_restored = False
        return self._start_of_step()

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        if "_step" in tensordict and not tensordict.get("_step").all():
            raise EnvError("A native batch steps all of its envs at once, and takes no `_step`.")
        return unchecked_tensordict(self._advance(tensordict)[0], self._batch)

    def step_and_maybe_reset(
        self, tensordict: TensorDictBase
    ) -> tuple[TensorDictBase, TensorDictBase]:
        """Step, and reset the envs that are done. Return the transition and the next input."""
        entries = dict(tensordict.items())
        if not self._usual_inputs.issuperset(entries):  # as in `SimulatorEnv`
            generic: tuple[TensorDictBase, TensorDictBase]
            generic = super().step_and_maybe_reset(tensordict)
            return generic
        after, done = self._advance(tensordict)
        set_unchecked(tensordict, "next", unchecked_tensordict(after, self._batch))
        if not any_of(done):
            del after["reward"]
            return tensordict, unchecked_tensordict(after, self._batch)
        self._restart(done)
        return tensordict, self._start_of_step()

    def _restart(self, chosen: np.ndarray | None = None) -> None:
        fresh = self._all if chosen is None else chosen
        try:
            first = self._begin(chosen)
        except TdrlError:
            raise
        except Exception as error:
            raise raised("while it was reset") from error
        self._frames = self._frames * ~fresh
        self._episodes.begin(fresh[:, 0])
        self._keep(merge(fresh, first | self.spaces.stack(first, {}), self._entries))

    def _advance(self, tensordict: TensorDictBase) -> tuple[dict[str, torch.Tensor], np.ndarray]:
        """Take one step. Return the entries of `next`, and which envs are done."""
        action = tensordict.get("action")
        try:
            played = self._repeat(self.spaces.action.to_env(self._checked_actions(action)))
        except TdrlError:
            raise
        except Exception as error:
            raise raised("in a step") from error
        last, reward, terminated, truncated, cost = played
        done, reward = terminated | truncated, reward.astype(np.float32)
        self._check("reward", reward)
        if self.expected_length and any_of(cut := truncated & ~self._unplayed):
            self._note_time_limit(int(self._frames[cut].min()))
        if self.spaces.costs:
            self._check("cost", cost)
        self._keep(
            last | self.spaces.stack(last, self._entries) if self.spaces.images else last, done
        )
        outcome = {"done": done, "terminated": terminated.copy(), "truncated": truncated.copy()}
        outcome["reward"] = reward[..., None] if self.spaces.agents else reward
        return self._pack(outcome, cost), done

    def _repeat(self, action: Any) -> tuple[Any, ...]:
        playing, terminated, truncated = self._all, self._none, self._none
        reward, cost, last = self._no_reward, self._no_cost, Arrays()
        for left in reversed(range(self._action_repeat)):
            paid, ended, cut, charged = self._take_frame(action, playing)
            self._frames = self._frames + playing
            if self._max_frames:
                cut = cut | (self._frames >= self._max_frames)
            if playing is not self._all:
                paid, charged = np.where(playing, paid, 0), np.where(playing, charged, 0)
                ended, cut = ended & playing, cut & playing
            reward, cost = reward + paid, cost + charged if self.spaces.costs else cost
            over = any_of(ended) or any_of(cut)
            if self._episodes.keys:
                self._episodes.step(self._read_info)
            if self._has_info(REACHED):
                self._episodes.note_success(self._read_info)
            if over:
                self._finish_info((cut | ended if self._reset_cost is None else cut)[:, 0])
            if over or not left:
                last = merge(playing, self._observe(), last)
            if over:
                terminated, truncated = terminated | ended, truncated | cut
                playing = ~(terminated | truncated)
                if not any_of(playing):
                    break
        if self._reset_cost is not None and any_of(terminated):
            last = merge(terminated, self._begin(terminated), last)
            reward, terminated = reward - self._reset_cost * terminated, self._none
        return last, reward, terminated, truncated, cost

    def _finish_info(self, ended: np.ndarray) -> None:
        ended, values = ended & ~self._unplayed[:, 0], self._episodes.summary(self._read_info)
        self.finished_info.add(int(ended.sum()), {name: x[ended] for name, x in values.items()})
        self._final_info = {
            name: np.where(ended, values.get(name, np.nan), self._final_info.get(name, np.nan))
            for name in self._final_info | values
        }

    def _keep(self, entries: Arrays, done: np.ndarray | None = None) -> None:
        for key in ("observation", PRIVILEGED):
            if key in entries:
                self._check("observation", entries[key])
        if MASK in entries:
            try:
                acts = self._all if done is None else ~done
                entries[MASK] = usable_mask(entries[MASK], self.spaces.action, acts)
            except NoActionError as error:
                raise self._fault(error.row[0], str(error)) from None
        self._entries = entries

    def _check(self, name: str, values: np.ndarray) -> None:
        if not all_finite(values):
            index = int(np.isfinite(values).reshape(len(values), -1).all(-1).argmin())
            raise self._fault(index, f"its {name} is not finite")

    def _fault(self, index: int, what: str) -> EnvError:
        step = self._frames[index, 0]
        return EnvError(f"Env {index} of the batch failed at step {step} of its episode: {what}.")

    def _start_of_step(self) -> TensorDictBase:
        flags = {name: self._none.copy() for name in FLAGS}
        return unchecked_tensordict(self._pack(flags, self._no_cost), self._batch)

    def _pack(self, arrays: Arrays, cost: np.ndarray) -> dict[str, torch.Tensor]:
        arrays = arrays | {key: value.copy() for key, value in self._entries.items()}
        arrays["is_init"] = self._frames == 0
        if self.spaces.costs:
            arrays["cost"] = cost.astype(np.float32)
        if self.spaces.agents:  # all of them stay to the episode's end
            ended = np.repeat(arrays["terminated"][:, None], len(self.spaces.agents), 1)
            arrays |= {"alive": ~ended, "agent_terminated": ended}
        return {key: torch.from_numpy(value) for key, value in arrays.items()}


def any_of(mask: np.ndarray) -> bool:
    """Tell whether a boolean array has a true element, more quickly than `any` for a small one."""
    return 1 in mask.tobytes()


def merge(chosen: np.ndarray, new: Arrays, old: Arrays) -> Arrays:
    """Take the rows that `chosen` marks from `new`, and the others from `old`."""
    if 0 not in chosen.tobytes():
        return new
    return {
        key: np.where(chosen.reshape(-1, *[1] * (value.ndim - 1)), value, old[key])
        for key, value in new.items()
    }
