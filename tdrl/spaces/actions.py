"""An env's actions, and the flat form in which policies and buffers hold them."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch

from tdrl.arrays import Array, beside, join


@dataclass(frozen=True)
class ActionSpace:
    """An env's actions: a box, one discrete choice, or several choices at once.

    Attributes:
        shape: The shape in which the env takes an action.
        dtype: The name of the NumPy type in which it does.
        low: A box's lower bounds, flattened.
        high: A box's upper bounds, flattened.
        choices: How many integers a discrete action has, counted from `start`.
        parts: How many each of several choices has, counted from `starts`.
    """

    shape: tuple[int, ...]
    dtype: str
    low: tuple[float, ...] = ()
    high: tuple[float, ...] = ()
    choices: int = 0
    start: int = 0
    parts: tuple[int, ...] = ()
    starts: tuple[int, ...] = ()

    @property
    def discrete(self) -> bool:
        """Whether an action is a single choice."""
        return self.choices > 0

    @property
    def kind(self) -> str:
        """One of "discrete", "multi-discrete" and "continuous"."""
        return "discrete" if self.discrete else "multi-discrete" if self.parts else "continuous"

    @property
    def size(self) -> int:
        """The number of choices, or of continuous dimensions."""
        return self.choices or sum(self.parts) or len(self.low)

    def to_env(self, action: Array) -> Any:
        """Turn flat actions, or choices counted from 0, into what the env itself takes."""
        if self.discrete:
            return (action.item() if action.ndim == 0 else action) + self.start
        own: Array
        if type(action) is not np.ndarray and isinstance(action, torch.Tensor):
            least, most = self._limits_on(action.device)
            own = action.to(least.dtype)
            own = own + least if self.parts else own.clamp(least, most)
        elif self.parts:
            own = (action + self.starts).astype(self.dtype)
        else:  # clipping in the env's dtype: a float32 bound can lie just outside a float64 one
            low = self._low
            own = np.minimum(np.maximum(action.astype(low.dtype, copy=False), low), self._high)
        return own.reshape(action.shape[:-1] + self.shape)

    def from_env(self, action: Array) -> Array:
        """Undo `to_env`, for actions of shape [*batch, *shape]."""
        if self.discrete:
            return action - self.start
        flat = action.reshape(*action.shape[: action.ndim - len(self.shape)], -1)
        return flat - beside(np.array(self.starts), flat) if self.parts else flat

    def encode(self, action: Array) -> Array:
        """Turn flat actions, [..., n], into float32 [..., size], with each choice one-hot."""
        boxes, counts = len(self.low), (self.choices,) if self.discrete else self.parts
        ranges = enumerate((beside(np.arange(count), action) for count in counts), boxes)
        one_hots = [action[..., i : i + 1] == each for i, each in ranges]
        return join([action[..., :boxes], *one_hots] if boxes else one_hots, -1, np.float32)

    def distance(self, first: Array, second: Array, power: int = 1) -> Array:
        """Return the mean over the parts of how far two encoded actions are apart, to a power.

        That is a share of a box's range, which is 2 if it is open, and 1 for another choice.
        """
        widths = np.subtract(self.high, self.low)
        scales = np.full(self.size, 0.5)  # another choice differs in two places
        scales[: len(widths)] = np.where((widths > 0) & (widths < 1e9), widths, 2) ** -float(power)
        scales /= len(widths) + len(self.parts) + self.discrete
        return (abs(first - second) ** power * beside(scales.astype(np.float32), first)).sum(-1)

    def side_by_side(self, count: int) -> Self:
        """Return `count` of this box as one, whose `to_env` need not broadcast the bounds."""
        return replace(
            self, shape=(count, *self.shape), low=self.low * count, high=self.high * count
        )

    def dead_ends(self, mask: np.ndarray) -> np.ndarray:
        """Mark, in a mask of shape [..., size], all of each part that it allows nothing in."""
        sizes = self.parts or (self.choices,)
        allowed = np.logical_or.reduceat(mask, np.cumsum((0, *sizes[:-1])), axis=-1)
        return np.repeat(~allowed, sizes, axis=-1)

    def allows(self, mask: np.ndarray, action: np.ndarray) -> bool:
        """Tell whether a mask, [..., size], allows all of the choices in `action`."""
        index = action + np.cumsum((0, *self.parts[:-1])) if self.parts else action[..., None]
        return bool(np.take_along_axis(mask, index, -1).all())

    def random(self, generator: np.random.Generator, mask: np.ndarray | None = None) -> np.ndarray:
        """Draw a uniform action for `to_env`, within a range of 2 where the box has no bound.

        With a `mask` of shape [size], it is one of those that are allowed.
        """
        if mask is not None:
            parts = np.split(mask, np.cumsum(self.parts[:-1], dtype=int))
            choices = [generator.choice(np.flatnonzero(part)) for part in parts]
            return np.asarray(choices if self.parts else choices[0])
        if self.discrete or self.parts:
            return np.asarray(generator.integers(self.choices or self.parts))
        low = np.where(np.isfinite(self.low), self.low, np.minimum(self.high, 1) - 2)
        return np.asarray(
            generator.uniform(low, np.where(np.isfinite(self.high), self.high, low + 2))
        )

    def _limits_on(self, device: torch.device) -> list[torch.Tensor]:
        """The lowest action, which for several choices is their `starts`, and a box's highest."""
        if device not in self._limits:
            limits = (np.array(each, self.dtype) for each in (self.starts or self.low, self.high))
            self._limits[device] = [torch.from_numpy(each).to(device) for each in limits]
        return self._limits[device]

    @cached_property
    def _limits(self) -> dict[torch.device, list[torch.Tensor]]:
        return {}

    @cached_property
    def _low(self) -> np.ndarray:
        return np.array(self.low, self.dtype)

    @cached_property
    def _high(self) -> np.ndarray:
        return np.array(self.high, self.dtype)
