"""An env's observation and action spaces as plain data, so that a policy can carry them."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from torchrl.data import (
    Binary,
    Bounded,
    Categorical,
    Composite,
    MultiCategorical,
    TensorSpec,
    Unbounded,
)

from tdrl.arrays import Array, as_array, beside, copy_as, join, on_host

MASK, PRIVILEGED = "action_mask", "privileged"
# They are stored only where they are used, so that other spaces are stored as they always were.
LARGEST_GRID = 16  # cells a side
_OPTIONAL = "axes", "privileged", "masks", "mask_source", "time_limit", "action_range"


@dataclass(frozen=True)
class Feature:
    """One array inside a raw observation.

    Attributes:
        path: The keys and indices that lead to it. It is empty if the array is the observation.
        shape: Its shape in the raw observation.
        categories: If given, each element is one of that many integers, and is one-hot encoded.
        starts: The first of those integers, for each element.
        image: Whether it is kept as a uint8 image, and not put into the flat vector.
        axes: For a stack of frames, the order of its axes that puts height and width last.
        is_coded: Whether it holds booleans or integers. That is neither stored nor compared.
    """

    path: tuple[str | int, ...]
    shape: tuple[int, ...]
    categories: tuple[int, ...] = ()
    starts: tuple[int, ...] = ()
    image: bool = False
    axes: tuple[int, ...] = ()
    is_coded: bool = field(default=False, compare=False, repr=False)

    @classmethod
    def of_array(cls, path: tuple[str | int, ...], shape: tuple[int, ...], dtype: Any) -> Self:
        """Describe an array. Bytes of at least 5 x 5, with channels or frames, are an image."""
        plain = cls(path, shape, is_coded="int" in str(dtype) or "bool" in str(dtype))
        if len(shape) not in (2, 3, 4) or not str(dtype).endswith("uint8"):
            return plain

        def likeness(axis: int) -> tuple[bool, int, int]:
            height, width = shape[axis : axis + 2]
            return height == width >= 5, min(height, width), axis

        axis = max(range(len(shape) - 1), key=likeness)  # that of the height
        if len(shape) == 4 or not (plain.channels_last or axis == len(shape) - 2):
            channels = [other for other in range(len(shape)) if other not in (axis, axis + 1)]
            image = cls(path, shape, image=True, axes=(*channels, axis, axis + 1))
        else:
            image = cls(path, shape, image=True)
        return image if min(image.image_shape[1:]) >= 5 else plain

    @property
    def size(self) -> int:
        """The number of elements that it has in the flat vector."""
        return sum(self.categories) or math.prod(self.shape)

    @property
    def channels_last(self) -> bool:
        """Whether the raw image has the shape [height, width, channels]."""
        return len(self.shape) == 3 and self.shape[2] <= min(self.shape[0], 4)

    @property
    def image_axes(self) -> tuple[int, ...]:
        """The raw image's axes, counted from its end, with height and width last."""
        usual = (2, 0, 1) if self.channels_last else range(len(self.shape))
        return tuple(axis - len(self.shape) for axis in self.axes or usual)

    @property
    def grid_axes(self) -> tuple[int, ...]:
        """For a small grid in the flat vector, the axes of its channels, height and width."""
        if self.image or self.categories or len(self.shape) != 3:
            return ()
        first, middle, last = self.shape
        channels_last = first == middle or (last <= first and middle != last)
        axes = (2, 0, 1) if channels_last else (0, 1, 2)
        return axes if all(5 <= self.shape[axis] <= LARGEST_GRID for axis in axes[1:]) else ()

    @cached_property
    def image_shape(self) -> tuple[int, ...]:
        """The image's channels, height and width. Stacked frames count as channels."""
        sizes = [self.shape[axis] for axis in self.image_axes]
        return (math.prod(sizes[:-2]), *sizes[-2:])

    def encode(self, observation: Any) -> Array:
        """Take it from a raw observation, as [*batch, size] or [*batch, *image_shape]."""
        for key in self.path:
            observation = observation[key]
        value: Array = observation if type(observation) is np.ndarray else as_array(observation)
        if value.shape == self.shape and not (self.categories or self.image):
            return value.ravel()
        batch = value.shape[: max(value.ndim - len(self.shape), 0)]
        if value.shape != (*batch, *self.shape):
            if self.image or math.prod(value.shape) != math.prod(self.shape):
                raise ValueError(f"{self.name} has shape {tuple(value.shape)}, not {self.shape}")
            batch = ()
        if self.image:
            on_cpu = isinstance(value, np.ndarray)
            is_float = value.dtype.kind == "f" if on_cpu else value.is_floating_point()
            if is_float and 0 < value.max() <= 1:
                raise ValueError(
                    f"{self.name} holds floats from 0 to 1, but its space says uint8, so it would "
                    "be black. Multiply it by 255, and give it as uint8"
                )
            axes = *range(len(batch)), *self.image_axes
            value = value.transpose(axes) if on_cpu else value.permute(axes)
            return copy_as(value, np.uint8).reshape(*batch, *self.image_shape)
        value = value.reshape(*batch, -1)
        if not self.categories:
            return value
        index = value - beside(self.starts, value)
        if not ((index >= 0) & (index < beside(self.categories, value))).all():
            raise ValueError(f"{self.name} is {observation}, which is outside its space")
        ranges = (beside(np.arange(count), value) for count in self.categories)
        return join([index[..., i, None] == each for i, each in enumerate(ranges)], -1)

    @property
    def name(self) -> str:
        """How messages refer to it, such as `observation['velocity']`."""
        return "observation" + "".join(f"[{key!r}]" for key in self.path)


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


@dataclass(frozen=True)
class Spaces:
    """How raw observations become a flat float32 vector and images, and what the actions are.

    Every env from `make_env` has them as `env.spaces`, and networks are built from their `specs()`.
    """

    features: tuple[Feature, ...]
    action: ActionSpace
    costs: int = 0
    """How many costs each step has beside its reward."""
    agents: tuple[str | int, ...] = ()
    """If there are any, each feature's path starts with its agent. All have the same actions."""
    frame_stack: int = 1
    """How many of the latest images are joined along their channels."""
    privileged: tuple[Feature, ...] = ()
    """What only critics see. They make up the flat entry `privileged`."""
    masks: tuple[Feature, ...] = ()
    """They make up the entry `action_mask`, which is true for each choice that is allowed."""
    mask_source: str = ""
    """Where the env gives its masks: in the "observation", in "info" or by a "method"."""
    time_limit: int | None = field(default=None, compare=False, repr=False)
    """The env's own limit on an episode's frames, if known. It is neither stored nor compared."""
    action_range: ActionSpace | None = field(default=None, compare=False, repr=False)
    """The box that networks act in, if not the env's. It is stored only among their weights."""

    def by_agent(self, features: Sequence[Feature]) -> list[list[Feature]]:
        """Return features as a list for each agent, or for the only one."""
        return [[f for f in features if f.path[0] == a] for a in self.agents] or [list(features)]

    @cached_property
    def vectors(self) -> list[list[Feature]]:
        """The features that are not images, as a list for each agent or for the only one."""
        return self.by_agent([feature for feature in self.features if not feature.image])

    @cached_property
    def images(self) -> dict[str, Feature]:
        """The features that are images, under their keys: `pixels`, `pixels_1` and so on."""
        found = [feature for feature in self.features if feature.image]
        return {f"pixels_{index}" if index else "pixels": f for index, f in enumerate(found)}

    @cached_property
    def grids(self) -> list[Feature]:
        """The features of the flat vector that are shaped like small grids; none with agents."""
        return [] if self.agents else [feature for feature in self.features if feature.grid_axes]

    @cached_property
    def observation_size(self) -> int:
        """The length of the flat vector. With several agents, it is that of the longest."""
        return _longest(self.vectors)

    @cached_property
    def privileged_size(self) -> int:
        """The length of the entry `privileged`, or 0."""
        return _longest(self.by_agent(self.privileged))

    @cached_property
    def seen_keys(self) -> tuple[str, ...]:
        """The keys of the entries that an actor's network sees."""
        return ("observation", *self.images) if self.observation_size else tuple(self.images)

    @cached_property
    def keys(self) -> tuple[str, ...]:
        """The keys of the entries that a policy needs: those that it sees, and any mask."""
        return (*self.seen_keys, MASK) if self.masks else self.seen_keys

    @cached_property
    def extra_keys(self) -> tuple[str, ...]:
        """Those of `privileged` and `action_mask` that there are."""
        entries = {PRIVILEGED: self.privileged, MASK: self.masks}
        return tuple(key for key, features in entries.items() if features)

    @property
    def agent_shape(self) -> tuple[int, ...]:
        """The shape [agents], or an empty one if the env has no agents."""
        return (len(self.agents),) if self.agents else ()

    def encode(self, observation: Any) -> dict[str, np.ndarray]:
        """Turn a raw observation, or a batch, into all entries that it holds.

        Those that come from tensors on a GPU stay there, except for a mask.
        """
        entries = self.encode_seen(observation)
        if self.privileged:
            entries[PRIVILEGED] = self.flatten(observation, self.privileged)
        if self.mask_source == "observation":
            entries[MASK] = on_host(self.flatten(observation, self.masks) != 0)
        return entries

    def encode_mask(self, mask: Any) -> np.ndarray:
        """Turn a mask that is given beside the observation into booleans, [*batch, choices].

        It may be flat, or have an array for each part of the action. With agents it is a dict of
        masks. None allows everything.
        """
        size, parts = self.action.size, self.action.parts
        if self.agents and (mask is None or isinstance(mask, dict)):
            single = replace(self, agents=())
            return np.stack([single.encode_mask((mask or {}).get(a)) for a in self.agents])
        if mask is None:
            return np.ones(size, bool)
        if parts and len(mask) == len(parts) and tuple(map(np.size, mask)) == parts:
            mask = np.concatenate([np.ravel(part) for part in mask])
        flags: np.ndarray = np.asarray(mask) != 0
        if flags.shape[-1:] != (size,):
            raise ValueError(f"the {MASK} has shape {flags.shape}, and there are {size} choices")
        return flags

    def encode_seen(self, observation: Any) -> dict[str, np.ndarray]:
        """Turn a raw observation, or a batch, into the entries of `seen_keys`, without stacking."""
        entries = {"observation": self.flatten(observation)} if self.observation_size else {}
        for key, feature in self.images.items():
            entries[key] = feature.encode(observation)
        return entries

    def stack(
        self, entries: dict[str, np.ndarray], before: dict[str, np.ndarray]
    ) -> dict[str, np.ndarray]:
        """Join the images of `entries` to the stacks `before`. An episode's first is repeated."""
        stacks = {}
        for key in self.images if self.frame_stack > 1 else ():
            new, old = entries[key], before.get(key)
            if old is None or old.shape[:-3] != new.shape[:-3]:
                old = join([new] * self.frame_stack, -3)
            stacks[key] = join([old[..., new.shape[-3] :, :, :], new], -3)
        return stacks

    def flatten(self, observation: Any, chosen: Sequence[Feature] = ()) -> Array:
        """Return the flat float32 vector of a raw observation, with shape [*batch, size].

        With agents it is [agents, size], with zeros for a shorter or missing observation. It
        holds the features `chosen`, or else those that the policy sees.
        """
        vectors = self.by_agent(chosen) if chosen else self.vectors
        if not self.agents:
            features = vectors[0]
            if len(features) == 1:
                return copy_as(features[0].encode(observation), np.float32)
            return join([feature.encode(observation) for feature in features], -1, np.float32)
        size = _longest(vectors) if chosen else self.observation_size
        table = np.zeros((len(self.agents), size), np.float32)
        for row, agent, features in zip(table, self.agents, vectors, strict=True):
            if features and agent in observation:
                own = np.concatenate([feature.encode(observation) for feature in features])
                row[: len(own)] = own
        return table

    def to_env(self, action: np.ndarray) -> Any:
        """Turn a policy's action into the env's own. With agents, that is a dict of them."""
        if not self.agents:
            return self.action.to_env(action)
        return {agent: self.action.to_env(action[i, ...]) for i, agent in enumerate(self.agents)}

    def random_action(
        self, generator: np.random.Generator, mask: np.ndarray | None = None
    ) -> np.ndarray:
        """Draw a uniform action for `to_env` that `mask` allows, with a row for each agent."""
        if not self.agents:
            return self.action.random(generator, mask)
        rows = [None] * len(self.agents) if mask is None else mask
        return np.stack([self.action.random(generator, row) for row in rows])

    def feature_at(self, index: int) -> Feature:
        """Return the feature that holds element `index` of the flattened observation."""
        features = self.vectors[index // self.observation_size]
        ends = np.cumsum([feature.size for feature in features])
        return features[int(np.searchsorted(ends, index % self.observation_size, side="right"))]

    def observation_spec(self, batch: tuple[int, ...] = ()) -> Composite:
        """Return the spec of the entries, for envs of the batch size `batch`."""
        spec = Composite(shape=batch)
        if self.observation_size:
            spec["observation"] = Unbounded((*batch, *self.agent_shape, self.observation_size))
        for key, feature in self.images.items():
            channels, *sides = feature.image_shape
            spec[key] = Bounded(
                0, 255, (*batch, channels * self.frame_stack, *sides), dtype=torch.uint8
            )
        rows = (*batch, *self.agent_shape)
        if self.privileged:
            spec[PRIVILEGED] = Unbounded((*rows, self.privileged_size))
        if self.masks:
            spec[MASK] = Binary(shape=(*rows, self.action.size), dtype=torch.bool)
        return spec

    def action_spec(self, batch: tuple[int, ...] = ()) -> TensorSpec:
        """Return the spec of a policy's actions, for envs of the batch size `batch`."""
        batch, action = (*batch, *self.agent_shape), self.action
        if action.discrete:
            return Categorical(action.choices, batch)
        if action.parts:
            return MultiCategorical(list(action.parts), (*batch, len(action.parts)))
        shape = (*batch, action.size)
        low, high = torch.tensor(action.low), torch.tensor(action.high)
        return Bounded(low.expand(shape).clone(), high.expand(shape).clone(), shape)

    def specs(self) -> tuple[Composite, TensorSpec]:
        """Return one env's observation and action specs, a network's first two arguments."""
        acting = replace(self, action=self.action_range or self.action)
        return self.observation_spec(), acting.action_spec()

    def to_json(self) -> dict[str, Any]:
        """Return the spaces as plain values, for `from_json`."""
        return asdict(
            replace(self, time_limit=None, action_range=None), dict_factory=_without_unused
        )

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Self:
        """Rebuild the spaces from what `to_json` returned."""

        def frozen(fields: dict[str, Any]) -> dict[str, Any]:
            return {k: tuple(v) if isinstance(v, list) else v for k, v in fields.items()}

        lists = {"features": data["features"]} | {k: data.get(k, ()) for k in (PRIVILEGED, "masks")}
        features = {k: tuple(Feature(**frozen(one)) for one in own) for k, own in lists.items()}
        return cls(**{**frozen(data), **features, "action": ActionSpace(**frozen(data["action"]))})


def _longest(vectors: list[list[Feature]]) -> int:
    return max(sum(feature.size for feature in features) for features in vectors)


def _without_unused(fields: list[tuple[str, Any]]) -> dict[str, Any]:
    kept = ((name, value) for name, value in fields if value or name not in _OPTIONAL)
    return {name: value for name, value in kept if name != "is_coded"}
