"""An env's observation and action spaces as plain data, so that a policy can carry them."""

import math
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from torchrl.data import Bounded, Categorical, Composite, MultiCategorical, TensorSpec, Unbounded


@dataclass(frozen=True)
class Feature:
    """One array inside a raw observation.

    Attributes:
        path: The keys and indices that lead to it. It is empty if the array is the observation.
        shape: Its shape in the raw observation.
        categories: If given, each element is one of that many integers, and is one-hot encoded.
        starts: The first of those integers, for each element.
        image: Whether it is kept as a uint8 image, and not put into the flat vector.
    """

    path: tuple[str | int, ...]
    shape: tuple[int, ...]
    categories: tuple[int, ...] = ()
    starts: tuple[int, ...] = ()
    image: bool = False

    @classmethod
    def of_array(cls, path: tuple[str | int, ...], shape: tuple[int, ...], dtype: Any) -> Self:
        """Describe an array. Bytes of at least 5 x 5, with or without channels, are an image."""
        grid = len(shape) in (2, 3) and min(cls(path, shape).image_shape[1:]) >= 5
        return cls(path, shape, image=grid and str(dtype).endswith("uint8"))

    @property
    def size(self) -> int:
        """The number of elements that it has in the flat vector."""
        return sum(self.categories) or math.prod(self.shape)

    @property
    def channels_last(self) -> bool:
        """Whether the raw image has the shape [height, width, channels]."""
        return len(self.shape) == 3 and self.shape[2] <= min(self.shape[0], 4)

    @property
    def image_shape(self) -> tuple[int, ...]:
        """The image's channels, height and width."""
        return (self.shape[2], *self.shape[:2]) if self.channels_last else (1, *self.shape)[-3:]

    def encode(self, observation: Any) -> np.ndarray:
        """Take it from a raw observation, as [*batch, size] or [*batch, *image_shape]."""
        for key in self.path:
            observation = observation[key]
        value = np.asarray(observation)
        if value.shape == self.shape and not (self.categories or self.image):
            return value.ravel()
        batch = value.shape[: max(value.ndim - len(self.shape), 0)]
        if value.shape != (*batch, *self.shape):
            if self.image or value.size != math.prod(self.shape):
                raise ValueError(f"{self.name} has shape {value.shape}, not {self.shape}")
            batch = ()
        if self.image:
            value = np.moveaxis(value, -1, -3) if self.channels_last else value
            return np.array(value, np.uint8, order="C").reshape(*batch, *self.image_shape)
        value = value.reshape(*batch, -1)
        if not self.categories:
            return value
        index = value - self.starts
        if not ((index >= 0) & (index < self.categories)).all():
            raise ValueError(f"{self.name} is {observation}, which is outside its space")
        hot = [index[..., i, None] == np.arange(n) for i, n in enumerate(self.categories)]
        return np.concatenate(hot, axis=-1)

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

    def to_env(self, action: np.ndarray) -> Any:
        """Turn flat actions, or choices counted from 0, into what the env itself takes."""
        if self.discrete:
            return (action.item() if action.ndim == 0 else action) + self.start
        if self.parts:
            own = (action + self.starts).astype(self.dtype)
        else:  # clipping in the env's dtype: a float32 bound can lie just outside a float64 one
            own = np.minimum(np.maximum(action.astype(self.dtype), self._low), self._high)
        return own.reshape((*action.shape[:-1], *self.shape))

    def random(self, generator: np.random.Generator) -> np.ndarray:
        """Draw a uniform action for `to_env`, within a range of 2 where the box has no bound."""
        if self.discrete or self.parts:
            return np.asarray(generator.integers(self.choices or self.parts))
        low = np.where(np.isfinite(self.low), self.low, np.minimum(self.high, 1) - 2)
        return np.asarray(
            generator.uniform(low, np.where(np.isfinite(self.high), self.high, low + 2))
        )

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

    @cached_property
    def vectors(self) -> list[list[Feature]]:
        """The features that are not images, as a list for each agent or for the only one."""
        flat = [feature for feature in self.features if not feature.image]
        return [[f for f in flat if f.path[0] == agent] for agent in self.agents] or [flat]

    @cached_property
    def images(self) -> dict[str, Feature]:
        """The features that are images, under their keys: `pixels`, `pixels_1` and so on."""
        found = [feature for feature in self.features if feature.image]
        return {f"pixels_{index}" if index else "pixels": f for index, f in enumerate(found)}

    @cached_property
    def observation_size(self) -> int:
        """The length of the flat vector. With several agents, it is that of the longest."""
        return max(sum(feature.size for feature in features) for features in self.vectors)

    @cached_property
    def keys(self) -> tuple[str, ...]:
        """The keys of the entries that a policy sees."""
        return (*["observation"] * (self.observation_size > 0), *self.images)

    @property
    def agent_shape(self) -> tuple[int, ...]:
        """The shape [agents], or an empty one if the env has no agents."""
        return (len(self.agents),) if self.agents else ()

    def encode(self, observation: Any) -> dict[str, np.ndarray]:
        """Turn a raw observation, or a batch, into the entries under `keys`, with single images."""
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
                old = np.concatenate([new] * self.frame_stack, axis=-3)
            stacks[key] = np.concatenate([old[..., new.shape[-3] :, :, :], new], axis=-3)
        return stacks

    def flatten(self, observation: Any) -> np.ndarray:
        """Return the flat float32 vector of a raw observation, with shape [*batch, size].

        With agents it is [agents, size], with zeros for a shorter or missing observation.
        """
        if not self.agents:
            features = self.vectors[0]
            if len(features) == 1:
                return features[0].encode(observation).astype(np.float32)
            parts = [feature.encode(observation) for feature in features]
            return np.concatenate(parts, axis=-1, dtype=np.float32)
        table = np.zeros((len(self.agents), self.observation_size), np.float32)
        for row, agent, features in zip(table, self.agents, self.vectors, strict=True):
            if agent in observation:
                own = np.concatenate([feature.encode(observation) for feature in features])
                row[: len(own)] = own
        return table

    def to_env(self, action: np.ndarray) -> Any:
        """Turn a policy's action into the env's own. With agents, that is a dict of them."""
        if not self.agents:
            return self.action.to_env(action)
        return {agent: self.action.to_env(action[i, ...]) for i, agent in enumerate(self.agents)}

    def random_action(self, generator: np.random.Generator) -> np.ndarray:
        """Draw a uniform action for `to_env`, with a row for each agent if there are any."""
        actions = [self.action.random(generator) for _ in self.agents or [None]]
        return np.stack(actions) if self.agents else actions[0]

    def feature_at(self, index: int) -> Feature:
        """Return the feature that holds element `index` of the flattened observation."""
        features = self.vectors[index // self.observation_size]
        ends = np.cumsum([feature.size for feature in features])
        return features[int(np.searchsorted(ends, index % self.observation_size, side="right"))]

    def observation_spec(self, batch: tuple[int, ...] = ()) -> Composite:
        """Return the spec of the entries under `keys`, for envs of the batch size `batch`."""
        spec = Composite(shape=batch)
        if self.observation_size:
            spec["observation"] = Unbounded((*batch, *self.agent_shape, self.observation_size))
        for key, feature in self.images.items():
            channels, *sides = feature.image_shape
            spec[key] = Bounded(
                0, 255, (*batch, channels * self.frame_stack, *sides), dtype=torch.uint8
            )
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
        return self.observation_spec(), self.action_spec()

    def to_json(self) -> dict[str, Any]:
        """Return the spaces as plain values, for `from_json`."""
        return asdict(self)

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Self:
        """Rebuild the spaces from what `to_json` returned."""

        def frozen(fields: dict[str, Any]) -> dict[str, Any]:
            return {k: tuple(v) if isinstance(v, list) else v for k, v in fields.items()}

        features = tuple(Feature(**frozen(feature)) for feature in data["features"])
        action = ActionSpace(**frozen(data["action"]))
        return cls(**{**frozen(data), "features": features, "action": action})
