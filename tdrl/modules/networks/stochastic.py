"""The actors of on-policy algorithms, which have a distribution."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributions import Categorical, Distribution, Independent, Normal
from torchrl.data import TensorSpec

from tdrl.modules.networks.actors import Actor
from tdrl.modules.networks.layers import mlp
from tdrl.modules.networks.specs import ActionBounds, observation_size


class DistributionActor(Actor):
    """The base of on-policy actors: a distribution over samples, which become actions.

    To change what one computes, override `distribution`. An `activation` is "tanh" or "relu".
    """

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        # Our actors' `sample` and `best_action` are shortcuts that hold for their own distribution.
        shortcuts = {"sample", "best_action"} - vars(cls).keys()
        if "distribution" in vars(cls):
            for name in shortcuts:
                if getattr(cls, name).__module__ == __name__:
                    setattr(cls, name, getattr(DistributionActor, name))

    def distribution(self, observation: Tensor) -> Distribution:
        """Return the distribution over samples, with one event for each observation."""
        raise NotImplementedError

    def to_action(self, sample: Tensor) -> Tensor:
        """Return the env's action for a sample."""
        return sample

    def sample(self, observation: Tensor) -> tuple[Tensor, Tensor]:
        """Return a sample, and its log-probability, [...]."""
        distribution = self.distribution(observation)
        sample = distribution.sample()
        return sample, distribution.log_prob(sample)

    def best_action(self, observation: Tensor) -> Tensor:
        """Return the action of the distribution's mode."""
        return self.to_action(self.distribution(observation).mode)

    def _build(
        self, spec: TensorSpec, hidden: Sequence[int], outputs: int, activation: str
    ) -> None:
        self.settings = {"hidden": list(hidden), "activation": activation}
        self.net = mlp(observation_size(spec), hidden, outputs, activation, last_gain=0.01)
        self.read_extras(spec)

    def _outputs(self, observation: Tensor) -> Tensor:
        return self.masked(self.net(self.seen(observation)), observation)


class NormalActor(DistributionActor):
    """A Gaussian with a learned deviation that is the same in all states.

    Samples are in units of half the action range, and are clipped only on their way to the env.
    """

    def __init__(
        self,
        observation_spec: TensorSpec,
        action_spec: TensorSpec,
        hidden: Sequence[int] = (64, 64),
        activation: str = "tanh",
        initial_std: float = 1.0,
    ) -> None:
        super().__init__()
        self.bounds = ActionBounds(action_spec)
        self._build(observation_spec, hidden, self.bounds.size, activation)
        self.settings["initial_std"] = initial_std
        self.log_std = nn.Parameter(torch.full((self.bounds.size,), math.log(initial_std)))

    def reset_parameters(self) -> None:
        """Return the deviation to its first value. The layers have a method of their own."""
        nn.init.constant_(self.log_std, math.log(self.settings["initial_std"]))

    def distribution(self, observation: Tensor) -> Distribution:
        """Return the Gaussian over samples of shape [..., actions]."""
        normal = Normal(
            self._outputs(observation), self._log_std(observation).exp(), validate_args=False
        )
        return Independent(normal, 1, validate_args=False)

    def to_action(self, sample: Tensor) -> Tensor:
        """Scale a sample to the env's range, and clip it."""
        return self.bounds.from_unit(sample)

    def sample(self, observation: Tensor) -> tuple[Tensor, Tensor]:
        """Return a sample, [..., actions], and its log-probability, [...]."""
        # At every step, building a distribution would cost as much as the network.
        mean, log_std = self._outputs(observation), self._log_std(observation)
        noise = torch.randn_like(mean)
        log_prob = log_std.addcmul(noise, noise, value=0.5).sum(-1)
        constant = 0.5 * math.log(math.tau) * self.bounds.size
        return mean.addcmul(log_std.exp(), noise), -constant - log_prob

    def best_action(self, observation: Tensor) -> Tensor:
        """Return the action of the mean, [..., actions]."""
        return self.to_action(self._outputs(observation))

    def _log_std(self, observation: Tensor) -> Tensor:
        if self.log_std.ndim == 1:
            return self.log_std
        return observation[..., : len(self.log_std)] @ self.log_std  # a row per agent


class SquashedMeanActor(NormalActor):
    """A `NormalActor` whose mean passes through tanh, as an off-policy actor's does."""

    def _outputs(self, observation: Tensor) -> Tensor:
        return super()._outputs(observation).tanh()


class CategoricalActor(DistributionActor):
    """A softmax over the discrete actions that are allowed."""

    def __init__(
        self,
        observation_spec: TensorSpec,
        action_spec: TensorSpec,
        hidden: Sequence[int] = (64, 64),
        activation: str = "tanh",
    ) -> None:
        super().__init__()
        self.choices = int(action_spec.n)
        self._build(observation_spec, hidden, self.choices, activation)

    def distribution(self, observation: Tensor) -> Distribution:
        """Return the distribution over the actions' indices."""
        return Categorical(logits=self._outputs(observation), validate_args=False)

    def sample(self, observation: Tensor) -> tuple[Tensor, Tensor]:
        """Return a sampled index and its log-probability, both [...]."""
        log_probs = self._outputs(observation).log_softmax(-1)
        choice = (log_probs - torch.empty_like(log_probs).exponential_().log()).argmax(-1, True)
        return choice.squeeze(-1), log_probs.gather(-1, choice).squeeze(-1)

    def best_action(self, observation: Tensor) -> Tensor:
        """Return the most likely index, [...]."""
        return self._outputs(observation).argmax(-1)

    def random_action(self, observation: Tensor) -> Tensor:
        """Return a uniformly random index among those that are allowed, [...]."""
        draws = torch.rand(*observation.shape[:-1], self.choices, device=observation.device)
        return self.masked(draws, observation).argmax(-1)


class MultiCategoricalActor(DistributionActor):
    """Several discrete choices at once, each with a softmax of its own."""

    outputs: Tensor
    excluded: Tensor

    def __init__(
        self,
        observation_spec: TensorSpec,
        action_spec: TensorSpec,
        hidden: Sequence[int] = (64, 64),
        activation: str = "tanh",
    ) -> None:
        super().__init__()
        sizes = action_spec.nvec.reshape(-1, action_spec.shape[-1])[0, :, None]
        total = int(sizes.sum())
        self._build(observation_spec, hidden, total, activation)
        # The parts side by side, each padded to the largest with choices that never happen.
        choices = torch.arange(int(sizes.max()))
        self.register_buffer("outputs", (sizes.cumsum(0) - sizes + choices).clamp(max=total - 1))
        self.register_buffer("excluded", choices >= sizes)

    def distribution(self, observation: Tensor) -> Distribution:
        """Return the distribution over samples of shape [..., parts]."""
        parts = Categorical(logits=self._logits(observation), validate_args=False)
        return Independent(parts, 1, validate_args=False)

    def best_action(self, observation: Tensor) -> Tensor:
        """Return the most likely index of each part, [..., parts]."""
        return self._logits(observation).argmax(-1)

    def _logits(self, observation: Tensor) -> Tensor:
        return self._outputs(observation)[..., self.outputs].masked_fill(self.excluded, -1e4)
