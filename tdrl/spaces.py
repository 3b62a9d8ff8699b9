"""An env's observation and action spaces as plain data, so that a policy can carry them."""

import math
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from torchrl.data import Bounded, Categorical, Composite, TensorSpec, Unbounded


@dataclass(frozen=True)
class Feature:
    """One array inside a raw observation. With `categories`, its elements are one-hot encoded."""

    path: tuple[str | int, ...]
    shape: tuple[int, ...]
    categories: tuple[int, ...] = ()
    starts: tuple[int, ...] = ()

    @property
    def size(self) -> int:
        return sum(self.categories) or math.prod(self.shape)

    def encode(self, observation: Any) -> np.ndarray:
        """[..., size], where ... is any batch shape that the observation has."""
        for key in self.path:
            observation = observation[key]
        value = np.asarray(observation)
        if value.shape == self.shape and not self.categories:
            return value.ravel()
        batch = value.shape[: max(value.ndim - len(self.shape), 0)]
        if value.shape != (*batch, *self.shape):
            if value.size != math.prod(self.shape):
                raise ValueError(f"{self.name} has shape {value.shape}, not {self.shape}")
            batch = ()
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
        return "observation" + "".join(f"[{key!r}]" for key in self.path)


@dataclass(frozen=True)
class ActionSpace:
    """A box from `low` to `high` (flattened), or `choices` integers counted from `start`."""

    shape: tuple[int, ...]
    dtype: str
    low: tuple[float, ...] = ()
    high: tuple[float, ...] = ()
    choices: int = 0
    start: int = 0

    @property
    def discrete(self) -> bool:
        return self.choices > 0

    @property
    def size(self) -> int:
        """The number of choices, or of continuous dimensions."""
        return self.choices or len(self.low)

    def to_env(self, action: np.ndarray) -> Any:
        """A flat action, or a choice counted from 0, as the env itself takes it."""
        if self.discrete:
            return (action.item() if action.ndim == 0 else action) + self.start
        # Clipping in the env's dtype: a float32 bound can lie just outside a float64 one.
        clipped = np.minimum(np.maximum(action.astype(self.dtype), self._low), self._high)
        return clipped.reshape((*action.shape[:-1], *self.shape))

    def random(self, generator: np.random.Generator) -> np.ndarray:
        """A uniform action for `to_env`; within [-1, 1] where the box has no bound."""
        if self.discrete:
            return np.asarray(generator.integers(self.choices))
        bounds = np.nan_to_num([self.low, self.high], posinf=1, neginf=-1)
        return np.asarray(generator.uniform(*bounds))

    @cached_property
    def _low(self) -> np.ndarray:
        return np.array(self.low, self.dtype)

    @cached_property
    def _high(self) -> np.ndarray:
        return np.array(self.high, self.dtype)


@dataclass(frozen=True)
class Spaces:
    """How raw observations become flat float32 vectors, and what the actions are."""

    features: tuple[Feature, ...]
    action: ActionSpace
    costs: int = 0
    """How many costs each step has beside its reward."""

    @property
    def observation_size(self) -> int:
        return sum(feature.size for feature in self.features)

    def flatten(self, observation: Any) -> np.ndarray:
        parts = [feature.encode(observation) for feature in self.features]
        return np.concatenate(parts, axis=-1, dtype=np.float32)

    def feature_at(self, index: int) -> Feature:
        """The feature that holds element `index` of the flat observation."""
        ends = np.cumsum([feature.size for feature in self.features])
        return self.features[int(np.searchsorted(ends, index, side="right"))]

    def observation_spec(self, batch: tuple[int, ...] = ()) -> Composite:
        return Composite(observation=Unbounded((*batch, self.observation_size)), shape=batch)

    def action_spec(self, batch: tuple[int, ...] = ()) -> TensorSpec:
        if self.action.discrete:
            return Categorical(self.action.choices, batch)
        shape = (*batch, self.action.size)
        low, high = torch.tensor(self.action.low), torch.tensor(self.action.high)
        return Bounded(low.expand(shape).clone(), high.expand(shape).clone(), shape)

    def specs(self) -> tuple[Composite, TensorSpec]:
        """The first two arguments of a network."""
        return self.observation_spec(), self.action_spec()

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Self:
        def frozen(fields: dict[str, Any]) -> dict[str, Any]:
            return {k: tuple(v) if isinstance(v, list) else v for k, v in fields.items()}

        features = tuple(Feature(**frozen(feature)) for feature in data["features"])
        return cls(features, ActionSpace(**frozen(data["action"])), data.get("costs", 0))
