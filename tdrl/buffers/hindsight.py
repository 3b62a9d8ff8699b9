"""Hindsight experience replay: sampled steps get goals that their episode went on to reach."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase

from tdrl.buffers.goals import Goals
from tdrl.buffers.ring import Ending, Ring
from tdrl.buffers.storage import EpisodeStorage
from tdrl.errors import TdrlError

_MOST_CANDIDATES = 1 << 20  # rows that are looked at in one round


@dataclass(frozen=True)
class Relabelling:
    """Which rows of a flattened batch get a new goal, and the buffer's rows that achieved those."""

    places: np.ndarray
    goal_rows: np.ndarray


class Hindsight:
    """Relabels goals as they are sampled (Andrychowicz et al. 2017, the `future` strategy).

    Give it to an `EpisodicBuffer` as `hindsight=`. Stored steps stay as they are. A relabelled row
    gets the goal that its episode achieved after this step or a later one, each with the same
    chance. Its rewards and terminations are worked out for that goal, step by step, so an n-step
    row ends where the new goal ends the episode.

    Args:
        goals: Where the goals lie in an observation, and the env's functions of them.
        share: The chance that a row is relabelled. The paper's k = 4 is 0.8.
        seed: Starts its random stream. If None, it is drawn from NumPy's global generator.
    """

    def __init__(self, goals: Goals, share: float = 0.8, seed: int | None = None) -> None:
        if not 0 <= share <= 1:
            raise TdrlError(f"The share of relabelled rows must be from 0 to 1, not {share}.")
        self.goals, self.share = goals, share
        self.generator = np.random.default_rng(np.random.randint(2**31) if seed is None else seed)
        self._checked = False

    def choose(self, ring: Ring, rows: np.ndarray) -> Relabelling:
        """Draw which of these steps are relabelled, and the later row that gives each its goal."""
        places = np.flatnonzero(self.generator.random(rows.size) < self.share)
        rows, size, owners = rows.reshape(-1)[places], ring.manifest.ring, ring.owner.array
        episodes = owners.take(rows)
        ring.record_open_episodes()
        spans = (ring.records(episodes)["last"] - rows) % size
        # The rows up to an episode's last belong to several envs. Draw until one is its own.
        goal_rows, missing, tries = np.empty_like(rows), np.arange(len(rows)), 2
        for _ in range(10_000):
            if not len(missing):
                return Relabelling(places, goal_rows)
            ahead = self.generator.random((len(missing), tries)) * spans[missing, None]
            candidates = (rows[missing, None] + 1 + ahead.astype(np.int64)) % size
            own = owners.take(candidates) == episodes[missing, None]
            goal_rows[missing] = candidates[np.arange(len(missing)), own.argmax(1)]
            missing = missing[~own.any(1)]
            tries = min(2 * tries, max(_MOST_CANDIDATES // max(len(missing), 1), 1))
        raise ring.damage("its links")

    def read(
        self,
        storage: EpisodeStorage,
        rows: np.ndarray,
        chosen: Relabelling,
        *,
        n_step: int,
        discount: float,
        **options: Any,
    ) -> TensorDictBase:
        """Read steps as `EpisodeStorage.read` does, with those that were `chosen` relabelled."""
        ring, own = storage.ring, rows.reshape(-1)[chosen.places]
        if not self._checked:
            self._checked = True
            self._check_rewards(ring, rows.reshape(-1))
        goal = _observed(ring, chosen.goal_rows, self.goals.achieved)
        steps, reward, terminated, truncated = self._follow(ring, own, goal, n_step, discount)
        reach = np.full(rows.size, n_step)
        reach[chosen.places] = steps
        batch = storage.read(rows, n_step=n_step, discount=discount, reach=reach, **options)

        places, width = torch.from_numpy(chosen.places), self.goals.observation_size
        for key in ("observation", ("next", "observation")):
            frames = batch.get(key).view(rows.size, -1, width)[..., self.goals.desired]
            frames[places] = torch.from_numpy(goal[:, None]).to(frames)
        outcome = {"reward": reward, "terminated": terminated, "truncated": truncated}
        for name, values in (outcome | {"done": terminated | truncated}).items():
            column = batch.get(("next", name)).view(rows.size)
            column[places] = torch.from_numpy(values).to(column)
        return batch

    def state_dict(self) -> dict[str, Any]:
        """Return the state of the generator."""
        return {"generator": self.generator.bit_generator.state}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore what `state_dict` returned."""
        self.generator.bit_generator.state = state["generator"]

    def _follow(
        self, ring: Ring, rows: np.ndarray, goal: np.ndarray, n_step: int, discount: float
    ) -> tuple[np.ndarray, ...]:
        """Walk up to n steps on from each row: their number, summed reward, and how they end."""
        link, goals, count = ring.link.array, self.goals, len(rows)
        steps, total = np.zeros(count, np.int64), np.zeros(count)
        terminated, truncated = np.zeros(count, bool), np.zeros(count, bool)
        going = np.arange(count)
        for ahead in range(n_step):
            following = link.take(rows)
            achieved, ending = _observed(ring, following, goals.achieved), link.take(following)
            total[going] += discount**ahead * goals.reward(achieved, goal)
            ends = goals.terminated(achieved, goal)
            # A stored termination that the old goal does not explain is a failure, and stays.
            stored = np.flatnonzero(ending < Ending.TRUNCATED)
            old_goal = _observed(ring, rows[stored], goals.desired)
            ends[stored] |= ~goals.terminated(achieved[stored], old_goal)
            at_limit = (ending == Ending.TRUNCATED) | (ending == Ending.BOTH)
            steps[going] += 1
            terminated[going] = ends
            truncated[going] = at_limit | ((ending == Ending.TERMINATED) & ~ends)
            on = ~ends & (ending >= 0)
            going, rows, goal = going[on], following[on], goal[on]
        return steps, total, terminated, truncated

    def _check_rewards(self, ring: Ring, rows: np.ndarray) -> None:
        achieved = _observed(ring, ring.link.array.take(rows), self.goals.achieved)
        stored = ring.fields["next", "reward"].array.take(rows, axis=0).reshape(-1)
        self.goals.check_rewards(achieved, _observed(ring, rows, self.goals.desired), stored)


def _observed(ring: Ring, rows: np.ndarray, part: slice) -> np.ndarray:
    values: np.ndarray = ring.fields["observation",].array.take(rows, axis=0)[:, part]
    return values
