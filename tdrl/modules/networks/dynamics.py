"""Critics that also learn what an action does."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import huber_loss
from torchrl.data import TensorSpec

from tdrl.errors import TdrlError
from tdrl.internals.layers import is_plain_call
from tdrl.modules.networks.critics import Critic
from tdrl.modules.networks.layers import EnsembleLinear
from tdrl.modules.networks.specs import is_choice


class DynamicsCritic(Critic):
    """Critics whose last hidden layer must also predict how the observation changes.

    Rewards say little about what an action does, least of all sparse ones, while every transition
    shows it. An `ActorCriticLoss` adds the error of this prediction to `loss_qvalue`; to any other
    loss this is a plain `Critic`. The idea is that of OFENet (Ota et al. 2020), without a network
    of its own.

    Args:
        observation_spec: The spec of the features, whose last dimension is their number.
        action_spec: The spec of the env's actions, which must be continuous.
        hidden: The width of each hidden layer.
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
