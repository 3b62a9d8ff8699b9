"""Networks that value actions."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torchrl.data import TensorSpec

from tdrl.modules.networks.layers import ensemble_mlp
from tdrl.modules.networks.residual import residual_mlp
from tdrl.modules.networks.specs import critic_inputs, is_choice


class Critic(nn.Module):
    """An ensemble of action-value networks, computed in batched products.

    Args:
        observation_spec: The spec of the features, whose last dimension is their number. A critic
            also takes its entry "privileged", if there is one.
        action_spec: The spec of the env's actions. Discrete ones are no input.
        hidden: The width of each hidden layer.
        members: The number of networks.
        outputs: 1 for a plain value, or the number of quantiles, atoms or discrete actions.
        layer_norm: Whether each hidden layer is normalised.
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
        inputs = self.features + (0 if is_choice(action_spec) else action_spec.shape[-1])
        build = residual_mlp if residual else ensemble_mlp
        self.net = build(members, inputs, hidden, outputs, layer_norm)

    def forward(self, observation: Tensor, action: Tensor | None = None) -> Tensor:
        """Map [batch, features] and any actions in [-1, 1] to [members, batch, outputs]."""
        if action is None:
            x = observation[..., : self.features]  # an action mask may follow them
        else:
            x = torch.cat([observation, action], dim=-1)
        prediction: Tensor = self.net(x)
        return prediction
