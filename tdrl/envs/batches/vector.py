"""The `EnvBase` around a Gymnasium vector env."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

from tdrl.arrays import Array, beside, on_host
from tdrl.envs.batches.autoreset import autoreset_mode, can_reset_some, declares_mode, reset_some
from tdrl.envs.building.nesting import nested
from tdrl.envs.engine.episodes import LATE_COST, Arrays, Batch, Episodes, Outcome, any_of, merge
from tdrl.envs.engine.flat_env import FlatEnv
from tdrl.envs.engine.info import InfoRows, vector_lookup
from tdrl.envs.probes.masks import vector_mask, with_vector_masks
from tdrl.envs.simulators.pool import is_pool, reseeded
from tdrl.envs.specs.reading import gymnasium_spaces
from tdrl.envs.specs.roles import with_roles
from tdrl.errors import EnvError
from tdrl.randomness import derive_seed
from tdrl.spaces import MASK, Spaces

_PAID_AT_RESET = (
    "The vector env paid a reward in the step after an episode's end, which by "
    'default is a reset. Say how it resets: metadata = {"autoreset_mode": '
    "AutoresetMode.SAME_STEP}, or NEXT_STEP."
)


class GymVectorEnv(FlatEnv):
    """Steps a Gymnasium vector env as it is given, in any autoreset mode and under any wrappers.

    Every step is a true transition of each env, or else it is marked `is_autoreset`, and is left
    out of buffers and losses. Two kinds are. An env in next-step mode that cannot reset only some
    of its members spends a step on each reset, which is an episode of its own. And an env that
    resets in the same step may hide the final observation, without which the step that reaches a
    time limit cannot be learned from. A termination needs none, and repeats the one before.

    The arguments are those of `make_env`. `spaces` replace those that the env itself has.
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
        info: Sequence[str] = (),
        history: int = 1,
        last_action: bool = False,
        **roles: Any,
    ) -> None:
        batch = VectorBatch(env, seed, spaces, **roles)
        limits = action_repeat > 1 or max_episode_steps or reset_cost is not None
        if limits and not batch.selective:
            raise EnvError(
                "--action-repeat, --max-episode-steps and --reset-cost need a vector env whose "
                'reset, and that of each wrapper, takes options={"reset_mask": ...}. Leave them '
                "out, or give a function that builds a single env, with --num-envs."
            )
        rules = action_repeat, max_episode_steps, frame_stack, reset_cost
        super().__init__(Episodes(batch, *rules, info, history, last_action), members=batch.size)


class VectorBatch(Batch):
    """A Gymnasium vector env. The arguments are those of `GymVectorEnv`.

    Attributes:
        selective: Whether it can reset only some of its envs.
        needs_final_observations: Whether to refuse a termination that shows none.
    """

    def __init__(
        self,
        env: VectorEnv[Any, Any, Any],
        seed: int,
        spaces: Spaces | None,
        action_masks: bool = True,
        privileged: Sequence[str] = (),
    ) -> None:
        mode, self.selective = autoreset_mode(env), can_reset_some(env)
        costs = next((int(e.num_costs) for e in nested(env) if hasattr(e, "num_costs")), None)
        self._may_hide_costs = spaces is None and costs is None
        if spaces is None:
            own = gymnasium_spaces(env.single_observation_space, env.single_action_space)
            limit = getattr(env.unwrapped.spec, "max_episode_steps", None)
            spaces = replace(own, costs=costs or 0, time_limit=limit)
        spaces = with_roles(spaces, action_masks, privileged)
        if action_masks and not is_pool(env.unwrapped):
            spaces = with_vector_masks(spaces, env)
        super().__init__(spaces, env.num_envs, [env])
        self.env, self._mode, self.needs_final_observations = env, mode, False
        self._spends_steps = mode is AutoresetMode.NEXT_STEP and not self.selective
        self._guessed = mode is AutoresetMode.NEXT_STEP and not declares_mode(env)
        is_loop = isinstance(env.unwrapped, SyncVectorEnv | AsyncVectorEnv)
        may_hide_ends = self._guessed or (mode is AutoresetMode.SAME_STEP and not is_loop)
        self.marks = self._spends_steps or may_hide_ends
        self._unseen_before = self.none
        self._action: Any = None  # the latest
        self._has_tried = False
        self._raw: Any = None  # the env's latest observations
        self._info: Mapping[str, Any] = {}
        self._ended = self.none  # the envs whose episode ended with the last frame
        self._terminated = self.none  # those of them that did not merely reach a time limit
        self._fresh = self.none  # those that have reset themselves, and have not moved since
        self._tensors_on: torch.device | None = None
        devices = (getattr(layer, "device", None) for layer in nested(env))  # as in Isaac Lab
        self.on_gpu = any(isinstance(d, str | torch.device) and str(d) != "cpu" for d in devices)
        self.seed(seed)

    def seed(self, seed: int) -> None:
        self._seed, self._resumes = seed, 0
        self._next_seed: int | None = member_seed(seed)

    def begin(self, chosen: np.ndarray | None, within: bool) -> Arrays:
        stale = self.all if chosen is None else chosen & ~self._fresh
        if stale.all():
            if self._guessed and self._ended.all():
                self._try_one_more_step()
            return self._begin_all()
        assert chosen is not None
        first, self._fresh = self._read(self._raw, self._info), self._fresh & ~chosen
        if not any_of(stale):
            return first
        if self.selective:
            return merge(stale, self._read(*self._reset_some(stale)), first)
        if not self._spends_steps or any_of(stale & ~self._ended):
            raise EnvError("This vector env takes no reset_mask, so it can only be reset whole.")
        self.waiting = stale
        return first | {MASK: first[MASK] | stale} if self.spaces.masks else first

    def _begin_all(self) -> Arrays:
        seed, self._next_seed = self._next_seed, None
        seeded = seed is not None and not is_pool(self.env.unwrapped)  # a pool's seed is fixed
        self._raw, self._info = self.env.reset(seed=seed) if seeded else self.env.reset()
        self._tensors_on = _device_of(self._raw)
        self._ended = self._fresh = self.waiting = self.unseen = self.none
        return self._read(self._raw, self._info)

    def _reset_some(self, chosen: np.ndarray) -> Any:
        self._ended = self._ended & ~chosen
        return reset_some(self.env, chosen[:, 0].copy())

    def step(self, actions: Array, playing: np.ndarray, observes: bool) -> Outcome:
        if playing is self.all:  # nothing has ended within this step
            self._unseen_before, self.unseen = self.unseen, self.none
        if self._tensors_on is None:
            action = self.own_actions(actions if self.device is None else on_host(actions))
        else:
            action = _as_tensors(self.own_actions(actions), self._tensors_on)
        if self._mode is AutoresetMode.DISABLED and any_of(self._ended):  # while an action repeats
            self._reset_some(self._ended)
        self._action = action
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
        cost, self.unplayed = self._costs(), self.waiting
        if self.waiting is not self.none:
            waiting, self.waiting = self.waiting, self.none
            reward, cost = np.where(waiting, 0, reward), np.where(waiting, 0, cost)
            truncated = truncated | waiting
        return reward, terminated, truncated, cost

    def _check_guess(self, reward: np.ndarray) -> None:
        """An env that declares no mode is taken to be in next-step mode, until it shows another."""
        if self._final_observations() is not None:
            self._mode, self._guessed, self._spends_steps = AutoresetMode.SAME_STEP, False, False
        elif self.waiting is not self.none and reward[self.waiting].any():
            raise EnvError(_PAID_AT_RESET)

    def _try_one_more_step(self) -> None:
        """Envs that all end at once are reset whole, which would never test the guess."""
        if self._has_tried:
            return
        self._has_tried, goes_on = True, False
        with suppress(Exception):  # it may take no step after an end
            reward, *flags = (np.asarray(_moved(x)) for x in self.env.step(self._action)[1:4])
            goes_on = bool(reward.any()) and not np.any(flags)
        if goes_on:
            raise EnvError(_PAID_AT_RESET)

    def _final_observations(self) -> Any:
        return self._info.get("final_obs", self._info.get("final_observation"))

    def observe(self, before: Arrays) -> Arrays:
        entries = self._read(self._raw, self._info)
        if self._mode is not AutoresetMode.SAME_STEP or not any_of(self._ended):
            return entries
        if self.spaces.mask_source in ("info", "method"):  # those at hand are the new episodes'
            given = _moved(self._info.get("final_info", {}).get(MASK))
            allowed = True if given is None else given != 0
            entries[MASK] = np.where(self._ended, allowed, entries[MASK])
        if (final := self._final_observations()) is None:
            return self._without_final(entries, before)
        if isinstance(final, list) or getattr(final, "dtype", None) == np.dtype(object):
            ended = np.flatnonzero(self._ended)
            for key, rows in self._encode(_stack([final[index] for index in ended]), ended).items():
                entries[key][ended] = beside(rows, entries[key])
            return entries
        return entries | merge(self._ended, self._encode(final), entries)

    def _without_final(self, entries: Arrays, before: Arrays) -> Arrays:
        """Repeat the last observation of the envs that have ended, and note their time limits."""
        if not self.marks or (self.needs_final_observations and any_of(self._terminated)):
            raise EnvError(
                'The batch resets in the same step, and gives no info["final_obs"], which this run '
                "needs. Have it give that, or train without --her and a dynamics model."
            )
        self.unseen = self.unseen | (self._ended & ~self._terminated)
        if any_of(self.unseen & self._unseen_before):
            raise EnvError(
                "The batch reached its time limit in two steps in a row, and gave no final "
                "observation, so it does not seem to reset itself. Wrap it in a vector env "
                "that does."
            )
        newest = {key: before[key][:, : rows.shape[1]] for key, rows in entries.items()}
        newest |= {key: before[key][:, -entries[key].shape[1] :] for key in self.spaces.images}
        return merge(self._ended, newest, entries)

    def has_info(self, key: str) -> bool:
        return key in self._info or key in self._info.get("final_info", ())

    def read_info(self, key: str) -> np.ndarray:
        values = vector_lookup(self._info, key, self.size)
        if self._mode is not AutoresetMode.SAME_STEP or "final_info" not in self._info:
            return values
        final = vector_lookup(self._info["final_info"], key, self.size)
        return np.where(self._ended[:, 0], final, values)

    def _costs(self) -> np.ndarray:
        if not self.spaces.costs:
            if self._may_hide_costs and self.has_info("cost"):
                raise EnvError(LATE_COST)
            return self.no_cost

        def read(info: Mapping[str, Any]) -> np.ndarray:
            cost = np.asarray(_moved(info.get("cost", self.no_cost)), float)
            return cost.reshape(self.no_cost.shape)

        if self._mode is AutoresetMode.SAME_STEP and "final_info" in self._info:
            return np.where(self._ended, read(self._info["final_info"]), read(self._info))
        return read(self._info)

    def _column(self, name: str, values: Any, kind: type) -> np.ndarray:
        array: np.ndarray = np.array(values if type(values) is np.ndarray else _moved(values))
        if array.size != self.size or array.dtype.kind == "O":
            raise EnvError(
                f"The vector env's {name} is {values!r:.80}. It must be one value for each of its "
                f"{self.size} envs."
            )
        return array.astype(kind, copy=False).reshape(-1, 1)

    def _read(self, raw: Any, info: Mapping[str, Any]) -> Arrays:
        entries = self._encode(raw)
        if self.spaces.mask_source in ("info", "method"):
            given = _moved(vector_mask(self.env, self.spaces, info))
            if given is None and not self._ended.all():
                raise EnvError(f"The vector env gave no {MASK}, as it did before.")
            shape = self.size, self.spaces.action.mask_size
            entries[MASK] = np.ones(shape, bool) if given is None else np.reshape(given, shape) != 0
        return entries

    def _encode(self, raw: Any, envs: np.ndarray | None = None) -> Arrays:
        count = self.size if envs is None else len(envs)
        try:
            raw = raw if self._tensors_on is None else _moved(raw, self.device)
            entries = self.spaces.encode(raw)
            if "observation" in entries:
                size = self.spaces.observation_size
                entries["observation"] = entries["observation"].reshape(count, size)
        except (KeyError, IndexError, TypeError, ValueError) as error:
            raise EnvError(f"The env's observation does not fit its space ({error}).") from error
        return entries

    def snapshot(self, episodes: Episodes) -> list[dict[str, Any]]:
        """Its episodes cannot be saved: only how often it was restored."""
        return [{"resumes": self._resumes}]

    def restore(self, episodes: Episodes, snapshot: list[Any], replay: bool) -> list[int]:
        """All envs start anew, from a new seed."""
        self._resumes = snapshot[0].get("resumes", 0) + 1
        self._next_seed = member_seed(derive_seed(self._seed, 1, self._resumes))
        if is_pool(self.env):
            self.env = self.envs[0] = reseeded(self.env, self._next_seed)
        episodes.reset()
        return list(range(self.size))


def member_seed(seed: int) -> int:
    """Return a seed from which a vector env can count up, in an int32 and apart from other runs."""
    return derive_seed(seed, 9) >> 2


def _moved(tree: Any, gpu: torch.device | None = None) -> Any:
    """Bring the tensors among dicts and tuples to a GPU, or else to the host as arrays."""
    if isinstance(tree, Mapping):
        return {key: _moved(part, gpu) for key, part in tree.items()}
    if isinstance(tree, tuple):
        return tuple(_moved(part, gpu) for part in tree)
    return tree.detach().to(gpu) if gpu and isinstance(tree, torch.Tensor) else on_host(tree)


def _device_of(tree: Any) -> torch.device | None:
    if isinstance(tree, Mapping | tuple):
        return _device_of(next(iter(tree.values() if isinstance(tree, Mapping) else tree), None))
    return tree.device if isinstance(tree, torch.Tensor) else None


def _as_tensors(tree: Any, device: torch.device) -> Any:
    if isinstance(tree, dict):
        return {key: _as_tensors(part, device) for key, part in tree.items()}
    if isinstance(tree, tuple):
        return tuple(_as_tensors(part, device) for part in tree)
    return torch.as_tensor(tree, device=device)


def _stack(trees: list[Any]) -> Any:
    if isinstance(trees[0], Mapping):
        return {key: _stack([tree[key] for tree in trees]) for key in trees[0]}
    if isinstance(trees[0], tuple):
        return tuple(_stack(list(parts)) for parts in zip(*trees, strict=True))
    return torch.stack(trees) if isinstance(trees[0], torch.Tensor) else np.array(trees)
