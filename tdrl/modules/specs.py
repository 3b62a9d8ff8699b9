"""What networks read off an env's specs, batched or not."""

import torch
from torch import Tensor, nn
from torchrl.data import Categorical, Composite, OneHot, TensorSpec

from tdrl.errors import TdrlError, log
from tdrl.spaces import PRIVILEGED

# MuJoCo writes "no limit" as 1e10.
_UNBOUNDED = 1e9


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


class ActionBounds(nn.Module):
    """Maps between the env's action box and [-1, 1], where networks, noise and entropy live."""

    low: Tensor
    high: Tensor
    center: Tensor
    radius: Tensor

    def __init__(self, spec: TensorSpec) -> None:
        super().__init__()
        if is_choice(spec):
            raise TdrlError(
                "This network is for continuous actions, and the env's are discrete. "
                "`tdrl train` has sac, dqn and ppo for those."
            )
        self.size = int(spec.shape[-1])
        low, high = (b.reshape(-1, self.size)[0].float() for b in (spec.space.low, spec.space.high))
        no_low, no_high = low < -_UNBOUNDED, high > _UNBOUNDED
        low = torch.where(no_low, torch.where(no_high, -1, high - 2), low)
        high = torch.where(no_high, low + 2, high)
        if (no_low | no_high).any():
            log.warning(
                "The env's actions are unbounded, so the policy keeps them between %s and %s. "
                "Give the action space finite bounds to choose the range.",
                low.tolist(),
                high.tolist(),
            )
        self.register_buffer("low", low)
        self.register_buffer("high", high)
        self.register_buffer("center", (low + high) / 2)
        self.register_buffer("radius", ((high - low) / 2).clamp(min=1e-12))

    def to_unit(self, action: Tensor) -> Tensor:
        """Map the env's actions, [..., actions], to [-1, 1]."""
        return (action.to(self.center.dtype) - self.center) / self.radius

    def from_unit(self, action: Tensor) -> Tensor:
        """Map [..., actions] from [-1, 1] to the env's box, and clip them to it."""
        return torch.addcmul(self.center, self.radius, action).clamp(self.low, self.high)
