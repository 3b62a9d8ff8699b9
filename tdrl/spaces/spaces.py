"""All that an env observes and takes, and the specs that follow from it."""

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

from tdrl.arrays import Array, copy_as, join, on_host
from tdrl.errors import EnvError
from tdrl.spaces.actions import ActionSpace
from tdrl.spaces.features import Feature
from tdrl.spaces.history import History
from tdrl.spaces.leaves import Leaf

MASK, PRIVILEGED, CONTROLLER_ACTION = "action_mask", "privileged", "controller_action"
# They are stored only where they are used, so that other spaces are stored as they always were.
_OPTIONAL = {"axes", "privileged", "masks", "mask_source", "time_limit", "action_range", "past"}
_OPTIONAL |= {"corrected", "held", "whole", "leaves"}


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
    past: tuple[int, ...] = ()
    """With a `history`, how many observations and how many actions it holds."""
    time_limit: int | None = field(default=None, compare=False, repr=False)
    """The env's own limit on an episode's frames, if known. It is neither stored nor compared."""
    is_endless: bool = field(default=False, compare=False, repr=False)
    """Whether the env declares that it never terminates. It is neither stored nor compared."""
    action_range: ActionSpace | None = field(default=None, compare=False, repr=False)
    """The box that networks act in, if not the env's. It is stored only among their weights."""
    corrected: ActionSpace | None = None
    """The env's own box, if `action` is added to a controller's action: the last feature."""
    held: int = field(default=0, compare=False)
    """The frames for which such a correction is held, while the controller acts at each."""

    @cached_property
    def uncorrected(self) -> "Spaces":
        """The spaces of one step of the env itself, without any controller."""
        if self.corrected is None:
            return self
        own: dict[str, Any] = {"features": self.features[:-1], "action": self.corrected}
        return replace(self.unstacked, corrected=None, held=0, action_range=None, **own)

    def with_controller_action(
        self, entries: dict[str, Array], action: np.ndarray
    ) -> dict[str, Array]:
        """Return the env's own entries, with a controller's flat action after the vector."""
        seen = [entries["observation"]] if "observation" in entries else []
        return entries | {"observation": np.concatenate([*seen, action], -1, dtype=np.float32)}

    @property
    def network_action(self) -> ActionSpace:
        """The actions that networks choose among: those of `action_range`, or else all."""
        return self.action_range or self.action

    def batch_shape(self, entries: Any) -> Any:
        """Return the shape of a batch of entries, without any agents."""
        own = 1 + len(self.agent_shape) if self.observation_size else 3
        return entries[self.keys[0]].shape[:-own]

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
    def history(self) -> History | None:
        """How the flat vector holds earlier observations and actions, if it does."""
        return History(_longest(self.vectors), self.action, *self.past) if self.past else None

    @cached_property
    def observation_size(self) -> int:
        """The length of the flat vector, with any history. With agents, it is the longest's."""
        return self.history.size if self.history else _longest(self.vectors)

    @cached_property
    def unstacked(self) -> Self:
        """The spaces of one step, as a simulator gives it and a buffer stores it."""
        return replace(self, frame_stack=1, past=())

    @cached_property
    def stacked_keys(self) -> tuple[str, ...]:
        """The keys of the entries that hold earlier steps too."""
        images = tuple(self.images) if self.frame_stack > 1 else ()
        return ("observation", *images) if self.past else images

    def with_history(self, length: int, last_action: bool = False) -> Self:
        """Return spaces whose vector has `length` observations, and the actions between them.

        With `last_action`, it has the latest action even if `length` is 1.
        """
        actions = max(length - 1, int(last_action))
        if actions and not _longest(self.vectors):
            raise EnvError(
                "--history and --smoothness need an observation with a vector, and this env shows "
                "only images. Leave them out: --frame-stack N shows the last N images."
            )
        return replace(self, past=(length, actions) if actions else ())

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
        size, parts = self.action.mask_size, self.action.parts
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
        self, entries: dict[str, Array], before: dict[str, Array], action: Array = None
    ) -> dict[str, Array]:
        """Return the entries of `stacked_keys`, after `action` has led from `before` to `entries`.

        `before` is empty at the start of an episode.
        """
        stacks = {}
        for key in self.stacked_keys:
            new, old = entries[key], before.get(key)
            if key == "observation" and (history := self.history):
                stacks[key] = history.begin(new) if old is None else history.push(old, action, new)
            elif old is None:
                stacks[key] = join([new] * self.frame_stack, -3)
            else:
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
        table = np.zeros((len(self.agents), _longest(vectors)), np.float32)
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
            spec[MASK] = Binary(shape=(*rows, self.action.mask_size), dtype=torch.bool)
        return spec

    def action_spec(self, batch: tuple[int, ...] = ()) -> TensorSpec:
        """Return the spec of a policy's actions, for envs of the batch size `batch`."""
        batch, action = (*batch, *self.agent_shape), self.action
        if action.discrete:
            return Categorical(action.choices, batch)
        if not action.low:
            return MultiCategorical(list(action.parts), (*batch, len(action.parts)))
        low, high = (torch.tensor(limit, dtype=torch.float32) for limit in action.limits)
        shape = (*batch, len(low))
        return Bounded(low.expand(shape).clone(), high.expand(shape).clone(), shape)

    def specs(self) -> tuple[Composite, TensorSpec]:
        """Return one env's observation and action specs, a network's first two arguments.

        No spec of TorchRL's can say that some columns of a box are integers or choices. So where
        there are such, the action spec has the `ActionSpace` as its attribute `actions`.
        """
        action = self.network_action
        spec = replace(self, action=action).action_spec()
        if action.mixed or action.whole:
            spec.actions = action
        return self.observation_spec(), spec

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
        actions = {}
        for key in data.keys() & {"action", "corrected"}:
            leaves = tuple(Leaf(**frozen(one)) for one in data[key].get("leaves", ()))
            actions[key] = replace(ActionSpace(**frozen(data[key])), leaves=leaves)
        return cls(**{**frozen(data), **features, **actions})


def _longest(vectors: list[list[Feature]]) -> int:
    return max(sum(feature.size for feature in features) for features in vectors)


def _without_unused(fields: list[tuple[str, Any]]) -> dict[str, Any]:
    kept = ((name, value) for name, value in fields if value or name not in _OPTIONAL)
    return {name: value for name, value in kept if name not in ("is_coded", "is_endless")}
