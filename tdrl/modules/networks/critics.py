"""Networks that value actions and states."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torchrl.data import Composite, TensorSpec

from tdrl.modules.networks.layers import ensemble_mlp, mlp, residual_mlp
from tdrl.modules.networks.specs import action_inputs, critic_inputs
from tdrl.spaces import MASK


class Critic(nn.Module):
    """An ensemble of action-value networks, computed in batched products.

    Args:
        observation_spec: The spec of the features, whose last dimension is their number. A critic
            also takes its entry "privileged", if there is one.
        action_spec: The spec of the env's actions. A single choice is no input; several are
            one-hot.
        outputs: 1 for a plain value, or the number of quantiles, atoms or discrete actions.
        residual: Whether the networks are those of `residual_mlp`.
    """

    is_batched = True
    """Whether each weight has the members along its first dimension."""

    def __init__(
        self,
        observation_spec: TensorSpec,
        action_spec: TensorSpec,
        hidden: Sequence[int] = (256, 256),
        *,
        members: int = 2,
        outputs: int = 1,
        layer_norm: bool = False,
        residual: bool = False,
    ) -> None:
        super().__init__()
        self.members = members
        self.outputs = outputs
        self.features = critic_inputs(observation_spec)
        self.actions = action_inputs(action_spec)
        if self.actions and isinstance(observation_spec, Composite) and MASK in observation_spec:
            self.features += observation_spec[MASK].shape[-1]  # it lies between them
        inputs = self.features + self.actions
        build = residual_mlp if residual else ensemble_mlp
        self.net = build(members, inputs, hidden, outputs, layer_norm)

    def forward(self, observation: Tensor, action: Tensor | None = None) -> Tensor:
        """Map [batch, features] and any actions in [-1, 1] to [members, batch, outputs]."""
        if action is None:
            x = observation[..., : self.features]  # an action mask may follow them
        else:
            x = torch.cat([observation, action], dim=-1)
        return self.net(x)


class StateValues(nn.Module):
    """The critic of on-policy algorithms, which values the reward and then each of `costs` costs.

    Each has a network of its own, so that a rare cost does not disturb the reward's features.
    """

    takes_rows = False
    """Whether the networks must be given exactly one batch dimension, as a user's may."""
    inputs: int | None = None
    """The number of features that the networks take, if an action mask follows them."""

    def __init__(
        self,
        observation_spec: TensorSpec,
        hidden: Sequence[int] = (64, 64),
        activation: str = "tanh",
        costs: int = 0,
    ) -> None:
        super().__init__()
        inputs = critic_inputs(observation_spec)
        if isinstance(observation_spec, Composite) and MASK in observation_spec:
            self.inputs = inputs
        self.nets = nn.ModuleList(
            mlp(inputs, hidden, 1, activation, last_gain=1.0) for _ in range(1 + costs)
        )

    def forward(self, observation: Tensor) -> Tensor:
        """Map [..., features] to [..., 1 + costs]."""
        if self.inputs is not None:
            observation = observation[..., : self.inputs]
        rows = observation.reshape(-1, observation.shape[-1]) if self.takes_rows else observation
        values = torch.cat([net(rows) for net in self.nets], dim=-1)
        return values.reshape(*observation.shape[:-1], -1) if self.takes_rows else values
