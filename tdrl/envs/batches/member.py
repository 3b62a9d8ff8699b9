"""One simulator of a batch, with its observations as flat entries."""

import random
from typing import Any

import numpy as np
import torch

from tdrl.envs.engine.episodes import FLOAT, LATE_COST, Arrays
from tdrl.envs.probes.masks import present_mask
from tdrl.envs.simulators.adapters import Simulator
from tdrl.errors import EnvError
from tdrl.randomness import derive_seed
from tdrl.spaces import MASK, PRIVILEGED, Feature, Spaces

_UNREADABLE = KeyError, IndexError, TypeError, ValueError


class UnfitError(Exception):
    """A simulator gave something that does not fit its spaces. The batch adds where it did."""


class Member:
    """Plays a simulator frame by frame.

    Args:
        spaces: The simulator's own, with any costs, masks and rendered frames.
        pixels: Whether to observe rendered frames, of the size that `spaces` give.
        seeds_globals: Whether each episode also seeds the generators of the process.

    Attributes:
        entries: The last observation that was asked for, without stacking.
        info: The last frame's.
    """

    def __init__(
        self, simulator: Simulator, spaces: Spaces, pixels: bool, seeds_globals: bool = False
    ) -> None:
        self.simulator, self.spaces, self._env_spaces = simulator, spaces, spaces
        self.entries: Arrays = {}
        self.info: Any = {}
        self._pixels, self._seeds_globals = pixels, seeds_globals
        self._flat_shape = (*spaces.agent_shape, spaces.observation_size)
        is_vector = spaces.features == (Feature((), self._flat_shape),)
        self._is_flat = is_vector and not (spaces.extra_keys or spaces.agents)

    def begin(self, seed: int, within: bool) -> dict[str, Any] | None:
        """Reset with `seed`. Return what else a new episode depends on, for `load_start`."""
        if self._seeds_globals and not within:
            random.seed(derive_seed(seed, 7, 0))
            np.random.seed(derive_seed(seed, 7, 1))
            torch.manual_seed(derive_seed(seed, 7, 2))
        self._observe(self.simulator.reset(seed))
        return self.simulator.save_start()

    def load_start(self, start: dict[str, Any]) -> None:
        """Put back what `begin` returned, after another `begin`."""
        self._observe(self.simulator.load_start(start))

    def step(self, action: Any, observes: bool) -> tuple[Any, bool, bool, np.ndarray | None]:
        """Take the env's own action. Return reward, terminated, truncated and any costs."""
        simulator = self.simulator
        simulator.observes = observes
        raw, reward, terminated, truncated = simulator.step(action)
        self.info = simulator.info
        if observes or terminated or truncated:
            self._observe(raw, terminated or truncated)
        return reward, terminated, truncated, None if simulator.cost is None else self._cost()

    def read_info(self, key: str) -> float:
        """Return the mean of the numbers under a key of the last frame's `info`, or NaN."""
        values = self.simulator.read_info(key)
        return np.nan if values is None or not values.size else float(values.mean())

    def close(self) -> None:
        self.simulator.close()

    def _cost(self) -> np.ndarray | None:
        given, count = self.simulator.cost, self.spaces.costs
        if not count and self.simulator.may_hide_costs:
            raise EnvError(LATE_COST)
        try:
            return np.asarray(given, np.float32).reshape(count) if count else None
        except (TypeError, ValueError):
            raise UnfitError(f"its cost is {given!r}, not {count} numbers") from None

    def _observe(self, raw: Any, over: bool = False) -> None:
        is_array = self._is_flat and type(raw) is np.ndarray
        if is_array and raw.shape == self._flat_shape and raw.dtype.kind == "f":
            self.entries = {"observation": raw.astype(FLOAT)}  # as most envs observe
            return
        spaces = self._env_spaces
        seen = self.simulator.picture(spaces.features[0].shape[0]) if self._pixels else raw
        try:
            entries = spaces.encode_seen(seen)
            if spaces.privileged:
                entries[PRIVILEGED] = spaces.flatten(raw, spaces.privileged)
        except _UNREADABLE as error:
            raise UnfitError(f"its observation does not fit its space ({error})") from error
        if "observation" in entries and entries["observation"].shape != self._flat_shape:
            raise UnfitError(f"its observation has the wrong shape, {entries['observation'].shape}")
        if spaces.masks:
            try:
                entries[MASK] = present_mask(self.simulator, spaces, raw, over)
            except _UNREADABLE as error:
                raise UnfitError(str(error)) from error
        if spaces.agents:
            entries |= self.simulator.agent_flags()
        self.entries = entries
