"""A list of single simulators as a batch, whose episodes can be replayed."""

import zlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from tdrl.envs.batches.member import Member, UnfitError
from tdrl.envs.batches.processes import RemoteMember
from tdrl.envs.engine.episodes import Arrays, Batch, Episodes, Outcome, any_of
from tdrl.envs.engine.flat_env import FlatEnv
from tdrl.errors import EnvError
from tdrl.randomness import derive_seed

# An episode is restored by repeating its actions; past this many, it is given up instead.
_MAX_REPLAYED_DECISIONS = 100_000


def env_seeds(seed: int, count: int) -> list[int]:
    """Return a seed for each of `count` envs. The first is `seed` itself."""
    return [seed, *(derive_seed(seed, 1, index) for index in range(1, count))]


class SimulatorEnv(FlatEnv):
    """A batch of single simulators, each of which has its own seeds and can be replayed."""


class SingleEnvs(Batch):
    """Steps its members in a plain loop, or at once if they are in other processes.

    Each episode has a seed of its own, so its number and its actions are its whole state.

    Args:
        seed: That of the first env's first episode, from which all others are derived.

    Attributes:
        before_reset: Is called between two episodes, when something else may use the simulator.
    """

    can_pause = True

    def __init__(self, members: Sequence[Member] | Sequence[RemoteMember], seed: int) -> None:
        local = [member.simulator for member in members if isinstance(member, Member)]
        super().__init__(members[0].spaces, len(members), local)
        self.members: list[Any] = list(members)
        self.before_reset: Callable[[], None] | None = None
        self.no_cost = self.no_cost.astype(np.float32)
        self._playing = self._everyone = list(range(self.size))
        self._current = 0  # the env that was called last
        self._taken: list[list[np.ndarray]] = [[] for _ in members]  # the actions of all envs
        self._starts: list[Any] = [None] * self.size  # what else each episode depends on
        self._replayed_starts: dict[int, Any] = {}
        self.seed(seed)

    def seed(self, seed: int) -> None:
        self._seeds, self._numbers = env_seeds(seed, self.size), [-1] * self.size

    def begin(self, chosen: np.ndarray | None, within: bool) -> Arrays:
        if self.before_reset is not None and not within:
            self.before_reset()
        for index in self._indices(chosen):
            self._current, member, seed = index, self.members[index], self._seeds[index]
            if within:
                place = self._numbers[index], int(self.frames[index, 0])
                member.begin(derive_seed(seed, 0, *place), within)
                continue
            number = self._numbers[index] = self._numbers[index] + 1
            episode_seed = derive_seed(seed, 0, number) if number else seed
            self._starts[index], self._taken[index] = member.begin(episode_seed, within), []
            if start := self._replayed_starts.pop(index, None):
                self._starts[index] = start
                member.load_start(start)
        return self.observe({})

    def step(self, actions: np.ndarray, playing: np.ndarray, observes: bool) -> Outcome:
        members, own = self.members, self._each_own(actions)
        self._playing = self._everyone if playing is self.all else self._indices(playing)
        if not self.envs:  # other processes can step at once
            for index in self._playing:
                members[index].send_step(own[index], observes)
        rewards, terminated, truncated = self.no_reward.copy(), self.none, self.none
        costs = self.no_cost.copy() if self.spaces.costs else self.no_cost
        for index in self._playing:
            self._current, taken = index, self._taken[index]
            is_repeated = taken and taken[-1] is actions
            if not is_repeated and len(taken) < _MAX_REPLAYED_DECISIONS:
                taken.append(actions)
            rewards[index], ended, cut, cost = members[index].step(own[index], observes)
            if ended or cut:
                terminated, truncated = terminated.copy(), truncated.copy()
                terminated[index], truncated[index] = ended, cut
            if cost is not None:
                costs[index] = cost
        return rewards, terminated, truncated, costs

    def observe(self, before: Arrays) -> Arrays:
        members, entries = self.members, {}
        for key, first in members[0].entries.items():
            if self.size == 1:  # a member's arrays are its own, and need no copy
                entries[key] = first[None]
            else:
                entries[key] = np.array([member.entries[key] for member in members])
        return entries

    def has_info(self, key: str) -> bool:
        for member in self.members:
            if key in member.info:
                return True
        return bool(self.spaces.agents)  # each has an `info` of its own

    def read_info(self, key: str) -> np.ndarray:
        values = np.full(self.size, np.nan)
        values[self._playing] = [self.members[index].read_info(key) for index in self._playing]
        return values

    def snapshot(self, episodes: Episodes) -> list[dict[str, Any]]:
        return [
            {
                "episode": self._numbers[index],
                "actions": torch.from_numpy(np.array([actions[index] for actions in taken])),
                "observation": torch.from_numpy(_fingerprint(episodes, index)),
                "return": episodes.returns[index].item(),
                **({"start": start} if start else {}),
            }
            for index, (taken, start) in enumerate(zip(self._taken, self._starts, strict=True))
        ]

    def restore(self, episodes: Episodes, snapshot: list[Any], replay: bool) -> list[int]:
        restarted = self._everyone
        if replay:
            with suppress(EnvError):
                restarted = self._replay(episodes, snapshot)
            self._replayed_starts = {}
            episodes.finished.take()
        for index in restarted:
            member, state = self.members[index], snapshot[index]
            if "start" in state:
                if not member.entries:  # transforms take their shapes at the first reset
                    member.begin(self._seeds[index], False)
                member.load_start(state["start"])
            self._numbers[index] = state["episode"]
        if restarted:
            episodes.reset(self.mask_of(restarted))
        return list(restarted)

    def close(self) -> None:
        for member in self.members:
            member.close()

    def fault(self, index: int, what: str) -> EnvError:
        return EnvError(f"The env failed {self._place(index)}: {what}.")

    def blame(self, error: Exception, when: str) -> EnvError:
        if isinstance(error, UnfitError):
            return self.fault(self._current, str(error))
        return super().blame(error, self._place(self._current))

    def _replay(self, episodes: Episodes, snapshot: list[Any]) -> list[int]:
        """Repeat the snapshot's episodes, and return the envs that they did not lead back."""
        self._numbers = [state["episode"] - 1 for state in snapshot]
        self._replayed_starts = {index: state.get("start") for index, state in enumerate(snapshot)}
        episodes.reset()
        taken, ended = [state["actions"].numpy() for state in snapshot], self.none
        lengths = np.array([[len(own)] for own in taken])
        for time, filler in enumerate(max(taken, key=len)):
            if any_of(playing := (time < lengths) & ~ended):
                actions = np.array([own[time] if time < len(own) else filler for own in taken])
                ended = ended | episodes.step(actions, playing)[3]

        def arrived(index: int) -> bool:
            state, seen = snapshot[index], _fingerprint(episodes, index)
            alike = np.array_equal(seen, state["observation"].numpy())
            return alike and not ended[index, 0] and episodes.returns[index] == state["return"]

        return [index for index in self._everyone if not arrived(index)]

    def _each_own(self, actions: np.ndarray) -> Any:
        space = self.spaces.action
        if self.spaces.agents or space.leaves:
            return [self.spaces.to_env(own) for own in actions]
        if space.choices:
            return (actions + space.start if space.start else actions).tolist()
        rows = self.own_actions(actions)
        return rows if space.shape else [rows[index, ...] for index in self._everyone]

    def _indices(self, mask: np.ndarray | None) -> list[int]:
        return self._everyone if mask is None else mask.nonzero()[0].tolist()

    def _place(self, index: int) -> str:
        return f"at step {self.frames[index, 0]} of episode {self._numbers[index]}"


def _fingerprint(episodes: Episodes, index: int) -> np.ndarray:
    """An env's vector, and a checksum of each of its images."""
    entries = {key: rows[index] for key, rows in episodes.entries.items()}
    vector = entries.get("observation", np.zeros(0, np.float32)).copy()
    sums = [zlib.crc32(entries[key].tobytes()) for key in episodes.spaces.images if entries]
    return np.append(vector, sums) if sums else vector
