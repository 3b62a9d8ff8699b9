"""Networks that value actions and states."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import huber_loss
from torchrl.data import Composite, TensorSpec

from tdrl.errors import TdrlError
from tdrl.internals.layers import is_plain_call
from tdrl.modules.networks.layers import EnsembleLinear, ensemble_mlp, mlp, residual_mlp
from tdrl.modules.networks.specs import action_inputs, critic_inputs, is_choice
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


class DynamicsCritic(Critic):
    """Critics whose last hidden layer must also predict how the observation changes.

    Rewards say little about what an action does, least of all sparse ones, while every transition
    shows it. An `ActorCriticLoss` adds the error of this prediction to `loss_qvalue`; to any other
    loss this is a plain `Critic`. The idea is that of OFENet (Ota et al. 2020), without a network
    of its own. Actions must be continuous.

    Args:
        dynamics_weight: What the prediction's error counts, beside that of the values.
        settings: The keyword arguments of `Critic`.
    """

    def __init__(
        self,
        observation_spec: TensorSpec,
        action_spec: TensorSpec,
        hidden: Sequence[int] = (256, 256),
        *,
        dynamics_weight: float = 10.0,
        **settings: Any,
    ) -> None:
        if is_choice(action_spec) or not hidden:
            raise TdrlError("--dynamics-weight needs continuous actions and a hidden layer.")
        super().__init__(observation_spec, action_spec, hidden, **settings)
        self.dynamics_weight = dynamics_weight
        self.change = EnsembleLinear(self.members, hidden[-1], self.features)

    @property
    def can_predict(self) -> bool:
        """Whether `net` still ends in a layer whose input the prediction can share."""
        last = self.net[-1] if type(self.net) is nn.Sequential else None
        shape = self.change.weight.shape[:2]
        return isinstance(last, EnsembleLinear) and last.weight.shape[:2] == shape

    @property
    def is_plain(self) -> bool:
        """Whether a call gives the same values as `values_and_error`, which passes hooks by."""
        is_ours = type(self).forward is Critic.forward
        return is_ours and is_plain_call(self) and is_plain_call(self.net)

    def values_and_error(
        self, observation: Tensor, action: Tensor, next_observation: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the values, [members, batch, outputs], and the error, [members, batch].

        Each feature's change counts in units of its root mean square over the batch. The error is
        the mean over features of a square that goes on linearly beyond 1, since contacts jump.
        """
        *layers, last = self.net
        hidden = torch.cat([observation, action], dim=-1)
        for layer in layers:
            hidden = layer(hidden)
        change = (next_observation - observation).detach()
        change = change * (change.square().mean(0) + 1e-4).rsqrt()
        predicted = self.change(hidden)
        error = 2 * huber_loss(predicted, change.expand_as(predicted), reduction="none").mean(-1)
        return last(hidden), error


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
