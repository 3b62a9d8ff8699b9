"""The `EnvBase` around a Gymnasium vector env."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv
from tensordict import TensorDictBase

from tdrl.envs.autoreset import autoreset_mode, can_reset_some, declares_mode, reset_some
from tdrl.envs.base import LATE_COST
from tdrl.envs.episodes import derive_seed
from tdrl.envs.foreign_spaces import gymnasium_spaces
from tdrl.envs.info import InfoRows, vector_lookup
from tdrl.envs.lockstep import Arrays, LockstepEnv, any_of, merge
from tdrl.envs.masks import vector_mask, with_vector_masks
from tdrl.envs.nesting import nested
from tdrl.envs.pool import is_pool, reseeded
from tdrl.envs.roles import with_roles
from tdrl.errors import EnvError
from tdrl.protocols import AUTORESET
from tdrl.spaces import MASK, Spaces


class GymVectorEnv(LockstepEnv):
    """Steps a Gymnasium vector env as it is given, in any autoreset mode and under any wrappers.

    Every step is a true transition of each env, or else it is marked `is_autoreset`, and is left
    out of buffers and losses. Two kinds are. An env in next-step mode that cannot reset only some
    of its members spends a step on each reset, which is an episode of its own. And an env that
    resets in the same step may hide the final observation, without which the step that reaches a
    time limit cannot be learned from. A termination needs none, and repeats the one before.

    Args:
        env: The vector env.
        seed: The seed of its first reset is derived from this.
        action_repeat: Frames per step. An env that ends in between keeps its final observation.
        max_episode_steps: Truncates each env's episodes after this many frames.
        frame_stack: How many of the latest images are joined along their channels.
        reset_cost: Turns a termination into this penalty and a reset within the episode.
        spaces: How to read its observations, if not as its own spaces say.
        action_masks: Whether its masks, if it has any, forbid actions.
        privileged: The keys of entries that only critics see.
    """

    def __init__(
        self,
        env: VectorEnv[Any, Any, Any],
        seed: int = 0,
        action_repeat: int = 1,
        max_episode_steps: int | None = None,
        frame_stack: int = 1,
        reset_cost: float | None = None,
        spaces: Spaces | None = None,
        *,
        action_masks: bool = True,
        privileged: Sequence[str] = (),
    ) -> None:
        mode, selective = autoreset_mode(env), can_reset_some(env)
        if not selective and (action_repeat > 1 or max_episode_steps or reset_cost is not None):
            raise EnvError(
                "--action-repeat, --max-episode-steps and --reset-cost need a vector env whose "
                'reset, and that of each wrapper, takes options={"reset_mask": ...}.'
            )
        costs = next((int(e.num_costs) for e in nested(env) if hasattr(e, "num_costs")), None)
        may_hide_costs = spaces is None and costs is None
        if spaces is None:
            own = gymnasium_spaces(env.single_observation_space, env.single_action_space)
            spaces = replace(own, costs=costs or 0)
        spaces = with_roles(spaces, action_masks, privileged)
        if action_masks and not is_pool(env.unwrapped):
            spaces = with_vector_masks(spaces, env)
        options = action_repeat, max_episode_steps, frame_stack, reset_cost
        super().__init__(env, spaces, env.num_envs, *options)
        self._mode, self._selective, self._may_hide_costs = mode, selective, may_hide_costs
        self.time_limit = getattr(env.unwrapped.spec, "max_episode_steps", None)
        self._spends_steps = mode is AutoresetMode.NEXT_STEP and not selective
        self._guessed = mode is AutoresetMode.NEXT_STEP and not declares_mode(env)
        is_loop = isinstance(env.unwrapped, SyncVectorEnv | AsyncVectorEnv)
        may_hide_ends = self._guessed or (mode is AutoresetMode.SAME_STEP and not is_loop)
        self._marks = self._spends_steps or may_hide_ends
        self.needs_final_observations = False
        """Whether to refuse a termination whose final observation is hidden."""
        if self._marks:
            self.observation_spec[AUTORESET] = self.observation_spec["is_init"].clone()
            self._usual_inputs.add(AUTORESET)
        self._raw: Any = None  # the env's latest observations
        self._info: Mapping[str, Any] = {}
        self._ended = self._none  # the envs whose episode ended with the last frame
        self._terminated = self._none  # those of them that did not merely reach a time limit
        self._fresh = self._none  # those that have reset themselves, and have not moved since
        self._waiting = self._none  # those that will spend the next step on a reset
        self._unseen = self._none  # those whose step reached a time limit, and showed no end
        self._tensors_on: torch.device | None = None
        self._set_seed(seed)

    def _set_seed(self, seed: int | None) -> None:
        if seed is not None:
            self._seed, self._resumes = seed, 0
            self._next_seed: int | None = member_seed(seed)

    def _begin(self, chosen: np.ndarray | None) -> Arrays:
        stale = self._all if chosen is None else chosen & ~self._fresh
        if stale.all():
            return self._begin_all()
        assert chosen is not None
        first, self._fresh = self._read(self._raw, self._info), self._fresh & ~chosen
        if not any_of(stale):
            return first
        if self._selective:
            return merge(stale, self._read(*self._reset_some(stale)), first)
        if not self._spends_steps or any_of(stale & ~self._ended):
            raise EnvError("This vector env takes no reset_mask, so it can only be reset whole.")
        self._waiting = stale
        return first | {MASK: first[MASK] | stale} if self.spaces.masks else first

    def _begin_all(self) -> Arrays:
        seed, self._next_seed = self._next_seed, None
        seeded = seed is not None and not is_pool(self.env.unwrapped)  # a pool's seed is fixed
        self._raw, self._info = self.env.reset(seed=seed) if seeded else self.env.reset()
        self._tensors_on = _device_of(self._raw)
        self._ended = self._fresh = self._waiting = self._unseen = self._none
        return self._read(self._raw, self._info)

    def _reset_some(self, chosen: np.ndarray) -> Any:
        self._ended = self._ended & ~chosen
        return reset_some(self.env, chosen[:, 0].copy())

    def _advance(self, tensordict: TensorDictBase) -> tuple[dict[str, torch.Tensor], np.ndarray]:
        before, self._unseen = self._unseen, self._none
        result = super()._advance(tensordict)
        if self._unseen is not self._none:
            if any_of(before & self._unseen):
                raise EnvError(
                    "The batch reached its time limit in two steps in a row, and gave no final "
                    "observation, so it does not seem to reset itself. Wrap it in a vector env "
                    "that does."
                )
            tensordict.set(AUTORESET, torch.from_numpy(self._unseen.copy()))
        return result

    def _take_frame(self, action: Any, playing: np.ndarray) -> tuple[np.ndarray, ...]:
        if self._mode is AutoresetMode.DISABLED and any_of(self._ended):  # while an action repeats
            self._reset_some(self._ended)
        if self._tensors_on is not None:
            action = torch.as_tensor(action, device=self._tensors_on)
        result: Any = self.env.step(action)
        if len(result) != 5:
            raise EnvError(f"The vector env's step() returned {len(result)} values, and not five.")
        self._raw, self._info = result[0], result[4] if isinstance(result[4], Mapping) else {}
        reward = self._column("reward", result[1], float)
        terminated = self._column("terminated", result[2], bool)
        truncated = self._column("truncated", result[3], bool)
        ended_before, self._ended = self._ended, terminated | truncated
        self._terminated = terminated
        if self._guessed:
            self._check_guess(reward)
        if isinstance(final := self._info.get("final_info"), np.ndarray | list | tuple):
            self._info = {**self._info, "final_info": InfoRows(list(final))}  # as before version 1
        if self._mode is not AutoresetMode.DISABLED:
            self._fresh = ended_before if self._mode is AutoresetMode.NEXT_STEP else self._ended
        cost, self._unplayed = self._costs(), self._waiting
        if self._waiting is not self._none:
            waiting, self._waiting = self._waiting, self._none
            reward, cost = np.where(waiting, 0, reward), np.where(waiting, 0, cost)
            truncated = truncated | waiting
        return reward, terminated, truncated, cost

    def _check_guess(self, reward: np.ndarray) -> None:
        """An env that declares no mode is taken to be in next-step mode, until it shows another."""
        if self._final_observations() is not None:
            self._mode, self._guessed, self._spends_steps = AutoresetMode.SAME_STEP, False, False
        elif self._waiting is not self._none and reward[self._waiting].any():
            raise EnvError(
                "The vector env paid a reward in the step after an episode's end, which by "
                'default is a reset. Say how it resets: metadata = {"autoreset_mode": '
                "AutoresetMode.SAME_STEP}, or NEXT_STEP."
            )

    def _final_observations(self) -> Any:
        return self._info.get("final_obs", self._info.get("final_observation"))

    def _observe(self) -> Arrays:
        entries = self._read(self._raw, self._info)
        if self._mode is not AutoresetMode.SAME_STEP or not any_of(self._ended):
            return entries
        if self.spaces.mask_source in ("info", "method"):  # those at hand are the new episodes'
            given = _on_host(self._info.get("final_info", {}).get(MASK))
            entries[MASK] = np.where(
                self._ended, True if given is None else given != 0, entries[MASK]
            )
        if (final := self._final_observations()) is None:
            return self._without_final(entries)
        if isinstance(final, list) or getattr(final, "dtype", None) == np.dtype(object):
            ended = np.flatnonzero(self._ended)
            for key, rows in self._encode(_stack([final[index] for index in ended]), ended).items():
                entries[key][ended] = rows
            return entries
        return entries | merge(self._ended, self._encode(final), entries)

    def _without_final(self, entries: Arrays) -> Arrays:
        """Repeat the last observation of the envs that have ended, and note their time limits."""
        if not self._marks or (self.needs_final_observations and any_of(self._terminated)):
            raise EnvError(
                'The batch resets in the same step, and gives no info["final_obs"], which this run '
                "needs. Have it give that, or train without --her and a dynamics model."
            )
        self._unseen = self._unseen | (self._ended & ~self._terminated)
        newest = {key: self._entries[key][:, -rows.shape[1] :] for key, rows in entries.items()}
        return merge(self._ended, newest, entries)

    def _has_info(self, key: str) -> bool:
        return key in self._info or key in self._info.get("final_info", ())

    def _read_info(self, key: str) -> np.ndarray | None:
        values = vector_lookup(self._info, key, self.members)
        if self._mode is not AutoresetMode.SAME_STEP or "final_info" not in self._info:
            return values
        final = vector_lookup(self._info["final_info"], key, self.members)
        if values is None and final is None:
            return None
        columns = [np.nan if column is None else column for column in (final, values)]
        return np.where(self._ended[:, 0], columns[0], columns[1])

    def _costs(self) -> np.ndarray:
        if not self.spaces.costs:
            if self._may_hide_costs and self._has_info("cost"):
                raise EnvError(LATE_COST)
            return self._no_cost

        def read(info: Mapping[str, Any]) -> np.ndarray:
            cost = np.asarray(_on_host(info.get("cost", self._no_cost)), float)
            return cost.reshape(self._no_cost.shape)

        if self._mode is AutoresetMode.SAME_STEP and "final_info" in self._info:
            return np.where(self._ended, read(self._info["final_info"]), read(self._info))
        return read(self._info)

    def _column(self, name: str, values: Any, kind: type) -> np.ndarray:
        array: np.ndarray = np.array(values if type(values) is np.ndarray else _on_host(values))
        if array.size != self.members or array.dtype.kind == "O":
            raise EnvError(
                f"The vector env's {name} is {values!r:.80}. It must be one value for each of its "
                f"{self.members} envs."
            )
        return array.astype(kind, copy=False).reshape(-1, 1)

    def _read(self, raw: Any, info: Mapping[str, Any]) -> Arrays:
        entries = self._encode(raw)
        if self.spaces.mask_source in ("info", "method"):
            given = _on_host(vector_mask(self.env, self.spaces, info))
            if given is None and not self._ended.all():
                raise EnvError(f"The vector env gave no {MASK}, as it did before.")
            shape = self.members, self.spaces.action.size
            entries[MASK] = np.ones(shape, bool) if given is None else np.reshape(given, shape) != 0
        return entries

    def _encode(self, raw: Any, envs: np.ndarray | None = None) -> Arrays:
        count = self.members if envs is None else len(envs)
        try:
            entries = self.spaces.encode(raw if self._tensors_on is None else _on_host(raw))
            if "observation" in entries:
                size = self.spaces.observation_size
                entries["observation"] = entries["observation"].reshape(count, size)
        except (KeyError, IndexError, TypeError, ValueError) as error:
            raise EnvError(f"The env's observation does not fit its space ({error}).") from error
        return entries

    def _pack(self, arrays: Arrays, cost: np.ndarray) -> dict[str, torch.Tensor]:
        marks = {AUTORESET: self._waiting.copy()} if self._marks else {}
        return super()._pack(arrays | marks, cost)

    def snapshot(self) -> list[dict[str, Any]]:
        """Return how often the env was restored. Its episodes cannot be saved."""
        return [{"resumes": self._resumes}]

    def restore(self, snapshot: list[dict[str, Any]], replay: bool = True) -> list[int]:
        """Start new episodes from a new seed, and return all envs, as none of them goes on."""
        self._resumes = snapshot[0].get("resumes", 0) + 1
        self._next_seed = member_seed(derive_seed(self._seed, 1, self._resumes))
        if is_pool(self.env):
            self.env = reseeded(self.env, self._next_seed)
        self._restart()
        self._just_restored = True
        return list(range(self.members))

    def close(self, *, raise_if_closed: bool = True) -> None:
        """Close the env. Closing twice does no harm."""
        if not self.is_closed:
            self.env.close()
        self.is_closed = True


def member_seed(seed: int) -> int:
    """Return a seed from which a vector env can count up, in an int32 and apart from other runs."""
    return derive_seed(seed, 9) >> 2


def _on_host(tree: Any) -> Any:
    if isinstance(tree, Mapping):
        return {key: _on_host(part) for key, part in tree.items()}
    if isinstance(tree, tuple):
        return tuple(map(_on_host, tree))
    return tree.numpy(force=True) if isinstance(tree, torch.Tensor) else tree


def _device_of(tree: Any) -> torch.device | None:
    if isinstance(tree, Mapping | tuple):
        return _device_of(next(iter(tree.values() if isinstance(tree, Mapping) else tree), None))
    return tree.device if isinstance(tree, torch.Tensor) else None


def _stack(trees: list[Any]) -> Any:
    if isinstance(trees[0], Mapping):
        return {key: _stack([tree[key] for tree in trees]) for key in trees[0]}
    if isinstance(trees[0], tuple):
        return tuple(_stack(list(parts)) for parts in zip(*trees, strict=True))
    return torch.stack(trees) if isinstance(trees[0], torch.Tensor) else np.array(trees)
