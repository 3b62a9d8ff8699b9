"""Action repeat, the time limit, the reset cost and stacks of steps, over any batch of simulators.

All masks and flags here have the shape [envs, 1]. They, rewards and costs are always on the host.
Entries and actions may be on a GPU, so they are only handled through `tdrl.arrays`.
"""

import traceback
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from tdrl.arrays import Array, all_finite, on_host, where
from tdrl.envs.engine.info import REACHED, SUCCESS, EpisodeInfo, InfoTotals
from tdrl.errors import EnvError, TdrlError, log
from tdrl.spaces import MASK, PRIVILEGED, Spaces

Arrays = dict[str, Array]
Outcome = tuple[np.ndarray, ...]
"""A new float64 reward, terminated, truncated and cost, each [envs, n]."""
FLOAT = np.dtype(np.float32)  # `astype` takes this sooner than the class
LATE_COST = (
    "The env gave a cost that it had not declared. Give it an attribute `num_costs`: the number of "
    "its costs, to keep them in a new run, or 0 to ignore them."
)


class Batch(ABC):
    """Simulators that take a frame together: single envs in a list, or a batch by itself.

    Args:
        spaces: Those of one env.
        envs: What it steps in this process.

    Attributes:
        all: The mask of all envs. It and `none` are never written to, and are known by identity.
        frames: The length so far of each env's episode, which `Episodes` counts.
        unplayed: The envs that spent the last frame on a reset.
        waiting: Those that will spend the next one so.
        unseen: Those whose step has reached a time limit, and showed no final observation.
    """

    can_pause = False
    """Whether an env can sit a frame out, and go on afterwards."""
    marks = False
    """Whether any env may ever be `waiting` or `unseen`."""
    on_gpu = False
    """Whether its simulators observe and act in tensors on a GPU."""
    device: torch.device | None = None
    """Where such a batch keeps its entries, and takes its actions from; None is the host."""

    def __init__(self, spaces: Spaces, size: int, envs: list[Any]) -> None:
        self.spaces, self.size, self.envs = spaces, size, envs
        self.all, self.none = np.ones((size, 1), bool), np.zeros((size, 1), bool)
        self.no_reward = np.zeros((size, len(spaces.agents) or 1))
        self.no_cost = np.zeros((size, spaces.costs))
        self.frames = np.zeros((size, 1), np.int64)
        self.unplayed = self.waiting = self.unseen = self.none
        is_box = spaces.action.low and not (spaces.agents or spaces.action.leaves)
        self._boxes = spaces.action.side_by_side(size) if is_box else None

    @abstractmethod
    def seed(self, seed: int) -> None:
        """Have the next episodes be those of `seed`."""

    @abstractmethod
    def begin(self, chosen: np.ndarray | None, within: bool) -> Arrays:
        """Reset the chosen envs, or all. Other envs' rows of the result are void.

        If `within`, their episodes go on.
        """

    @abstractmethod
    def step(self, actions: Array, playing: np.ndarray, observes: bool) -> Outcome:
        """Take a frame, with flat actions. Envs that are not `playing` may rest.

        Unless it `observes`, only the envs that end will be observed.
        """

    @abstractmethod
    def observe(self, before: Arrays) -> Arrays:
        """Return the entries after the last frame. For a hidden final one, repeat `before`."""

    @abstractmethod
    def has_info(self, key: str) -> bool:
        """Tell whether the last frame's `info` may have an entry for any env."""

    @abstractmethod
    def read_info(self, key: str) -> np.ndarray:
        """Return an entry of the last frame's `info`, [envs], with NaN where it is absent."""

    @abstractmethod
    def snapshot(self, episodes: "Episodes") -> list[dict[str, Any]]:
        """Return what can be saved of the episodes in progress, as tensors and plain values."""

    @abstractmethod
    def restore(self, episodes: "Episodes", snapshot: list[Any], replay: bool) -> list[int]:
        """Bring `episodes` back to a snapshot. Return the envs that start a new episode instead."""

    def own_actions(self, actions: Array) -> Any:
        """Turn flat actions, [envs, ...], into those that the envs take, as one batch."""
        if self._boxes is None:
            return self.spaces.action.to_env(actions)
        return self._boxes.to_env(actions.ravel())

    def close(self) -> None:
        """Close the simulators."""
        for env in self.envs:
            env.close()

    def fault(self, index: int, what: str) -> EnvError:
        """Return the error for something unusable that an env gave."""
        step = self.frames[index, 0]
        return EnvError(f"Env {index} of the batch failed at step {step} of its episode: {what}.")

    def blame(self, error: Exception, when: str) -> EnvError:
        """Describe the exception that is being handled as the env's, with its traceback."""
        return EnvError(f"The env raised an exception {when}:\n{traceback.format_exc().rstrip()}")

    def mask_of(self, envs: list[int]) -> np.ndarray:
        """Return the mask of these envs."""
        mask = self.none.copy()
        mask[envs] = True
        return mask


class Episodes:
    """Plays a batch's episodes in NumPy, checks what it gives, and does no work for each env.

    Args:
        action_repeat: Frames per step. Their rewards and costs are summed. An env's step is over
            early where its episode ends, or where a mask forbids its action.
        max_episode_steps: Truncates each env's episodes after this many frames.
        frame_stack: How many of the latest images are joined along their channels.
        reset_cost: Turns a termination into this penalty and a reset within the episode.
        info: Keys of the simulators' `info`, which are summed up over each episode.
        history: How many of the latest vectors are joined, with the actions between them.
        last_action: Whether the vector has the latest action, even with no history.

    Attributes:
        entries: What the envs observe now, [envs, ...].
        returns: Of their episodes so far, [envs, 1].
        exact_reward: That of the last step, as float64.
        cost: That of each env's last step, [envs, costs].
        info: Has the values of each env's last episode.
        finished: Adds those up over all episodes.
        expected_length: If an env truncates an episode with fewer frames, a warning says so once.
    """

    def __init__(
        self,
        batch: Batch,
        action_repeat: int = 1,
        max_episode_steps: int | None = None,
        frame_stack: int = 1,
        reset_cost: float | None = None,
        info: Sequence[str] = (),
        history: int = 1,
        last_action: bool = False,
    ) -> None:
        spaces = batch.spaces
        if spaces.masks and action_repeat > 1 and not batch.can_pause:
            raise EnvError("A mask may forbid an action while it repeats: give --action-repeat 1.")
        if reset_cost is not None:  # the env's own clock starts again at each reset
            max_episode_steps = min(filter(None, (max_episode_steps, spaces.time_limit)), default=0)
            if not max_episode_steps:
                raise EnvError("With a reset cost, episodes need a limit: set --max-episode-steps.")
        self.batch = batch
        spaces = replace(spaces, frame_stack=frame_stack if spaces.images else 1)
        spaces = replace(spaces, held=action_repeat if spaces.corrected else 0)
        self.spaces = spaces.with_history(history, last_action)
        self.entries: Arrays = {}
        self.returns, self.exact_reward = np.zeros((batch.size, 1)), batch.no_reward
        self.cost = batch.no_cost.astype(np.float32)
        self.info, self.finished = EpisodeInfo(info, batch.size, batch.read_info), InfoTotals()
        self.expected_length = 0
        self.action_repeat = action_repeat
        self._max_frames, self._reset_cost = max_episode_steps or 0, reset_cost
        self._one_frame = np.ones_like(batch.frames)  # adding 1, or in place, is slower
        self._has_info = bool(info)  # most envs have nothing to sum up

    def reset(self, chosen: np.ndarray | None = None) -> None:
        """Start new episodes in the envs that a mask of shape [envs, 1] marks, or in all."""
        batch = self.batch
        chosen = chosen if self.entries else None
        fresh = batch.all if chosen is None else chosen
        batch.frames[fresh] = self.returns[fresh] = 0
        if self.spaces.costs:
            self.cost = np.where(fresh, 0, self.cost)
        try:
            first = batch.begin(chosen, within=False)
        except TdrlError:
            raise
        except Exception as error:
            raise batch.blame(error, "while it was reset") from error
        if self._has_info:
            self.info.begin(fresh[:, 0])
        if self.spaces.stacked_keys:
            first = first | self.spaces.stack(first, {})
        self._keep(merge(fresh, first, self.entries), batch.none)

    def step(self, actions: Array, chosen: np.ndarray | None = None) -> tuple[np.ndarray, ...]:
        """Take flat actions, [envs, ...], in all envs or in those that a mask marks.

        Returns:
            Reward, terminated, truncated and done, each [envs, n]. Attributes have the rest.
        """
        batch, spaces = self.batch, self.spaces
        chosen = batch.all if chosen is None else chosen
        try:
            last, reward, terminated, truncated, cost = self._repeat(actions, chosen)
            if self._reset_cost is not None and any_of(terminated):
                last = merge(terminated, batch.begin(terminated, within=True), last)
                reward, terminated = reward - self._reset_cost * terminated, batch.none
        except TdrlError:
            raise
        except Exception as error:
            raise batch.blame(error, "in a step") from error
        self.returns = self.returns + (reward.sum(1, keepdims=True) if spaces.agents else reward)
        self.exact_reward, reward = reward, self._checked("reward", reward)
        if spaces.costs:
            self.cost = self._checked("cost", np.where(chosen, cost, self.cost))
        if spaces.stacked_keys:
            last = last | spaces.stack(last, self.entries, actions)
        done = terminated if truncated is batch.none else terminated | truncated
        if chosen is batch.all:
            self._keep(last, done)
        else:
            self._keep(merge(chosen, last, self.entries), done | ~chosen)
        return reward, terminated, truncated, done

    def _repeat(self, actions: Array, playing: np.ndarray) -> tuple[Any, ...]:
        """Play a step's frames. Return its last entries, reward, terminated, truncated and cost."""
        batch, limit, masked = self.batch, self._max_frames, bool(self.spaces.masks)
        last: Arrays = {}
        reward, cost = batch.no_reward, batch.no_cost
        terminated = truncated = none = batch.none
        for left in range(self.action_repeat - 1, -1, -1):
            batch.frames = batch.frames + (self._one_frame if playing is batch.all else playing)
            limited = limit > 0 and any_of(batch.frames >= limit)
            paid, ended, cut, charged = batch.step(actions, playing, not left or masked or limited)
            if limited:
                cut = cut | (batch.frames >= limit)
            if playing is not batch.all:
                paid, charged = np.where(playing, paid, 0), np.where(playing, charged, 0)
                ended, cut = ended & playing, cut & playing
            reward = paid if reward is batch.no_reward else reward + paid
            if self.spaces.costs:
                cost = cost + charged
            if self.info.keys:
                self.info.step()
            if batch.has_info(REACHED):
                self.info.note_success()
                self._has_info = True
            over = (ended is not none or cut is not none) and (any_of(ended) or any_of(cut))
            if over:
                terminated, truncated = terminated | ended, truncated | cut
                self._finish(ended, cut)
            if left and not (over or masked):
                continue
            seen = batch.observe(self.entries)
            last = merge(playing, seen, last) if last else seen
            if left:
                playing = playing & ~(ended | cut)
                if masked:
                    pairs = zip(self._usable_mask(seen, ~playing), actions, strict=True)
                    playing &= np.array([[self.spaces.action.allows(*pair)] for pair in pairs])
                if not any_of(playing):
                    break
        return last, reward, terminated, truncated, cost

    def _finish(self, terminated: np.ndarray, truncated: np.ndarray) -> None:
        """Sum up the episodes that the last frame has ended."""
        batch = self.batch
        ended = truncated if self._reset_cost is not None else terminated | truncated
        if batch.unplayed is not batch.none:
            ended = ended & ~batch.unplayed
        self._has_info = self._has_info or batch.has_info(SUCCESS)
        values = self.info.finish(ended[:, 0]) if self._has_info else {}
        self.finished.add(int(np.count_nonzero(ended)), values)
        if self.expected_length:
            early = batch.frames[ended & truncated & (batch.frames < self.expected_length)]
            if early.size:
                warn_of_own_limit(self.expected_length, early.min())
                self.expected_length = 0

    def _usable_mask(self, entries: Arrays, resting: np.ndarray) -> np.ndarray:
        """Where no action follows, an empty mask becomes a full one, to keep targets finite."""
        action, agents = self.spaces.action, self.spaces.agents
        acts = ~resting[:, None] & entries["alive"] if agents else ~resting
        dead = action.dead_ends(entries[MASK])
        if any_of(stuck := dead & acts):
            env, *agent, choice = np.argwhere(stuck)[0].tolist()
            part = np.searchsorted(np.cumsum(action.parts), choice, side="right")
            what = f"every choice in part {part} of the action" if action.parts else "every action"
            whose = f" (of {agents[agent[0]]})" if agents else ""
            fault = f"its action mask forbids {what}, though the episode goes on{whose}"
            raise self.batch.fault(env, fault)
        usable: np.ndarray = entries[MASK] | dead
        return usable

    def _keep(self, entries: Arrays, resting: np.ndarray) -> None:
        """Check the entries and make them the present ones. No action follows where `resting`."""
        vectors = entries.get("observation")
        if vectors is not None and not all_finite(vectors):
            vectors = on_host(vectors)
            env, index = divmod(int(np.isfinite(vectors).argmin()), vectors[0].size)
            name = self.spaces.feature_at(index).name
            raise self.batch.fault(env, f"its {name} holds {vectors[env].flat[index]}")
        if PRIVILEGED in entries and not all_finite(entries[PRIVILEGED]):
            self._checked("privileged observation", on_host(entries[PRIVILEGED]))
        if MASK in entries:
            entries[MASK] = self._usable_mask(entries, resting)
        self.entries = entries

    def _checked(self, name: str, values: np.ndarray) -> np.ndarray:
        if not all_finite(stored := values.astype(FLOAT)):
            env = int(np.isfinite(stored).argmin()) // stored[0].size
            raise self.batch.fault(env, f"its {name} is {values[env].squeeze()}")
        return stored


def warn_of_own_limit(asked: int, own: int) -> None:
    """Say that an env's own time limit comes before `--max-episode-steps`."""
    log.warning(
        f"--max-episode-steps {asked} only shortens episodes, and the env ends one by itself after "
        f"{own} frames. For longer ones, raise its own limit: for a Gymnasium id, with "
        f"--env-kwargs max_episode_steps={asked}; for dm_control, with time_limit=SECONDS."
    )


def any_of(mask: np.ndarray) -> bool:
    """Tell whether a boolean array has a true element, more quickly than `any` for a small one."""
    return 1 in mask.tobytes()


def merge(chosen: np.ndarray, new: Arrays, old: Arrays) -> Arrays:
    """Take the rows that `chosen` marks from `new`, and the others from `old`."""
    if 0 not in chosen.tobytes():
        return new
    return {
        key: where(chosen.reshape(-1, *[1] * (value.ndim - 1)), value, old[key])
        for key, value in new.items()
    }
