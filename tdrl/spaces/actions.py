"""An env's actions, and the flat form in which policies and buffers hold them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch

from tdrl.arrays import Array, beside, copy_as, join
from tdrl.spaces.leaves import Leaf, nest

MOST_LEVELS = 8
"""An integer with more values than this is learned as a number, and any other as a choice."""
UNBOUNDED = 1e9
"""A bound past this is none. MuJoCo writes "no limit" as 1e10, and Gymnasium as the largest int."""
_LARGEST = 2**62  # as a float, it still fits an int64


@dataclass(frozen=True)
class ActionSpace:
    """An env's actions: numbers within bounds, one choice, several choices, or numbers and choices.

    A flat action has the numbers in the env's own units, and then the choices, counted from 0. It
    is float32 if it has numbers, and else int64. A single choice has no dimension of its own.

    Attributes:
        shape: The shape in which the env takes an action; with `leaves`, that of the flat one.
        dtype: The name of the NumPy type in which it does.
        low: The numbers' lower bounds.
        high: Their upper bounds.
        choices: How many integers a discrete action has, counted from `start`.
        parts: How many each of several choices has, counted from `starts`.
        whole: Which of the numbers are integers, if any is.
        leaves: The arrays of an action that is a Dict, a Tuple or a Box of integers.
    """

    shape: tuple[int, ...]
    dtype: str
    low: tuple[float, ...] = ()
    high: tuple[float, ...] = ()
    choices: int = 0
    start: int = 0
    parts: tuple[int, ...] = ()
    starts: tuple[int, ...] = ()
    whole: tuple[bool, ...] = ()
    leaves: tuple[Leaf, ...] = ()

    @classmethod
    def of_leaves(cls, ranges: Sequence[tuple[Leaf, Any, Any]]) -> Self:
        """Lay out arrays, each with the least and the greatest values of its elements."""
        elements = [
            (low, high, not leaf.dtype.startswith("float"), leaf.is_box)
            for leaf, *bounds in ranges
            for low, high in zip(*map(leaf.row, bounds), strict=True)
        ]
        is_choice = [
            whole and (not is_box or high - low < MOST_LEVELS)
            for low, high, whole, is_box in elements
        ]
        columns = iter(np.argsort(np.argsort(is_choice, kind="stable")).tolist())
        leaves = tuple(
            replace(leaf, columns=tuple(next(columns) for _ in np.ndindex(leaf.shape)))
            for leaf, *_ in ranges
        )
        numbers = [each for each, flag in zip(elements, is_choice, strict=True) if not flag]
        chosen = [each for each, flag in zip(elements, is_choice, strict=True) if flag]
        parts = tuple(int(high - low) + 1 for low, high, *_ in chosen)
        starts = tuple(int(low) for low, *_ in chosen)
        if len(parts) == 1 and not numbers:
            return cls((), "int64", choices=parts[0], start=starts[0], leaves=leaves)
        whole = tuple(each[2] for each in numbers)
        return cls(
            (len(elements),),
            "float32" if numbers else "int64",
            tuple(float(each[0]) for each in numbers),
            tuple(float(each[1]) for each in numbers),
            parts=parts,
            starts=starts,
            whole=whole if any(whole) else (),
            leaves=leaves,
        )

    @property
    def discrete(self) -> bool:
        """Whether an action is a single choice."""
        return self.choices > 0

    @property
    def mixed(self) -> bool:
        """Whether an action has both numbers and choices."""
        return bool(self.low and self.parts)

    @property
    def kind(self) -> str:
        """One of "discrete", "multi-discrete", "continuous" and "mixed"."""
        if self.low:
            return "mixed" if self.parts else "continuous"
        return "discrete" if self.discrete else "multi-discrete"

    @property
    def size(self) -> int:
        """The number of continuous dimensions or, if there are none, of choices."""
        return len(self.low) or self.mask_size

    @property
    def counts(self) -> tuple[int, ...]:
        """How many values each choice has."""
        return (self.choices,) if self.discrete else self.parts

    @property
    def mask_size(self) -> int:
        """The length of an action mask: one flag for each value of each choice."""
        return self.choices or sum(self.parts)

    @property
    def encoded_size(self) -> int:
        """The length of what `encode` gives."""
        return len(self.low) + self.mask_size

    @property
    def layout(self) -> tuple[Any, ...]:
        """What two spaces share if a flat action of one fits the other, whatever its bounds."""
        return self.kind, self.size, self.parts, self.whole

    @cached_property
    def limits(self) -> tuple[np.ndarray, np.ndarray]:
        """The least and the greatest value in each column of a flat action."""
        counts = np.array(self.counts, float)
        return np.append(self.low, 0 * counts), np.append(self.high, counts - 1)

    @cached_property
    def is_whole(self) -> np.ndarray:
        """Which columns of a flat action hold integers."""
        return np.array([*(self.whole or [False] * len(self.low)), *[True] * len(self.counts)])

    @cached_property
    def columns(self) -> list[int]:
        """The columns of a flat action, in the order of the env's own elements."""
        own = [column for leaf in self.leaves for column in leaf.columns]
        return own or list(range(len(self.is_whole)))

    @cached_property
    def offsets(self) -> np.ndarray:
        """What is added to each column of a flat action to give the env's own value."""
        starts = (self.start,) if self.discrete else self.starts
        return np.array([0] * len(self.low) + list(starts), np.int64)

    def to_env(self, action: Array) -> Any:
        """Turn flat actions, or choices counted from 0, into what the env itself takes."""
        if self.leaves:
            return nest(list(zip(self.leaves, self.split(action), strict=True)))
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

    def split(self, action: Array) -> list[Any]:
        """Return the env's own array for each of the `leaves`, from flat actions."""
        action, arrays = action[..., None] if self.discrete else action, []
        for leaf, constants in zip(self.leaves, self._of_leaves, strict=True):
            is_tensor = isinstance(action, torch.Tensor)
            if is_tensor:
                constants = [torch.tensor(each, device=action.device) for each in constants]
            columns, least, most, offsets = constants
            own = action[..., columns]
            if self.low and not leaf.dtype.startswith("float"):
                own = own.round()
            if is_tensor:
                own = own.to(least.dtype).maximum(least).minimum(most) + offsets
                own = own.to(getattr(torch, leaf.dtype))
            else:
                own = np.minimum(np.maximum(own.astype(least.dtype), least), most) + offsets
                own = own.astype(leaf.dtype)
            own = own.reshape((*action.shape[:-1], *leaf.shape))
            arrays.append(own.item() if leaf.is_discrete and own.ndim == 0 else own)
        return arrays

    def from_env(self, action: Any) -> np.ndarray:
        """Turn the env's own action, or a batch of them, into the flat form."""
        arrays = [leaf.take(action) for leaf in self.leaves] or [action]
        flat: np.ndarray = self.from_arrays([np.asarray(each, float) for each in arrays])
        return flat

    def from_arrays(self, arrays: Sequence[Array]) -> Array:
        """Undo `split`. An action without leaves is one array."""
        first, dims = arrays[0], len(self.leaves[0].shape if self.leaves else self.shape)
        batch = first.shape[: max(first.ndim - dims, 0)]
        dtype = np.float32 if self.low else np.int64
        flat = self.from_row(join([copy_as(x.reshape(*batch, -1), dtype) for x in arrays], -1))
        return copy_as(flat[..., 0] if self.discrete else flat, dtype)

    def from_row(self, row: Array) -> Array:
        """Put the env's own values, [..., elements], into the columns of a flat action."""
        if row.shape[-1] != len(self.columns):
            raise ValueError(f"an action has {len(self.columns)} numbers, not {row.shape[-1]}")
        if self.leaves:
            row = row[..., beside(np.argsort(self.columns), row)]
        return row - beside(self.offsets, row) if self.offsets.any() else row

    def to_row(self, action: np.ndarray) -> np.ndarray:
        """Return flat actions with the env's own values and in its order, as a log has them."""
        own: np.ndarray = action + self.offsets.astype(action.dtype)
        return own[..., self.columns] if self.leaves and not self.discrete else own

    def flattened(self) -> Self:
        """Return the actions of an env that takes these in their flat form."""
        if not (self.mixed or self.whole):
            return replace(self, leaves=(), start=0, starts=(0,) * len(self.parts))
        leaf = Leaf(shape=self.shape, columns=tuple(range(len(self.columns))))
        return replace(self, leaves=(leaf,), starts=(0,) * len(self.parts))

    def encode(self, action: Array) -> Array:
        """Turn flat actions, [..., n], into [..., encoded_size], with each choice one-hot."""
        boxes, counts = len(self.low), self.counts
        ranges = enumerate((beside(np.arange(count), action) for count in counts), boxes)
        one_hots = [action[..., i : i + 1] == each for i, each in ranges]
        return join([action[..., :boxes], *one_hots] if boxes else one_hots, -1, np.float32)

    def distance(self, first: Array, second: Array, power: int = 1) -> Array:
        """Return the mean over the parts of how far two encoded actions are apart, to a power.

        That is a share of a box's range, which is 2 if it is open, and 1 for another choice.
        """
        widths = np.subtract(self.high, self.low)
        scales = np.full(self.encoded_size, 0.5)  # another choice differs in two places
        widths = np.where((widths > 0) & (widths < UNBOUNDED), widths, 2.0)
        scales[: len(widths)] = widths**-power
        scales /= len(self.columns)
        return (abs(first - second) ** power * beside(scales.astype(np.float32), first)).sum(-1)

    def side_by_side(self, count: int) -> Self:
        """Return `count` of this box as one, whose `to_env` need not broadcast the bounds."""
        return replace(
            self, shape=(count, *self.shape), low=self.low * count, high=self.high * count
        )

    def dead_ends(self, mask: np.ndarray) -> np.ndarray:
        """Mark, in a mask of shape [..., mask_size], all of each part that it allows nothing in."""
        sizes = self.counts
        allowed = np.logical_or.reduceat(mask, np.cumsum((0, *sizes[:-1])), axis=-1)
        return np.repeat(~allowed, sizes, axis=-1)

    def allows(self, mask: np.ndarray, action: np.ndarray) -> bool:
        """Tell whether a mask, [..., mask_size], allows all of the choices in a flat action."""
        action = (action[..., len(self.low) :] if self.low else action).round().astype(np.int64)
        index = action + np.cumsum((0, *self.parts[:-1])) if self.parts else action[..., None]
        return bool(np.take_along_axis(mask, index, -1).all())

    def random(self, generator: np.random.Generator, mask: np.ndarray | None = None) -> np.ndarray:
        """Draw a uniform action for `to_env`, within a range of 2 where a number has no bound.

        With a `mask` of shape [mask_size], it is one of those that are allowed.
        """
        chosen: Any = []
        if mask is not None:
            parts = np.split(mask, np.cumsum(self.parts[:-1], dtype=int))
            chosen = [generator.choice(np.flatnonzero(part)) for part in parts]
            chosen = chosen if self.parts else chosen[0]
        elif self.counts:
            chosen = generator.integers(self.choices or self.parts)
        if not self.low:
            return np.asarray(chosen)
        low = np.where(np.abs(self.low) <= UNBOUNDED, self.low, np.minimum(self.high, 1) - 2)
        high = np.where(np.abs(self.high) <= UNBOUNDED, self.high, low + 2)
        whole = self.is_whole[: len(low)]
        numbers = generator.uniform(low, high + whole)
        return np.append(np.where(whole, np.floor(numbers), numbers), chosen)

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

    @cached_property
    def _of_leaves(self) -> list[list[Any]]:
        """Each leaf's columns, with their limits and offsets in a type that holds them exactly."""
        found = []
        for leaf in self.leaves:
            columns = np.array(leaf.columns)
            own = [each[columns] for each in (*self.limits, self.offsets)]
            if leaf.dtype.startswith("float"):
                found.append([columns, *(each.astype(leaf.dtype) for each in own)])
            else:
                found.append([columns, *(x.clip(-_LARGEST, _LARGEST).astype(int) for x in own)])
        return found
