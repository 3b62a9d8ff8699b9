"""Networks that choose actions."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torchrl.data import TensorSpec

from tdrl.functional import tanh_gaussian_sample
from tdrl.modules.layers import mlp
from tdrl.modules.specs import ActionBounds, observation_size


class Actor(nn.Module):
    """What a `Policy` needs of a network. Actions are those of the env's action spec."""

    settings: dict[str, Any]
    """The constructor's arguments after the two specs, with which a saved policy is rebuilt."""
    is_custom = False
    """Whether its `net` is the user's own."""

    def best_action(self, observation: Tensor) -> Tensor:
        raise NotImplementedError

    def random_action(self, observation: Tensor) -> Tensor:
        raise NotImplementedError


class ContinuousActor(Actor):
    def __init__(
        self,
        observation_spec: TensorSpec,
        action_spec: TensorSpec,
        hidden: Sequence[int] = (256, 256),
    ) -> None:
        super().__init__()
        self.settings = {"hidden": list(hidden)}
        self.bounds = ActionBounds(action_spec)
        outputs = self.outputs_per_action * self.bounds.size
        self.net = mlp(observation_size(observation_spec), hidden, outputs)

    outputs_per_action = 1

    def best_unit_action(self, observation: Tensor) -> Tensor:
        mean: Tensor = self.net(observation)[..., : self.bounds.size]
        return mean.tanh()

    def best_action(self, observation: Tensor) -> Tensor:
        return self.bounds.from_unit(self.best_unit_action(observation))

    def random_action(self, observation: Tensor) -> Tensor:
        unit = observation.new_empty(*observation.shape[:-1], self.bounds.size).uniform_(-1, 1)
        return self.bounds.from_unit(unit)


class DeterministicActor(ContinuousActor):
    """Observation -> action in [-1, 1]."""

    def forward(self, observation: Tensor) -> Tensor:
        return self.best_unit_action(observation)


class GaussianActor(ContinuousActor):
    """Observation -> a tanh-Gaussian action in [-1, 1], and its log-probability."""

    outputs_per_action = 2

    def forward(self, observation: Tensor) -> tuple[Tensor, Tensor]:
        mean, log_std = self.mean_and_log_std(observation)
        return tanh_gaussian_sample(mean, log_std, torch.randn_like(mean))

    def mean_and_log_std(self, observation: Tensor) -> tuple[Tensor, Tensor]:
        mean, log_std = self.net(observation).chunk(2, dim=-1)
        return mean, log_std.clamp(-20, 2)


class QNetwork(Actor):
    """Observation -> the value of each discrete action; `dueling` as in Wang et al. 2016."""

    def __init__(
        self,
        observation_spec: TensorSpec,
        action_spec: TensorSpec,
        hidden: Sequence[int] = (256, 256),
        dueling: bool = False,
    ) -> None:
        super().__init__()
        self.settings = {"hidden": list(hidden), "dueling": dueling}
        self.choices = int(action_spec.n)
        self.dueling = dueling
        self.net = mlp(observation_size(observation_spec), hidden, self.choices + dueling)

    def forward(self, observation: Tensor) -> Tensor:
        output: Tensor = self.net(observation)
        if not self.dueling:
            return output
        value, advantages = output[..., :1], output[..., 1:]
        return value + advantages - advantages.mean(-1, keepdim=True)

    def best_action(self, observation: Tensor) -> Tensor:
        return self.forward(observation).argmax(-1)

    def random_action(self, observation: Tensor) -> Tensor:
        return torch.randint(self.choices, observation.shape[:-1], device=observation.device)
