"""From an env's entries to the one vector of features that actors and critics take."""

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn

from tdrl.errors import TdrlError
from tdrl.functional.returns import now_and_next
from tdrl.modules.networks.agents import by_agent
from tdrl.modules.networks.extras import join_extras, joined
from tdrl.modules.networks.images import Brightness, image_network, random_shift
from tdrl.modules.networks.layers import evaluating
from tdrl.modules.networks.memory import Memory
from tdrl.spaces import LARGEST_GRID, Feature, Spaces


class Encoder(nn.Module):
    """Turns an env's entries into one vector of features.

    Images pass a convolutional network, agents get their number, and memory comes last.

    Args:
        recurrent: "gru" or "lstm" adds a memory of `memory_size` units.
        own: A module that takes the place of the convolutions. It gets the env's one entry as a
            tensor with one batch dimension, or several as a dict. Images are floats from
            -0.5 to 0.5.
        convolve_grids: Whether each small grid in the flat vector passes a convolution too.
    """

    def __init__(
        self,
        spaces: Spaces,
        recurrent: str | None = None,
        memory_size: int = 64,
        own: nn.Module | None = None,
        convolve_grids: bool = False,
    ) -> None:
        super().__init__()
        self.settings: dict[str, Any] = {"recurrent": recurrent, "memory_size": memory_size}
        self.spaces, self.own = spaces, own
        specs = spaces.observation_spec()
        images = {key: image_network(*specs[key].shape) for key in spaces.images if own is None}
        self.images = nn.ModuleDict(images)
        self.brightness: Any = nn.ModuleDict({key: Brightness(specs[key].shape) for key in images})
        self.grids = nn.ModuleDict()
        if convolve_grids and own is None:
            self.settings["convolve_grids"] = True
            for index, feature in enumerate(spaces.vectors[0]):
                if feature in spaces.grids:
                    channels, height, width = (feature.shape[axis] for axis in feature.grid_axes)
                    self.grids[str(index)] = image_network(channels, height, width, LARGEST_GRID)
        self.size = self._measure(specs.zero([2]))
        self.memory = Memory(recurrent, self.size, memory_size) if recurrent else None
        self.size += memory_size if recurrent else 0

    @property
    def output_spaces(self) -> Spaces:
        """The spaces that the networks after the encoder are built for."""
        spaces = self.spaces
        sizes = {"features": self.size, "privileged": spaces.privileged_size}
        sizes["masks"] = spaces.action.mask_size if spaces.masks else 0
        flat: dict[str, Any] = {k: (Feature((), (n,)),) if n else () for k, n in sizes.items()}
        return replace(spaces, **flat, agents=()).unstacked

    def forward(self, entries: Mapping[str, Tensor], shift: int = 0) -> Tensor:
        """Return the features before memory, [..., features]. `shift` augments the images."""
        first = entries[self.spaces.keys[0]]
        batch = first.shape[: -1 if self.spaces.observation_size else -3]
        rows = {
            key: entries[key].reshape(-1, *entries[key].shape[len(batch) :])
            for key in self.spaces.seen_keys
        }
        for key in self.spaces.images:
            images = random_shift(rows[key], shift) if shift else rows[key]
            rows[key] = self.brightness[key](images) if self.own is None else images / 255 - 0.5
        if isinstance(self.own, TensorDictModuleBase):
            named = rows if len(rows) > 1 else dict.fromkeys(self.own.in_keys, *rows.values())
            count = next(iter(rows.values())).shape[:1]
            x = self.own(TensorDict(named, count))[self.own.out_keys[-1]]
        elif self.own is not None:
            x = self.own(rows if len(rows) > 1 else next(iter(rows.values())))
        else:
            if self.grids:
                rows["observation"] = self._with_grids_convolved(rows["observation"])
            x = torch.cat(
                [self.images[k](v) if k in self.images else v for k, v in rows.items()], -1
            )
        features: Tensor = x.reshape(*batch, x.shape[-1])
        if self.spaces.agents:
            numbers = torch.eye(batch[-1], device=x.device).expand(*batch, -1)
            return torch.cat([numbers, features], dim=-1)
        return features

    def transitions(
        self, batch: TensorDictBase, shift: int = 0, burn_in: int = 0
    ) -> TensorDictBase:
        """Return replayed steps as flat rows, with features as their observations.

        Rows that must not count are replaced by others, so that no loss has to know about them.
        The arguments are those of `Policy.prepare`.
        """
        state = None
        if self.memory is not None and burn_in:
            earlier, batch = batch[:, :burn_in], batch[:, burn_in:]
            with torch.no_grad():
                state = self.memory.unroll(self(earlier, shift), earlier["is_init"])[1][:, -1]
        x = self(batch, shift)
        with torch.no_grad():
            following = self(batch["next"], shift)
        batch = batch.exclude(*self.spaces.images, *(("next", key) for key in self.spaces.images))
        batch = batch.copy()
        if self.memory is not None:
            x, states = self.memory.unroll(x, batch["is_init"], state)
            if (steps := batch.get("steps_to_next_obs", None)) is not None:
                # An n-step row's next observation follows the state of n - 1 steps later.
                last = torch.arange(x.shape[1], device=x.device)[:, None] + steps - 1
                batch["mask"] = batch["mask"] & (last[..., 0] < x.shape[1])
                states = states.gather(1, last.clamp(max=x.shape[1] - 1).expand_as(states))
            following = self.memory(following, states)[0].detach()
        batch = batch.set("observation", x).set(("next", "observation"), following)
        batch = join_extras(batch, self.spaces.extra_keys)
        if self.spaces.agents:
            batch = by_agent(batch, len(self.spaces.agents))
        return _without_masked_rows(batch.reshape(-1)) if "mask" in batch else batch

    @torch.no_grad()
    def rollout(
        self, steps: TensorDictBase, call: Callable[..., Sequence[Tensor]] = operator.call
    ) -> TensorDictBase:
        """Return collected steps with features as observations, from the states that they had.

        `call(function, *rows)` returns the outputs of a function of flat rows.
        """
        if self.spaces.images or self.grids:
            before, after = (
                [each[key] for key in self.spaces.seen_keys] for each in (steps, steps["next"])
            )
            x, following = now_and_next(
                lambda *rows: call(self._of_rows, *rows)[0], before, after, steps.ndim
            )
        else:
            x, following = self(steps), self(steps["next"])
        if self.memory is not None:
            batch, state = x.shape[:-1], steps["recurrent_state"].flatten(0, -2)
            x, state = call(self.memory, x.flatten(0, -2), state)
            following = call(self.memory, following.flatten(0, -2), state)[0]
            x, following = x.unflatten(0, batch), following.unflatten(0, batch)
        steps = steps.copy().set("observation", x).set(("next", "observation"), following)
        steps = join_extras(steps, self.spaces.extra_keys)
        return by_agent(steps, len(self.spaces.agents)) if self.spaces.agents else steps

    def minibatch(self, rows: TensorDictBase) -> TensorDictBase:
        """Return an on-policy loss's input, which is flat unless there are agents.

        With memory, `rows` are sequences of shape [batch, time].
        """
        x = self(rows)
        if self.memory is not None:
            x = self.memory.unroll(x, rows["is_init"], rows["recurrent_state"][:, 0])[0]
        x = joined(x, rows, self.spaces.extra_keys)
        rows = rows.select("sample", "action_log_prob", "advantage", "value_target")
        rows.set("observation", x).batch_size = x.shape[:-1]
        return rows if self.spaces.agents else rows.reshape(-1)

    def _with_grids_convolved(self, vectors: Tensor) -> Tensor:
        features = self.spaces.vectors[0]
        sizes = [feature.size for feature in features]
        earlier = [vectors.shape[-1] - sum(sizes)] if self.spaces.history else []
        parts = list(vectors.split(sizes + earlier, -1))
        for name, network in self.grids.items():
            grid = features[index := int(name)]
            cells = parts[index].unflatten(-1, grid.shape)
            parts[index] = network(cells.permute(0, *(axis + 1 for axis in grid.grid_axes)))
        return torch.cat(parts, -1)

    def _of_rows(self, *entries: Tensor) -> tuple[Tensor]:
        return (self(dict(zip(self.spaces.seen_keys, entries, strict=True))),)

    def _measure(self, example: Any) -> int:
        try:
            with evaluating(self):
                return int(self(example).shape[-1])
        except (RuntimeError, TypeError, AttributeError, KeyError, ValueError) as error:
            shapes = {key: list(value.shape) for key, value in example.items()}
            raise TdrlError(
                f"The encoder must turn {shapes} into [2, features]: {error}"
            ) from error


def _without_masked_rows(rows: TensorDictBase) -> TensorDictBase:
    """The valid rows, over and over. A sort and a remainder of tensors would not compile."""
    mask = rows["mask"]
    count, places = mask.sum().clamp(min=1), torch.arange(len(mask), device=mask.device)
    ranks = (mask.long().cumsum(0) - 1).masked_fill(~mask, len(mask))
    valid = places.new_zeros(len(mask) + 1).scatter(0, ranks, places)
    return rows[valid[places - (places / count).long() * count]]
