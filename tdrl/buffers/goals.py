"""Gymnasium-Robotics' goal interface, for batches of flat observations."""

from collections.abc import Callable
from typing import Any

import numpy as np
from tensordict import TensorDictBase

from tdrl.errors import TdrlError, log
from tdrl.spaces import Feature, Spaces

GoalFunction = Callable[[np.ndarray, np.ndarray, dict[str, Any]], Any]
"""It takes an achieved goal, a desired goal and an `info`, which is empty here."""

_PROBED_ROWS = 32


class Goals:
    """Finds the goals in flat observations, and calls an env's functions on batches of them.

    A function that takes a batch is called once for it, and any other once for each row.

    Args:
        spaces: Their observation has the entries `achieved_goal` and `desired_goal`.
        compute_reward: The env's reward for a step that ends at the achieved goal.
        compute_terminated: Whether such a step ends the episode. If None, no goal does.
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
        self.observation_size, self._dtype = spaces.observation_size, dtype
        self._reward = _Batched(compute_reward, "compute_reward")
        self._terminated = compute_terminated and _Batched(compute_terminated, "compute_terminated")

    def reward(self, achieved: np.ndarray, desired: np.ndarray) -> np.ndarray:
        """Return the rewards, [rows], for flat goals of shape [rows, size]."""
        return self._reward(self._raw(achieved), self._raw(desired))

    def terminated(self, achieved: np.ndarray, desired: np.ndarray) -> np.ndarray:
        """Tell for flat goals of shape [rows, size] whether each pair ends an episode."""
        if not self._terminated:
            return np.zeros(len(achieved), bool)
        return self._terminated(self._raw(achieved), self._raw(desired)).astype(bool)

    def check_rewards(self, achieved: np.ndarray, desired: np.ndarray, stored: np.ndarray) -> None:
        """Warn if the `stored` rewards, [rows], are not those that these goals give."""
        computed = self.reward(achieved, desired)
        wrong = np.flatnonzero(~np.isclose(computed, stored, rtol=1e-3, atol=1e-4))
        if len(wrong) > len(stored) // 100:  # rounding to float32 moves a few across a threshold
            log.warning(
                f"compute_reward gives {computed[wrong[0]]:.4g} for a step whose reward was "
                f"{stored[wrong[0]]:.4g}, so relabelled rows follow another reward than the rest. "
                "A wrapper that changes rewards needs a compute_reward of its own."
            )

    def as_reached(self, steps: TensorDictBase) -> TensorDictBase:
        """Return these steps, without `next`, with what each achieved as its desired goal."""
        observation = steps.get("observation").clone()
        observation[..., self.desired] = steps.get(("next", "observation"))[..., self.achieved]
        return steps.exclude("next").set("observation", observation)

    def _raw(self, flat: np.ndarray) -> np.ndarray:
        feature = self._feature
        if feature.categories:
            parts = np.split(flat, np.cumsum(feature.categories)[:-1], axis=1)
            flat = np.stack([part.argmax(1) for part in parts], axis=1) + feature.starts
        return flat.astype(self._dtype).reshape(len(flat), *feature.shape)


class _Batched:
    """A function of two goals, applied to batches. The first batch shows whether it takes one."""

    def __init__(self, function: GoalFunction, name: str) -> None:
        self._function, self._name = function, name
        self._takes_batches: bool | None = None

    def __call__(self, achieved: np.ndarray, desired: np.ndarray) -> np.ndarray:
        count = len(achieved)
        if self._takes_batches is None and count:
            self._takes_batches = self._agrees(achieved, desired)
        if self._takes_batches and count:
            return np.array(self._function(achieved, desired, {})).reshape(count)
        return self._row_by_row(achieved, desired)

    def _row_by_row(self, achieved: np.ndarray, desired: np.ndarray) -> np.ndarray:
        function, info = self._function, dict[str, Any]()
        try:
            values = [function(a, d, info) for a, d in zip(achieved, desired, strict=True)]
        except KeyError as error:
            raise TdrlError(
                f"The env's {self._name} reads info[{error}], which a buffer does not keep. For "
                "--her it must depend on the goals alone: put what it needs into achieved_goal."
            ) from error
        return np.array(values, np.float64).reshape(len(achieved))

    def _agrees(self, achieved: np.ndarray, desired: np.ndarray) -> bool:
        # Goals that are reached and goals that are not, so that both outcomes are compared.
        # There are more rows than features, so that a function that mixes them up cannot pass.
        rows = np.arange(_PROBED_ROWS + achieved[0].size) % len(achieved)
        some = achieved[rows]
        pairs = np.concatenate([some, some]), np.concatenate([desired[rows], some])
        expected = self._row_by_row(*pairs)
        try:
            together = np.array(self._function(*pairs, {}), np.float64).reshape(len(expected))
        except Exception:  # whatever the env's code raises for a batch, it works for single rows
            return False
        return bool(np.allclose(together, expected))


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
