"""Critics that also predict the next step."""

from collections.abc import Mapping, Sequence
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

FLAGS = "--self-prediction and --dynamics-weight"


class DynamicsCritic(Critic):
    """Critics whose last hidden layer must also predict the next step, through linear heads.

    Rewards say little about what an action does, least of all sparse ones, while every transition
    shows it. An `ActorCriticLoss` adds the errors of these predictions to `loss_qvalue`; to any
    other loss this is a plain `Critic`. Actions must be continuous.

    Args:
        dynamics_weight: The weight of predicting the observation's change, as in OFENet (Ota et
            al. 2020). Each feature counts in units of its root mean square over the batch.
        self_prediction: The weight of predicting the target network's own last hidden layer, as in
            SPR (Schwarzer et al. 2021) and MR.Q (Fujimoto et al. 2025). The next value is linear
            in that layer, so this teaches how just those things move that values depend on. It is
            in squares of the values' mean error, to keep the balance as errors grow or shrink.
        settings: The keyword arguments of `Critic`.

    Attributes:
        errors: The names of the errors that it has heads for.
    """

    def __init__(
        self,
        observation_spec: TensorSpec,
        action_spec: TensorSpec,
        hidden: Sequence[int] = (256, 256),
        *,
        dynamics_weight: float = 10.0,
        self_prediction: float = 0.0,
        **settings: Any,
    ) -> None:
        if is_choice(action_spec) or not hidden:
            raise TdrlError(f"{FLAGS} need continuous actions and a hidden layer.")
        super().__init__(observation_spec, action_spec, hidden, **settings)
        self.dynamics_weight, self.self_prediction = dynamics_weight, self_prediction
        self.width, self.errors = hidden[-1], []
        if dynamics_weight or not self_prediction:
            self.change = EnsembleLinear(self.members, self.width, self.features)
            self.errors += ["dynamics_error"]
        if self_prediction:
            self.successor = EnsembleLinear(self.members, self.width, self.width)
            self.errors += ["prediction_error"]

    @property
    def can_predict(self) -> bool:
        """Whether `net` still ends in a layer whose input the predictions can share."""
        last = self.net[-1] if type(self.net) is nn.Sequential else None
        shape = self.members, self.width
        return isinstance(last, EnsembleLinear) and last.weight.shape[:2] == shape

    @property
    def is_plain(self) -> bool:
        """Whether a call gives the same values as `values_and_hidden`, which passes hooks by."""
        is_ours = type(self).forward is Critic.forward
        return is_ours and is_plain_call(self) and is_plain_call(self.net)

    def values_and_hidden(self, observation: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
        """Return the values and the last hidden layer, both [members, batch, ...]."""
        *layers, last = self.net
        hidden = torch.cat([observation, action], dim=-1)
        for layer in layers:
            hidden = layer(hidden)
        return last(hidden), hidden

    def prediction_errors(
        self, hidden: Tensor, next_hidden: Tensor, change: Tensor
    ) -> dict[str, Tensor]:
        """Return each of `errors`, [members, batch], given the observation's `change`."""
        errors = {}
        if "dynamics_error" in self.errors:
            scaled = change * (change.square().mean(0) + 1e-4).rsqrt()
            errors["dynamics_error"] = _error(self.change(hidden), scaled)
        if "prediction_error" in self.errors:
            # Standardised over the batch, so that nothing is gained by features that grow alike.
            centered = next_hidden - next_hidden.mean(1, keepdim=True)
            scaled = centered * (centered.square().mean() + 1e-4).rsqrt()
            errors["prediction_error"] = _error(self.successor(hidden), scaled)
        return errors

    def with_errors(self, losses: Tensor, errors: Mapping[str, Tensor]) -> Tensor:
        """Add the weighted errors to each row's loss of the values, [batch]."""
        square = losses.detach().sqrt().mean().square() / self.members
        weights: dict[str, Any] = {"dynamics_error": self.dynamics_weight}
        weights["prediction_error"] = self.self_prediction * square
        for name, error in errors.items():
            losses = losses + weights[name] * error.sum(0)
        return losses


def _error(predicted: Tensor, target: Tensor) -> Tensor:
    """The mean over features of a square that goes on linearly beyond 1, since contacts jump."""
    target = target.detach().expand_as(predicted)
    return 2 * huber_loss(predicted, target, reduction="none").mean(-1)
