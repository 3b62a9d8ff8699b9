"""What networks read off an env's specs, batched or not, and the range that they act in."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn
from torchrl.data import Categorical, Composite, MultiCategorical, OneHot, TensorSpec

from tdrl.errors import TdrlError
from tdrl.spaces import PRIVILEGED, UNBOUNDED, Spaces


def observation_size(spec: Composite | TensorSpec) -> int:
    """Return the last dimension of a spec, or of its entry "observation"."""
    return int((spec["observation"] if isinstance(spec, Composite) else spec).shape[-1])


def critic_inputs(spec: Composite | TensorSpec) -> int:
    """Return the number of features that a critic sees, with any entry "privileged"."""
    hidden = spec.get(PRIVILEGED, None) if isinstance(spec, Composite) else None
    return observation_size(spec) + (0 if hidden is None else int(hidden.shape[-1]))


def is_choice(spec: TensorSpec) -> bool:
    """Tell whether an action spec is of discrete choices."""
    return isinstance(spec, Categorical | OneHot)


def choice_counts(spec: TensorSpec) -> tuple[int, ...]:
    """Return how many values each choice has, if an action has several or also has numbers."""
    if isinstance(spec, MultiCategorical):
        return tuple(spec.nvec.reshape(-1, spec.shape[-1])[0].tolist())
    return spec.actions.parts if hasattr(spec, "actions") else ()


def action_inputs(spec: TensorSpec) -> int:
    """Return how much of an action a critic takes: numbers, and several choices as one-hot."""
    if counts := choice_counts(spec):
        return int(spec.shape[-1]) - len(counts) + sum(counts)
    return 0 if is_choice(spec) else int(spec.shape[-1])


def with_action_range(spaces: Spaces, low: Sequence[float], high: Sequence[float]) -> Spaces:
    """Return spaces whose networks act between `low` and `high`, where these are not empty.

    Each is one number, or one for each action.
    """
    if not low and not high:
        return spaces
    action = spaces.action
    if not action.low:
        raise TdrlError("--action-low and --action-high are for continuous actions.")
    if {len(low), len(high)} - {0, 1, action.size}:
        raise TdrlError(
            f"--action-low and --action-high take one number, or one for each of the env's "
            f"{action.size} {'actions that are no choices' if action.parts else 'actions'}."
        )
    given = (low or action.low, high or action.high)
    lows, highs = (np.broadcast_to(np.array(bound, np.float32), action.size) for bound in given)
    least, most = np.array([action.low, action.high], np.float32)
    is_inside = (lows >= least) & (highs <= most)
    if not (is_inside & (lows < highs)).all():
        raise TdrlError(
            "--action-low must be below --action-high, and both must be within the env's bounds, "
            f"{list(action.low)} and {list(action.high)}."
        )
    return _acting_in(spaces, lows, highs)


def with_stored_range(spaces: Spaces) -> Spaces:
    """Return spaces for networks whose weights, and with them their range, are yet to be loaded.

    An open bound is closed at a width of 2, as it was before a range had to be given.
    """
    low, high = np.array(spaces.action.low), np.array(spaces.action.high)
    no_low, no_high = low < -UNBOUNDED, high > UNBOUNDED
    if spaces.action_range or not (no_low | no_high).any():
        return spaces
    low = np.where(no_low, np.where(no_high, -1, high - 2), low)
    return _acting_in(spaces, low, np.where(no_high, low + 2, high))


def _acting_in(spaces: Spaces, low: np.ndarray, high: np.ndarray) -> Spaces:
    box = replace(spaces.action, low=tuple(low.tolist()), high=tuple(high.tolist()))
    return replace(spaces, action_range=box)


class ActionBounds(nn.Module):
    """Maps between the env's action box and [-1, 1], where networks, noise and entropy live.

    Integers are rounded, and each has an equal share of [-1, 1], the first and the last too.
    """

    takes_choices = False
    whole: Tensor | None
    low: Tensor
    high: Tensor
    center: Tensor
    radius: Tensor

    def __init__(self, spec: TensorSpec) -> None:
        super().__init__()
        counts = choice_counts(spec)
        if (is_choice(spec) or counts) and not self.takes_choices:
            found, able = ("discrete", "sac, dqn") if is_choice(spec) else ("mixed", "sac")
            raise TdrlError(
                f"This network is for continuous actions, and the env's are {found}. "
                f"`tdrl train` has {able} and ppo for those."
            )
        self.size = int(spec.shape[-1]) - len(counts)
        low = high = torch.zeros(0)
        if self.size:
            box = spec.space.low, spec.space.high
            low, high = (b.reshape(-1, spec.shape[-1])[0, : self.size].float() for b in box)
        low, high = low.clone(), high.clone()  # loading weights must not change the spec
        if (low < -UNBOUNDED).any() or (high > UNBOUNDED).any():
            flags = "--action-low -1 --action-high 1"
            if (low >= -UNBOUNDED).all():  # such as quantities to order
                flags = f"--action-high {min(high.min().item(), low.max().item() + 100):g}"
            raise TdrlError(
                f"The env's actions are unbounded, from {low.tolist()!s:.80} to "
                f"{high.tolist()!s:.80}, and a policy needs a range. Give one, such as "
                f"{flags}. Outside a run, give the network a Bounded spec."
            )
        whole, width = None, high - low
        if hasattr(spec, "actions") and spec.actions.whole:
            whole = torch.tensor(spec.actions.whole)
            low, high = low.ceil().where(whole, low), high.floor().where(whole, high)
            width = high - low + whole
        self.register_buffer("whole", whole)
        self.register_buffer("low", low)
        self.register_buffer("high", high)
        self.register_buffer("center", (low + high) / 2)
        self.register_buffer("radius", (width / 2).clamp(min=1e-12))

    def to_unit(self, action: Tensor) -> Tensor:
        """Map the env's actions, [..., actions], to [-1, 1]."""
        return (action.to(self.center.dtype) - self.center) / self.radius

    def from_unit(self, action: Tensor) -> Tensor:
        """Map [..., actions] from [-1, 1] to the env's box, and clip them to it."""
        action = torch.addcmul(self.center, self.radius, action)
        if self.whole is not None:
            action = action.round().where(self.whole, action)
        return action.clamp(self.low, self.high)
