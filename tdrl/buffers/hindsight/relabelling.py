"""Hindsight experience replay: sampled steps get goals that their episode went on to reach."""

import math
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase

from tdrl.buffers.hindsight.goals import Goals
from tdrl.buffers.storage import EpisodeStorage
from tdrl.buffers.storage.ring import BOTH, TERMINATED, TRUNCATED, Ring
from tdrl.errors import TdrlError
from tdrl.randomness import new_generator

_MOST_CANDIDATES = 1 << 20  # rows that are looked at in one round


@dataclass(frozen=True)
class Relabelling:
    """Which rows of a flattened batch get a new goal, and the buffer's rows that achieved those."""

    places: np.ndarray
    goal_rows: np.ndarray


@dataclass(frozen=True)
class Endings:
    """What stored steps have shown of whether, and how near, a goal ends an episode.

    A step's gap is the reward that it lacks for want of reaching its goal exactly.

    Attributes:
        least_miss: The smallest gap above 0 after which an episode went on.
        most_miss: The largest.
        least_end: The smallest gap at a termination.
        passed: The steps without a gap after which an episode went on.
        ended: The steps without a gap at which it terminated.
    """

    least_miss: float = math.inf
    most_miss: float = 0.0
    least_end: float = math.inf
    passed: int = 0
    ended: int = 0

    def after(self, gaps: np.ndarray, terminated: np.ndarray) -> "Endings":
        """Return what is known with these steps too."""
        reached = gaps <= 0
        misses = gaps[~reached & ~terminated]
        return Endings(
            float(misses.min(initial=self.least_miss)),
            float(misses.max(initial=self.most_miss)),
            float(gaps[terminated].min(initial=self.least_end)),
            self.passed + int((reached & ~terminated).sum()),
            self.ended + int((reached & terminated).sum()),
        )

    def ends(self, gaps: np.ndarray) -> np.ndarray:
        """Tell which gaps end an episode: those below any after which one has gone on."""
        bar = self.least_miss * (1 - 1e-4)
        # A sparse goal that was never reached is taken to end episodes, as most do.
        is_sparse = self.most_miss * (1 - 1e-4) <= self.least_miss
        # Rounding to float32 makes a few misses look reached.
        goals_end = self.passed <= self.ended / 100 and (is_sparse or self.least_end < bar)
        return (gaps < bar if self.most_miss else gaps <= 0) & goals_end


class Hindsight:
    """Relabels goals as they are sampled (Andrychowicz et al. 2017, the `future` strategy).

    Give it to an `EpisodicBuffer` as `hindsight=`. Stored steps stay as they are. A relabelled row
    gets the goal that its episode achieved after this step or a later one, each with the same
    chance. Its rewards and terminations are worked out for that goal, step by step, so an n-step
    row ends where the new goal ends the episode. What a stored reward has beyond `compute_reward`
    does not depend on the goal, and stays.

    Args:
        share: The chance that a row is relabelled. The paper's k = 4 is 0.8.
        seed: Starts its random stream. If None, it is drawn from NumPy's global generator.
    """

    def __init__(self, goals: Goals, share: float = 0.8, seed: int | None = None) -> None:
        if not 0 <= share <= 1:
            raise TdrlError(f"The share of relabelled rows must be from 0 to 1, not {share}.")
        self.goals, self.share = goals, share
        self.generator = new_generator(seed)
        self._endings = Endings()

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
        goal = _observed(ring, chosen.goal_rows, self.goals.achieved)
        steps, reward, terminated, truncated = self._follow(ring, own, goal, n_step, discount)
        reach = np.full(rows.shape, n_step)
        reach.put(chosen.places, steps)
        batch = storage.read(rows, n_step=n_step, discount=discount, reach=reach, **options)

        after = batch.get("next")
        for entries in (batch, after):
            vectors = _in_place(entries.get("observation")).reshape(rows.size, -1)
            for place in self.goals.desired_in(vectors.shape[-1]):
                _put(vectors[:, place], chosen.places, goal)
        outcome = {"reward": reward, "terminated": terminated, "truncated": truncated}
        for name, values in (outcome | {"done": terminated | truncated}).items():
            _put(_in_place(after.get(name)).reshape(rows.size), chosen.places, values)
        return batch

    def state_dict(self) -> dict[str, Any]:
        """Return the state of the generator, and what is known of endings."""
        return {"generator": self.generator.bit_generator.state, "endings": asdict(self._endings)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore what `state_dict` returned."""
        self.generator.bit_generator.state = state["generator"]
        self._endings = Endings(**state.get("endings", {}))

    def _follow(
        self, ring: Ring, rows: np.ndarray, goal: np.ndarray, n_step: int, discount: float
    ) -> tuple[np.ndarray, ...]:
        """Walk up to n steps on from each row: their number, summed reward, and how they end."""
        link, count = ring.link.array, len(rows)
        steps, total = np.zeros(count, np.int64), np.zeros(count)
        terminated, truncated = np.zeros(count, bool), np.zeros(count, bool)
        going = np.arange(count)
        for ahead in range(n_step):
            if not len(going):
                break
            following = link.take(rows)
            ending = link.take(following)
            reward, ends = self._outcome(ring, rows, following, goal, ending < TRUNCATED)
            total[going] += discount**ahead * reward
            at_limit = (ending == TRUNCATED) | (ending == BOTH)
            steps[going] += 1
            terminated[going] = ends
            truncated[going] = at_limit | ((ending == TERMINATED) & ~ends)
            on = ~ends & (ending >= 0)
            going, rows, goal = going[on], following[on], goal[on]
        return steps, total, terminated, truncated

    def _outcome(
        self, ring: Ring, rows: np.ndarray, after: np.ndarray, goal: np.ndarray, ended: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the rewards and the terminations that single steps have under new goals."""
        goals, achieved = self.goals, _observed(ring, after, self.goals.achieved)
        stored = ring.fields["next", "reward"].array.take(rows, axis=0).reshape(-1)
        old_goal, later_goal = (_observed(ring, each, goals.desired) for each in (rows, after))
        paid = goals.reward(achieved, old_goal)
        # Where the goal moved, an env may have paid for either.
        if len(moved := np.flatnonzero((old_goal != later_goal).any(1))):
            other = goals.reward(achieved[moved], later_goal[moved])
            fits = abs(stored[moved] - other) < abs(stored[moved] - paid[moved])
            old_goal[moved[fits]], paid[moved[fits]] = later_goal[moved[fits]], other[fits]
        goals.check_rest(achieved, old_goal, stored)
        goals.check_bonus(paid, stored, ring.owner.array.take(rows))

        reward, ends = goals.reward(achieved, goal), goals.terminated(achieved, goal)
        explained = np.zeros_like(ended)
        if ended.any():
            explained[ended] = goals.terminated(achieved[ended], old_goal[ended])
        if not goals.knows_endings:
            best = goals.reward(achieved, achieved)
            self._endings = self._endings.after(best - paid, ended)
            ends |= self._endings.ends(best - reward)
            explained |= self._endings.ends(best - paid)
        # A stored termination that the old goal does not explain is a failure, and stays.
        return reward + (stored - paid.astype(stored.dtype)), ends | (ended & ~explained)


def _in_place(tensor: torch.Tensor) -> Any:
    """On the CPU, NumPy changes a few rows in a tenth of torch's time."""
    return tensor.numpy() if tensor.is_cpu else tensor


def _put(column: Any, places: np.ndarray, values: np.ndarray) -> None:
    is_array = isinstance(column, np.ndarray)
    column[places] = values if is_array else torch.from_numpy(values).to(column)


def _observed(ring: Ring, rows: np.ndarray, part: slice) -> np.ndarray:
    values: np.ndarray = ring.fields["observation",].array.take(rows, axis=0)[:, part]
    return values
