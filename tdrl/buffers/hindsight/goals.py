"""Gymnasium-Robotics' goal interface, for batches of flat observations."""

from collections.abc import Callable
from typing import Any

import numpy as np
from tensordict import TensorDictBase

from tdrl.errors import TdrlError
from tdrl.spaces import Feature, Spaces

GoalFunction = Callable[[np.ndarray, np.ndarray, dict[str, Any]], Any]
"""It takes an achieved goal, a desired goal and an `info`, in which every entry is 0 here."""

_PROBED_ROWS = 32
_FEWEST_OUTCOMES = 8  # rows that differ from the rest, for a correlation to mean anything
_NEAR_SHARE = 0.05  # of the steps, those that are next to their goal


class Goals:
    """Finds the goals in flat observations, and calls an env's functions on batches of them.

    A function that takes a batch is called once for it, and any other once for each row.

    Args:
        spaces: Their observation has the entries `achieved_goal` and `desired_goal`.
        compute_reward: The env's reward for a step that ends at the achieved goal.
        compute_terminated: Whether such a step ends the episode. If None, the stored steps tell.
        dtype: The type in which the functions take goals.

    Attributes:
        achieved: The part of a flat observation that is the achieved goal.
        desired: The part that is the desired goal.
    """

    def __init__(
        self,
        spaces: Spaces,
        compute_reward: GoalFunction,
        compute_terminated: GoalFunction | None = None,
        dtype: Any = np.float32,
    ) -> None:
        self._feature, self.achieved = _find(spaces, "achieved_goal")
        other, self.desired = _find(spaces, "desired_goal")
        layouts = [(each.shape, each.categories, each.starts) for each in (self._feature, other)]
        if layouts[0] != layouts[1]:
            raise TdrlError("--her needs an achieved_goal and a desired_goal of the same space.")
        self._stride = spaces.history.stride if spaces.history else spaces.observation_size
        self._dtype = dtype
        self._reward = _Batched(compute_reward, "compute_reward")
        self._terminated = compute_terminated and _Batched(compute_terminated, "compute_terminated")
        self._rest_is_free = False
        self._bonus_episodes: set[int] = set()
        self._least_paid_at_bonus = np.inf

    @property
    def knows_endings(self) -> bool:
        """Whether `terminated` goes by the goals alone, as far as its calls have shown."""
        return self._terminated is not None and not self._terminated.keys

    def reward(self, achieved: np.ndarray, desired: np.ndarray) -> np.ndarray:
        """Return the rewards, [rows], for flat goals of shape [rows, size]."""
        return self._reward(self._raw(achieved), self._raw(desired))

    def terminated(self, achieved: np.ndarray, desired: np.ndarray) -> np.ndarray:
        """Tell for flat goals of shape [rows, size] whether each pair ends an episode."""
        if not self._terminated:
            return np.zeros(len(achieved), bool)
        return self._terminated(self._raw(achieved), self._raw(desired)).astype(bool)

    def check_rest(self, achieved: np.ndarray, desired: np.ndarray, stored: np.ndarray) -> None:
        """Refuse `stored` rewards, [rows], whose part beyond `reward` depends on the goal."""
        if self._rest_is_free:
            return
        paid = self.reward(achieved, desired)
        # Rounding to float32 moves a few goals across a threshold.
        has_rest = np.mean(~np.isclose(paid, stored, rtol=1e-3, atol=1e-4)) > 0.01
        if self._reward.keys:
            self._reward.check_info(self._raw(achieved), self._raw(desired), has_rest)
        varied = np.unique(np.column_stack([achieved, desired])[paid != np.median(paid)], axis=0)
        if len(varied) < _FEWEST_OUTCOMES:
            return
        rest = stored - paid
        if has_rest and rest.std() > 1e-4 and abs(np.corrcoef(paid, rest)[0, 1]) > 0.99:
            row = abs(rest).argmax()
            raise _depends_on_goal(paid[row], stored[row])
        self._rest_is_free = True

    def check_bonus(self, paid: np.ndarray, stored: np.ndarray, episodes: np.ndarray) -> None:
        """Refuse a bonus beyond `paid` that, in many episodes, came only next to the goal.

        Successes may begin late in a run, so this looks at every sample. All have shape [rows].
        """
        rest = stored - paid - 1e-3 * (1 + abs(stored))
        if rest.max(initial=0) <= 0:
            return
        has_bonus = rest > max(np.median(stored - paid), 0)
        if not has_bonus.any() or len(others := paid[~has_bonus]) < _PROBED_ROWS:
            return
        self._least_paid_at_bonus = min(self._least_paid_at_bonus, paid[has_bonus].min())
        if len(self._bonus_episodes) < _FEWEST_OUTCOMES:
            self._bonus_episodes.update(episodes[has_bonus].tolist())
        is_near = np.mean(others >= self._least_paid_at_bonus) <= _NEAR_SHARE
        if is_near and len(self._bonus_episodes) >= _FEWEST_OUTCOMES:
            raise _depends_on_goal(paid[rest.argmax()], stored[rest.argmax()])

    def desired_in(self, size: int) -> list[slice]:
        """Return the places of the desired goal in a vector that may hold several observations."""
        start, stop = self.desired.start, self.desired.stop
        return [slice(start + at, stop + at) for at in range(0, size, self._stride)]

    def as_reached(self, steps: TensorDictBase) -> TensorDictBase:
        """Return these steps, without `next`, with what each achieved as its desired goal."""
        observation = steps.get("observation").clone()
        for place in self.desired_in(observation.shape[-1]):
            observation[..., place] = steps.get(("next", "observation"))[..., self.achieved]
        return steps.exclude("next").set("observation", observation)

    def _raw(self, flat: np.ndarray) -> np.ndarray:
        feature = self._feature
        if feature.categories:
            parts = np.split(flat, np.cumsum(feature.categories)[:-1], axis=1)
            flat = np.stack([part.argmax(1) for part in parts], axis=1) + feature.starts
        return flat.astype(self._dtype).reshape(len(flat), *feature.shape)


class _Info(dict[str, Any]):
    """Stands for a step's `info`, which a buffer does not keep, and notes the keys that are read.

    Every entry is `value`. With 0, `get` gives its default.
    """

    def __init__(self, value: float = 0.0) -> None:
        self.value = np.float64(value)  # which has an array's methods
        self.read: dict[str, bool] = {}  # by key, whether it is required

    def __missing__(self, key: str) -> np.float64:
        self.read[key] = True
        return self.value

    def get(self, key: str, default: Any = None) -> Any:
        self.read.setdefault(key, False)
        return self.value or default


class _Batched:
    """A function of two goals, applied to batches. The first batch shows whether it takes one."""

    def __init__(self, function: GoalFunction, name: str) -> None:
        self._function, self._name, self._info = function, name, _Info()
        self._takes_batches: bool | None = None
        self._info_only_adds: bool | None = None

    @property
    def keys(self) -> dict[str, bool]:
        """The keys of `info` that the function has read, and whether it needs each."""
        return self._info.read

    def __call__(self, achieved: np.ndarray, desired: np.ndarray) -> np.ndarray:
        count = len(achieved)
        if self._takes_batches is None and count:
            self._takes_batches = self._agrees(achieved, desired)
        if self._takes_batches and count:
            return np.array(self._function(achieved, desired, self._info), float).reshape(count)
        return self._row_by_row(achieved, desired, self._info)

    def check_info(self, achieved: np.ndarray, desired: np.ndarray, has_rest: bool) -> None:
        """Refuse a function in which `info` does more than add a term that is free of the goal.

        Args:
            has_rest: Whether the real `info` is known to have changed the values.
        """
        if self._info_only_adds is None:
            gains = self(achieved, achieved) - self(achieved, desired)
            if not gains.any() and (achieved != desired).any():
                raise self._needs_info()
            try:
                best, paid = (self._row_by_row(achieved, g, _Info(1)) for g in (achieved, desired))
                self._info_only_adds = np.allclose(best - paid, gains, atol=1e-5)
            except TdrlError:  # it takes no number there, and has a default that it can use
                self._info_only_adds = True
        if not self._info_only_adds and (has_rest or any(self.keys.values())):
            raise self._needs_info()

    def _needs_info(self) -> TdrlError:
        return TdrlError(
            f"The env's {self._name} reads info[{next(iter(self.keys))!r}], which a buffer does "
            "not keep. For --her, info may only add a term that does not depend on the goal. Put "
            "whatever else it needs into achieved_goal."
        )

    def _row_by_row(self, achieved: np.ndarray, desired: np.ndarray, info: _Info) -> np.ndarray:
        try:
            values = [self._function(a, d, info) for a, d in zip(achieved, desired, strict=True)]
        except (TypeError, AttributeError, LookupError, ArithmeticError, ValueError) as error:
            if not info.read:
                raise
            raise self._needs_info() from error
        return np.array(values, np.float64).reshape(len(achieved))

    def _agrees(self, achieved: np.ndarray, desired: np.ndarray) -> bool:
        # Goals that are reached and goals that are not, so that both outcomes are compared.
        # There are more rows than features, so that a function that mixes them up cannot pass.
        rows = np.arange(_PROBED_ROWS + achieved[0].size) % len(achieved)
        some = achieved[rows]
        pairs = np.concatenate([some, some]), np.concatenate([desired[rows], some])
        expected = self._row_by_row(*pairs, self._info)
        try:
            together = np.array(self._function(*pairs, _Info()), float).reshape(len(expected))
        except Exception:  # whatever the env's code raises for a batch, it works for single rows
            return False
        return bool(np.allclose(together, expected))


def _depends_on_goal(paid: float, stored: float) -> TdrlError:
    return TdrlError(
        f"compute_reward gives {paid:.4g} for a step whose reward was {stored:.4g}, and the "
        "difference depends on the goal. For --her, move that part into compute_reward, or give "
        "the wrapper that adds it a compute_reward."
    )


def _find(spaces: Spaces, name: str) -> tuple[Feature, slice]:
    start = 0
    for feature in spaces.vectors[0] if not spaces.agents else ():
        if feature.path[-1:] == (name,):
            return feature, slice(start, start + feature.size)
        start += feature.size
    raise TdrlError(
        f"--her needs an observation with the vector {name!r}, as in Gymnasium-Robotics. This env "
        f"observes {', '.join(feature.name for feature in spaces.features):.200}."
    )
