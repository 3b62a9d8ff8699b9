"""Networks that choose actions."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torchrl.data import TensorSpec

from tdrl.errors import log
from tdrl.functional import tanh_gaussian_sample
from tdrl.internals.layers import is_plain_call
from tdrl.modules.layers import mlp
from tdrl.modules.specs import ActionBounds, observation_size


class Actor(nn.Module):
    """What a `Policy` needs of a network. Subclass it, or one of its subclasses, for your own.

    Observations are features of shape [..., features], and actions are those of the env's spec.
    """

    settings: dict[str, Any]
    """The constructor's arguments after the two specs, with which a saved policy is rebuilt."""
    is_custom = False
    """Whether its `net` is the user's own."""

    def best_action(self, observation: Tensor) -> Tensor:
        """Return the action to take when not exploring: [..., actions], or [...] if discrete."""
        raise NotImplementedError

    def random_action(self, observation: Tensor) -> Tensor:
        """Return a uniformly random action for each observation."""
        raise NotImplementedError


class ContinuousActor(Actor):
    """The base of actors whose `net` gives actions before tanh.

    Args:
        observation_spec: The spec of the features, whose last dimension is their number.
        action_spec: The spec of the env's actions.
        hidden: The width of each hidden layer.
    """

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
    net_gives_actions = False
    """Whether `net` ends in the env's own range, as a TorchRL actor does, and not before tanh."""

    def best_unit_action(self, observation: Tensor) -> Tensor:
        """Return the best action in [-1, 1], [..., actions].

        Losses, exploration and `best_action` all come here, so this is the method to override.
        """
        mean: Tensor = self.net(observation)[..., : self.bounds.size]
        return self.bounds.to_unit(mean).clamp(-1, 1) if self.net_gives_actions else mean.tanh()

    def best_action(self, observation: Tensor) -> Tensor:
        """Return the best action in the env's range, [..., actions]."""
        return self.bounds.from_unit(self.best_unit_action(observation))

    def random_action(self, observation: Tensor) -> Tensor:
        """Return a uniform action in the env's range, [..., actions]."""
        unit = observation.new_empty(*observation.shape[:-1], self.bounds.size).uniform_(-1, 1)
        return self.bounds.from_unit(unit)


class DeterministicActor(ContinuousActor):
    """The actor of DDPG and TD3, which gives one action for each observation."""

    def forward(self, observation: Tensor) -> Tensor:
        """Map [..., features] to an action in [-1, 1], [..., actions]."""
        return self.best_unit_action(observation)

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "forward" in vars(cls) and cls.best_unit_action is ContinuousActor.best_unit_action:
            log.warning(
                "%s overrides forward, which losses call but acting does not. Override "
                "best_unit_action, which both use.",
                cls.__name__,
            )


class GaussianActor(ContinuousActor):
    """The actor of SAC: a Gaussian squashed by tanh (Haarnoja et al. 2018, appendix C)."""

    outputs_per_action = 2

    def forward(self, observation: Tensor) -> tuple[Tensor, Tensor]:
        """Return a differentiable sample in [-1, 1], [..., actions], and its log-density."""
        mean, log_std = self.mean_and_log_std(observation)
        return tanh_gaussian_sample(mean, log_std, torch.randn_like(mean))

    def mean_and_log_std(self, observation: Tensor) -> tuple[Tensor, Tensor]:
        """Return the Gaussian's mean and its log deviation, which is kept from -20 to 2."""
        mean, log_std = self.net(observation).chunk(2, dim=-1)
        return mean, log_std.clamp(-20, 2)


class QNetwork(Actor):
    """The network of DQN, which values each discrete action.

    Args:
        observation_spec: The spec of the features, whose last dimension is their number.
        action_spec: The spec of the env's actions.
        hidden: The width of each hidden layer.
        dueling: Whether `net` gives a state value and then advantages (Wang et al. 2016).
    """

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
        """Map [..., features] to the value of each action, [..., choices]."""
        output: Tensor = self.net(observation)
        if not self.dueling:
            return output
        value, advantages = output[..., :1], output[..., 1:]
        return value + advantages - advantages.mean(-1, keepdim=True)

    def best_action(self, observation: Tensor) -> Tensor:
        """Return the index of the action with the highest value, [...]."""
        values: Tensor = (self.forward if is_plain_call(self) else self)(observation)
        return values.argmax(-1)

    def random_action(self, observation: Tensor) -> Tensor:
        """Return a uniformly random index, [...]."""
        return torch.randint(self.choices, observation.shape[:-1], device=observation.device)
